"""The report's figures. A panel is omitted if no arm has values for it."""

import json
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from zen_cot.evaluation.rates import Record
from zen_cot.reporting.arms import Arm, find_swept_field, shorten_field
from zen_cot.reporting.images import escape_label
from zen_cot.reporting.intervals import Estimate
from zen_cot.reporting.tables import FIELD_TABLE_COLUMNS, Table

Style = dict[str, Any]  # Keyword arguments of a Matplotlib line.

# The panel titles, by log file and metric.
_CURVE_TITLES = {
    "validation.jsonl": {
        "accuracy": "validation accuracy",
        "verified_accuracy": "validation verified accuracy",
        "shortcut_rate_verified": "validation shortcuts (verifier)",
    },
    "metrics.jsonl": {
        "accuracy": "training accuracy",
        "entropy": "entropy",
        "mean_steps": "steps per chain",
        "repeated_steps": "fraction of steps repeated",
        "early_or_missing_answers": "early or missing answers",
        "prm_score": "mean PRM score",
        "verified_quality": "mean verifier label",
    },
}
_MAX_CURVE_POINTS = 20
_COLOR_COUNT = 10  # Matplotlib's colours repeat after this many lines.
_MARKERS = "osD^vPX"
_MAX_WHITE_FRACTION = 0.6


def assign_styles(arms: Sequence[Arm]) -> list[Style]:
    """Returns each arm's style, for all of a study's figures.

    Arms that differ only in the swept field share a hue and a marker, and darken as it rises.
    """
    field = find_swept_field(arms)
    labels = [arm.format_label(arms, omitted_field=field) for arm in arms]
    values = [arm.settings[field] if field and arm["name"] == "vcot" else None for arm in arms]
    descending = sorted({value for value in values if value is not None}, reverse=True)
    styles = []
    for label, value in zip(labels, values, strict=True):
        index = list(dict.fromkeys(labels)).index(label)
        color = np.array(to_rgb(f"C{index % _COLOR_COUNT}"))
        if value is not None:
            color += (1 - color) * _MAX_WHITE_FRACTION * descending.index(value) / len(descending)
        styles.append({"color": tuple(color), "marker": _MARKERS[index % len(_MARKERS)], "ms": 4})
    return styles


def plot_against_field(summary: Table, arms: Sequence[Arm]) -> Figure | None:
    """Plots the main rates against the swept field, with one line for each other setting."""
    if not (field := find_swept_field(arms)):
        return None
    lines: dict[str, list[tuple[float, dict[str, Any], Style]]] = {}
    for arm, row, style in zip(arms, summary.rows, assign_styles(arms), strict=True):
        if arm["name"] == "vcot":
            label = arm.format_label(arms, omitted_field=field)
            lines.setdefault(label, []).append((arm.settings[field], row.cells, style))
    values = sorted({value for line in lines.values() for value, _, _ in line})
    rates = [name for name in FIELD_TABLE_COLUMNS if name in summary.columns]
    figure = Figure((1 + 3.2 * len(rates), 2.8 + 0.18 * len(lines)), layout="constrained")
    panels, handles = figure.subplots(1, len(rates), squeeze=False)[0], []
    for (label, line), offset in zip(lines.items(), _list_offsets(len(lines)), strict=True):
        line.sort(key=lambda point: point[0])
        style = line[-1][2]
        handles.append(Line2D([], [], label=escape_label(label), **style))
        for axes, rate in zip(panels, rates, strict=True):
            points = [(values.index(x) + offset, cells[rate]) for x, cells, _ in line]
            _plot_estimates(axes, points, 100, style)
    for axes, rate in zip(panels, rates, strict=True):
        axes.set_xticks(range(len(values)), [f"{value:g}" for value in values])
        axes.set(xlabel=shorten_field(field), ylabel=rate)
        axes.grid(alpha=0.3)
        if "shortcuts" in rate:
            axes.set_ylim(bottom=0)
    figure.legend(handles=handles, loc="outside lower center", fontsize=8, frameon=False)
    return figure


