"""Converts the cells of a CSV file or a sheet to records, restoring lists and numbers."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zen_cot.data import columns, literals
from zen_cot.data.readers.decimal_commas import NumberColumn
from zen_cot.data.readers.records import FileRecord
from zen_cot.errors import InputError

MAX_TITLE_ROWS = 50

_SAMPLE_ROWS = 1000  # These are examined for a decimal separator before the first is converted.
_HEADER_ROLES = ("problem", "answer", "solution", "steps", "messages", "output")
_HEADER_NAMES = {name for role in _HEADER_ROLES for name in columns.ALIASES[role]}
_FILLER_CELL = re.compile(r"\s*(?:-*|```)\s*")
_TOTAL_CELL = re.compile(r"(?:grand )?totals?:?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL)!)")


def count_known_columns(cells: Sequence[Any], renamed: Mapping[str, str]) -> int:
    """The header is the first row with the highest count; the rows above it are titles."""
    names = {columns.normalize_name(cell) for cell in cells}
    return len(names & _HEADER_NAMES.union(map(columns.normalize_name, renamed.values())))


def build_records(
    cell_rows: Iterator[tuple[str, list[Any]]],
    name: str,
    renamed: Mapping[str, str],
    delimiter: str = "",
) -> Iterator[FileRecord]:
    """`cell_rows` has each row's position and cells, starting with the header."""
    records = _name_cells(cell_rows, name)
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    roles = {key: columns.find_role(key, renamed) for record in sample[:1] for key in record.fields}
    number_columns = {
        key: NumberColumn([record.fields[key] for record in sample], delimiter)
        for key, role in roles.items()
        if role in ("answer", "prediction", "output")
    }
    for record in itertools.chain(sample, records):
        for key, role in roles.items():
            if role and isinstance(cell := record.fields.get(key), str):
                try:
                    record.fields[key] = _parse_cell(cell, role, number_columns.get(key))
                except ValueError as error:
                    raise InputError(f"{name}, {record.position}: {error}") from error
        yield record


def _name_cells(cell_rows: Iterator[tuple[str, list[Any]]], name: str) -> Iterator[FileRecord]:
    filled_rows = (
        (position, cells)
        for position, cells in cell_rows
        if not all(_FILLER_CELL.fullmatch(str(cell)) for cell in cells)
    )
    position, header_cells = next(filled_rows, ("", []))
    header = list(map(str, header_cells))
    if duplicates := [key for key in header if key and header.count(key) > 1]:
        raise InputError(f"{name}, {position}: two columns have the same name, {duplicates[0]!r}")
    for position, cells in filled_rows:
        if cells == header_cells:  # Concatenated files repeat the header.
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{name}, {position}: {len(cells)} cells under {len(header)} column names; "
                "enclose a cell that contains the delimiter in quotes"
            )
        if _is_totals_row(cells):
            raise InputError(f"{name}, {position}: this is a row of totals; delete it")
        pairs = enumerate(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
        # pandas writes its index without a column name, and reads it back under this one.
        fields = {key or f"Unnamed: {i}": cell for i, (key, cell) in pairs if key or cell != ""}
        yield FileRecord(fields, name, position)


def _is_totals_row(cells: Sequence[Any]) -> bool:
    first, *others = (text for cell in cells if (text := str(cell).strip()))
    return bool(_TOTAL_CELL.fullmatch(first)) and not re.search(r"[^\W\d]", "".join(others))


def _parse_cell(cell: str, role: str, number_column: NumberColumn | None) -> Any:
    text = cell.strip()
    if role == "answer" and _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"the answer {text} is a spreadsheet error; correct or clear the cell")
    if role == "answer" and text.lower() == "nan":
        return ""
    if role in ("answer", "solution") and text.startswith("["):
        items = literals.parse_literal(text)
        # Several numbers, as in [1, 2], are an interval or a vector, not accepted answers.
        if items and (len(items) == 1 or all(isinstance(item, str) for item in items)):
            return cell if isinstance(items[0], list) else items
    return number_column.convert_cell(cell, role == "answer") if number_column else cell
