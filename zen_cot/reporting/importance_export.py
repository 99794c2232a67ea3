"""Writes the tables and figures of one chain from `explain`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zen_cot.reporting import importance_plots
from zen_cot.reporting.display import AnnotatedChain, AnnotatedLine
from zen_cot.reporting.formats import format_csv
from zen_cot.reporting.images import encode_figure
from zen_cot.runtime import storage


def export_importance(chain: Mapping[str, Any], directory: storage.Source) -> Path:
    """Writes steps.csv and, if the chain has a matrix, matrix.csv and both figures as PDF and SVG.

    Returns the directory.
    """
    path = storage.resolve_path(directory)
    method = [chain["mode"], chain["samples"]]
    lines = [[*line, *method] for line in AnnotatedChain(chain).lines]
    header = [*AnnotatedLine._fields, "mode", "samples"]
    storage.write_file(path / "steps.csv", format_csv([header, *lines]))
    if not chain.get("matrix"):
        return path
    matrix = importance_plots.get_dependency_matrix(chain).tolist()
    header = ["deleted_step", *(f"step_{x + 1}" for x in range(len(matrix))), "answer"]
    rows = [[number, *row] for number, row in enumerate(matrix, 1)]
    storage.write_file(path / "matrix.csv", format_csv([header, *rows]))
    plots = {"matrix": importance_plots.plot_matrix, "graph": importance_plots.plot_graph}
    for name, plot in plots.items():
        for suffix, image in encode_figure(plot(chain), ["pdf", "svg"]).items():
            storage.write_file(path / f"{name}.{suffix}", image)
    return path