def plot_breakdown(table: Table, arms: Sequence[Arm]) -> Figure:
    """Plots a table whose title ends in `QUANTITY by CATEGORY`."""
    quantity, _, category = table.title.rpartition(": ")[2].partition(" by ")
    columns, is_percentage = table.columns, table.is_percentage(table.columns[0])
    figure = Figure((9, max(3.4, 0.3 * len(arms))), layout="constrained")
    axes, handles = figure.subplots(), []
    offsets = _list_offsets(len(arms))
    for row, style, offset in zip(table.rows, assign_styles(arms), offsets, strict=True):
        points = [(index + offset, row.cells.get(x)) for index, x in enumerate(columns)]
        _plot_estimates(axes, points, 100 if is_percentage else 1, style | {"ls": "none"})
        handles.append(Line2D([], [], label=_format_legend_label(row.label), **style))
    tick_labels = [textwrap.fill(escape_label(x.removesuffix(" %")), 12) for x in columns]
    axes.set_xticks(range(len(columns)), tick_labels, size=8)
    axes.set(xlabel=category, ylabel=quantity + (" %" if is_percentage else ""))
    axes.grid(axis="y", alpha=0.3)
    _add_legend(figure, handles)
    return figure


def plot_training_curves(arms: Sequence[Arm]) -> Figure | None:
    """Plots each stage's validation rates and the VCoT stage's metrics, averaged over seeds."""
    curves_by_arm = list(map(_read_curves, arms))
    titles = [
        title
        for file_titles in _CURVE_TITLES.values()
        for title in file_titles.values()
        if any(title in curves for curves in curves_by_arm)
    ]
    if not titles:
        return None
    row_count, column_count = math.ceil(len(titles) / 3), min(len(titles), 3)
    figure = Figure(
        (2 + 3 * column_count, max(0.4 + 2.1 * row_count, 0.3 * len(arms))), layout="constrained"
    )
    labels = [_format_legend_label(arm.format_label(arms)) for arm in arms]
    styles, legend_lines = assign_styles(arms), {}
    for panel_number, title in enumerate(titles, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        for index, curves in enumerate(curves_by_arm):
            if title in curves:
                style: Style = styles[index] | {"ms": 2.5, "label": labels[index]}
                (legend_lines[index],) = axes.plot(*curves[title], **style)
        axes.set_title(title, size=10)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    figure.supxlabel("training step", size=10)
    _add_legend(figure, [legend_lines[index] for index in sorted(legend_lines)])
    return figure


def _read_curves(arm: Arm) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the steps and values of each panel for which the arm's logs have data."""
    curves = {}
    for file_name, titles in _CURVE_TITLES.items():
        is_validation = file_name == "validation.jsonl"
        paths = [path.with_name(file_name) for path in arm.records_paths]
        if not (is_validation or arm["name"] == "vcot") or not all(x.exists() for x in paths):
            continue
        log = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
        for metric, title in titles.items():
            if points := _average_by_step(log, metric):
                # Training metrics come from one batch each, so adjacent steps are averaged too.
                bin_count = len(points) if is_validation else min(len(points), _MAX_CURVE_POINTS)
                means = [x.mean(0) for x in np.array_split(np.array(points), bin_count)]
                steps, values = np.transpose(means)
                curves[title] = steps, values
    return curves


def _average_by_step(log: Sequence[Record], metric: str) -> list[tuple[int, float]]:
    """Returns (step, mean over seeds) pairs, skipping missing and null values."""
    values_by_step: dict[int, list[float]] = {}
    for row in log:
        if row.get(metric) is not None:
            values_by_step.setdefault(row["step"], []).append(row[metric])
    return sorted((step, sum(values) / len(values)) for step, values in values_by_step.items())


def _list_offsets(line_count: int) -> np.ndarray:
    """Returns a horizontal shift for each line, which keeps the lines' error bars apart."""
    return (np.arange(line_count) - (line_count - 1) / 2) * min(0.1, 0.7 / line_count)


def _plot_estimates(
    axes: Axes, estimates: Sequence[tuple[float, Any]], scale: float, style: Style
) -> None:
    points = [(x, y.value, *y.interval) for x, y in estimates if isinstance(y, Estimate)]
    x, value, low, high = (np.array(points).reshape(-1, 4) * [1, scale, scale, scale]).T
    axes.errorbar(x, value, [value - low, high - value], elinewidth=1, **style)


def _add_legend(figure: Figure, handles: Sequence[Any]) -> None:
    figure.legend(handles=handles, loc="outside right center", fontsize=8, frameon=False)


def _format_legend_label(label: str) -> str:
    """Wraps `label`, since a long path in a legend would leave the panels no width."""
    return textwrap.fill(escape_label(label), 40, break_on_hyphens=False)
