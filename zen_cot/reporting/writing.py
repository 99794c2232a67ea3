"""Writes the tables, figures and example chains to a work directory's `report/`."""

import base64
import re
from pathlib import Path
from typing import Any

import jinja2

from zen_cot.reporting import formats, images, latex, plots, tables
from zen_cot.reporting.arms import Arm, read_arms
from zen_cot.reporting.display import AnnotatedChain
from zen_cot.runtime import storage

_IMAGE_FORMATS = ("png", "pdf")


def report(workdir: storage.Source) -> Path:
    """Writes index.html, tables.{md,csv,tex}, tables/ and plots/, and returns their directory."""
    arms, prm_rows = read_arms(storage.resolve_path(workdir))
    studies: dict[str, list[Arm]] = {}
    for arm in arms:
        studies.setdefault(arm.study, []).append(arm)
    sections = [_build_section(study, study_arms) for study, study_arms in studies.items()]
    sections += [
        {"title": table.title, "tables": [table], "images": {}}
        for table in tables.build_prm_tables(prm_rows)
    ]
    all_tables = [table for section in sections for table in section["tables"]]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    environment.filters.update(
        format_cells=formats.format_cells, base64=lambda image: base64.b64encode(image).decode()
    )
    files: dict[str, str | bytes] = {
        "index.html": environment.get_template("page.html").render(
            sections=sections, legend=formats.LEGEND
        ),
        "tables.md": formats.format_markdown(all_tables),
        "tables.csv": formats.format_seed_csv(studies),
        "tables.tex": latex.format_latex(all_tables),
    }
    for table in all_tables:
        files[f"tables/{_make_file_stem(table.title)}.csv"] = formats.format_table_csv(table)
    for section in sections:
        for title, encoded in section["images"].items():
            files |= {f"plots/{_make_file_stem(title)}.{x}": encoded[x] for x in _IMAGE_FORMATS}
    output_directory = storage.resolve_path(workdir) / "report"
    for directory, suffix in [("tables", "csv"), *(("plots", x) for x in _IMAGE_FORMATS)]:
        for stale_path in (output_directory / directory).glob(f"*.{suffix}"):
            stale_path.unlink()
    for name, content in files.items():
        storage.write_file(output_directory / name, content)
    return output_directory


def _make_file_stem(title: str) -> str:
    return "_".join(re.findall(r"\w+", title))[:120]


def _build_section(study: str, arms: list[Arm]) -> dict[str, Any]:
    summary, *breakdowns = tables.build_study_tables(study, arms)
    field_table = tables.build_field_table(summary, arms)
    figures = {
        study: plots.plot_against_field(summary, arms),
        f"{study}: training": plots.plot_training_curves(arms),
        **{table.title: plots.plot_breakdown(table, arms) for table in breakdowns},
    }
    return {
        "title": study,
        "tables": [summary, *filter(None, [field_table]), *breakdowns],
        "images": {
            title: images.encode_figure(figure, _IMAGE_FORMATS)
            for title, figure in figures.items()
            if figure
        },
        "examples": [(arm.format_label(arms), _select_examples(arm)) for arm in arms],
    }


def _select_examples(arm: Arm) -> list[AnnotatedChain]:
    """Returns the first shortcut, the first other correct chain and the first incorrect chain."""
    examples: dict[tuple[bool, bool], AnnotatedChain] = {}
    for record in arm.records_by_seed[0]:
        chain = AnnotatedChain(record | record["chains"][0])
        examples.setdefault((not chain["correct"], not chain.is_shortcut), chain)
    return [examples[key] for key in sorted(examples)]
