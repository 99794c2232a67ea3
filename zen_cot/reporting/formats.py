"""Writes tables as Markdown and CSV. Names are escaped for each format."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from zen_cot.reporting.arms import Arm, list_varied_fields
from zen_cot.reporting.display import escape_control_characters
from zen_cot.reporting.intervals import Estimate
from zen_cot.reporting.tables import Table

LEGEND = (
    "Brackets hold 95% intervals. Gain and fewer are against the "
    "outcome-only model (gamma 0) of the same setting. Where a setting has no such model, or no "
    "other reward, they are against the first row of that setting or of the table. They are paired "
    "where the problems are the same."
)


def format_cells(table: Table) -> list[list[str]]:
    columns = table.columns
    body = [
        [row.label, *(_format_cell(row.cells.get(x), table.is_percentage(x)) for x in columns)]
        for row in table.rows
    ]
    return [list(map(normalize_whitespace, row)) for row in [[table.label_header, *columns], *body]]


def format_markdown(tables: Sequence[Table]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*<>|&$~]|\](?=\()|(?<!\w)_", r"\\\g<0>", normalize_whitespace(text))

    parts = [LEGEND]
    for table in tables:
        header, *body = ([escape_text(text) for text in row] for row in format_cells(table))
        lines = ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *body]]
        parts += [f"## {escape_text(table.title)}", escape_text(table.note), "\n".join(lines)]
        parts.append(escape_text(table.footnote))
    return "\n\n".join(filter(None, parts)) + "\n"


def format_table_csv(table: Table) -> str:
    """Returns the table with a column for each varied field, and for each interval's bounds."""
    columns, records = table.columns, []
    for row in table.rows:
        record = {"model": row.label, **row.fields}
        for column in columns:
            values = _get_scaled_values(row.cells.get(column), table.is_percentage(column))
            names = (column, f"{column} low", f"{column} high")
            record |= {name: float(f"{x:.6g}") for name, x in zip(names, values, strict=False)}
        records.append(record)
    return _format_records(records, [name for row in table.rows for name in ("model", *row.fields)])


def format_seed_csv(studies: dict[str, list[Arm]]) -> str:
    """Returns a row for each model and seed, with a column for each swept field and each rate."""
    fields = [
        field
        for arms in studies.values()
        for field in [*(field for arm in arms for field in arm.point), *list_varied_fields(arms)]
    ]
    records = [
        {"study": study, "model": row["name"]}
        | {field: arm.settings.get(field) for field in fields}
        | {name: x for name, x in row.items() if name not in ("study", "name", "point")}
        for study, arms in studies.items()
        for arm in arms
        for row in arm.rows
    ]
    return _format_records(records, ["study", "model", *fields, "seed", "n"])


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def normalize_whitespace(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def _format_records(records: Sequence[dict[str, Any]], first_names: Sequence[str]) -> str:
    names = list(dict.fromkeys([*first_names, *(name for record in records for name in record)]))
    return format_csv([names, *(map(record.get, names) for record in records)])


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet would evaluate text that starts like a formula."""
    return re.sub(r"^\s*[-=+@]", r"'\g<0>", cell) if isinstance(cell, str) else cell


def _get_scaled_values(cell: Estimate | float | None, is_percentage: bool) -> list[float]:
    values = [cell.value, *cell.interval] if isinstance(cell, Estimate) else [cell]
    return [x * (100 if is_percentage else 1) for x in values if x is not None]


def _format_cell(cell: Estimate | float | None, is_percentage: bool) -> str:
    format_spec = "z.1f" if is_percentage else "#.3g"
    values = _get_scaled_values(cell, is_percentage)
    value, *interval = [format(x, format_spec).removesuffix(".") for x in values] or [""]
    return f"{value} [{', '.join(interval)}]" if interval else value
