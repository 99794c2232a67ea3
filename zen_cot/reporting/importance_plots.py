"""Figures of chains from `explain`."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

from zen_cot.errors import InputError
from zen_cot.reporting.images import encode_figure, escape_label

_LABEL_STYLES = {
    1: ("correct and needed", "tab:blue", "o"),
    0: ("adds nothing", "tab:orange", "s"),
    -1: ("wrong or irrelevant", "tab:red", "X"),
    None: ("undecided", "tab:gray", "."),
}
_ARROW_STYLE: dict[str, Any] = {
    "arrowstyle": "-|>",
    "mutation_scale": 9,
    "color": "C0",
    "alpha": 0.7,
}
_MAX_ANNOTATED_STEPS, _MAX_LABEL_CHARACTERS = 12, 88


class _NotebookFigure(Figure):
    """A figure that a notebook renders without pyplot."""

    def _repr_png_(self) -> bytes:
        return encode_figure(self, ["png"])["png"]


def plot_importance(chains: Iterable[Mapping[str, Any]]) -> Figure:
    """Plots each step's importance against its PRM score, marked by the verifier's label."""
    steps: list[tuple[float, float, int | None]] = []
    for chain in chains:
        if not chain.get("scores"):
            raise InputError("a chain has no PRM scores: pass prm to explain")
        steps += zip(chain["scores"], chain["importance"], chain["labels"], strict=False)
    figure = _NotebookFigure((6, 4), layout="constrained")
    axes = figure.subplots()
    for label, (name, color, marker) in _LABEL_STYLES.items():
        if points := [(score, value) for score, value, step_label in steps if step_label == label]:
            x, y = np.transpose(points)
            axes.scatter(x, y, c=color, marker=marker, alpha=0.5, label=f"{name} ({len(points)})")
    axes.set(xlabel="PRM score", ylabel="importance", xlim=(-1.05, 1.05))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure


def plot_matrix(chain: Mapping[str, Any]) -> Figure:
    """Plots how much deleting each step lowers the log-likelihood of each later step."""
    matrix = get_dependency_matrix(chain)
    step_count = len(matrix)
    side = min(9.0, 3.5 + 0.06 * step_count)
    figure = _NotebookFigure((side + 1.5, side), layout="constrained")
    axes = figure.subplots()
    # Linear up to 1 nat and then logarithmic, so that one large entry does not hide the others.
    limit = max(1.0, np.abs(matrix).max())
    norm = SymLogNorm(1.0, vmin=-limit, vmax=limit)
    upper_triangle = np.ma.masked_where(np.tri(step_count, step_count + 1) > 0, matrix)
    edges = np.arange(step_count + 2) + 0.5
    mesh = axes.pcolormesh(edges, edges[:-1], upper_triangle, cmap="RdBu", norm=norm)
    if step_count <= _MAX_ANNOTATED_STEPS:
        for row, column in itertools.combinations(range(step_count + 1), 2):
            value = matrix[row, column]
            color = "white" if abs(norm(value) - 0.5) > 0.3 else "black"
            axes.text(
                column + 1, row + 1, f"{value:z.1f}", c=color, size=8, ha="center", va="center"
            )
    stride = 1 if step_count <= 15 else 5 * math.ceil(step_count / 100)
    ticks = list(range(stride, step_count + 1, stride))
    column_ticks = [x for x in ticks if x > 1 and step_count + 1 - x >= stride]
    axes.set_xticks([*column_ticks, step_count + 1], [*map(str, column_ticks), "ans."], size=8)
    axes.set_yticks(ticks, map(str, ticks), size=8)
    axes.set(xlabel="later step", ylabel="deleted step")
    axes.set(xlim=(1.5, step_count + 1.5), ylim=(step_count + 0.5, 0.5))
    color_ticks = [sign * x for sign in (-1, 1) for x in (0, 1, 3, 10, 30, 100) if x <= limit]
    figure.colorbar(mesh, label="log-likelihood lost (nats)", ticks=color_ticks, format="%g")
    return figure


def plot_graph(chain: Mapping[str, Any], threshold: float = 0.5, max_parents: int = 2) -> Figure:
    """Plots the steps from top to bottom, with an arrow to each from the steps that it depends on.

    Each step gets arrows from at most `max_parents` steps, those whose deletion costs it most,
    and at least `threshold` nats.
    """
    matrix = get_dependency_matrix(chain)
    step_count = len(matrix)
    edges = [
        (parent, child)
        for child, column in enumerate(matrix.T)
        for parent in np.argsort(-column[:child])[:max_parents]
        if column[parent] >= threshold
    ]
    row_height = 0.35 if step_count <= _MAX_ANNOTATED_STEPS else 0.18
    figure = _NotebookFigure((9, 0.8 + row_height * (step_count + 1)), layout="constrained")
    graph, bars = figure.subplots(1, 2, sharey=True, width_ratios=[5, 1])
    max_span = max((child - parent for parent, child in edges), default=1)
    for parent, child in edges:
        bulge = -0.33 * math.sqrt((child - parent) / max_span)
        points = [(-0.01, parent), (bulge, parent), (bulge, child), (-0.01, child)]
        path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
        width = 0.5 + 2 * math.sqrt(max(0, matrix[parent, child]) / max(1, matrix.max()))
        graph.add_patch(FancyArrowPatch(path=path, lw=width, in_layout=False, **_ARROW_STYLE))
    texts = [f"{number}. {step}" for number, step in enumerate(chain["steps"], 1)]
    for row, text in enumerate([*texts, f"Answer: {chain.get('answer') or ''}"]):
        label = textwrap.shorten(text, _MAX_LABEL_CHARACTERS, placeholder="...")
        graph.text(0.015, row, escape_label(label), size=8, va="center", clip_on=True)
    graph.scatter([0] * (step_count + 1), range(step_count + 1), 18, "black")
    graph.set(xlim=(-0.27, 0.75), ylim=(step_count + 0.6, -0.6))
    graph.set_title(f"dependencies of at least {threshold:g} nats", size=9, loc="left")
    graph.axis("off")
    colors = ["tab:green" if value >= 0 else "tab:red" for value in chain["importance"]]
    bars.barh(range(step_count), chain["importance"], 0.7, color=colors)
    bars.axvline(0, color="black", lw=0.6)
    bars.set_title("importance", size=9)
    bars.tick_params(left=False, labelsize=8)
    return figure


def get_dependency_matrix(chain: Mapping[str, Any]) -> np.ndarray:
    """Returns `matrix`, with the answer as its last column."""
    if not chain.get("matrix"):
        raise InputError("the chain has no matrix: it needs steps, and matrix=True")
    # Stored rows may have no `answer_effects`.
    answer_effects = chain.get("answer_effects", [0] * len(chain["matrix"]))
    return np.column_stack([chain["matrix"], answer_effects])
