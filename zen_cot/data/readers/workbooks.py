"""Reads the rows of a spreadsheet workbook."""

import datetime
import io
from collections.abc import Iterator, Mapping
from typing import IO, Any

from zen_cot.data import splits
from zen_cot.data.readers import tables
from zen_cot.data.readers.records import FileRecord
from zen_cot.errors import InputError, get_first_line, warn_once

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_workbook(file: IO[bytes], name: str, renamed: Mapping[str, str]) -> Iterator[FileRecord]:
    """Reads each visible sheet with known columns. Among several, a sheet's name is its split."""
    sheets = _load_sheets(file, name)
    counts = {
        title: [tables.count_known_columns(row, renamed) for row in grid[: tables.MAX_TITLE_ROWS]]
        for title, grid in sheets.items()
    }
    titles = [title for title in sheets if any(counts[title])] or list(sheets)[:1]
    if skipped_titles := [title for title in sheets if title not in titles]:
        warn_once(f"Left out sheets of {name} with no known column: {', '.join(skipped_titles)}")
    for title in titles:
        cell_rows = [
            (f"sheet {title}, row {number}", [_convert_cell(cell) for cell in cells])
            for number, cells in enumerate(sheets[title], 1)
        ]
        header_index = counts[title].index(max(counts[title]))
        split = splits.find_split(title) if len(titles) > 1 else None
        for record in tables.build_records(iter(cell_rows[header_index:]), name, renamed):
            if split and not any(key.strip().lower() == "split" for key in record.fields):
                record.fields["split"] = split
            yield record


def _load_sheets(file: IO[bytes], name: str) -> dict[str, list[list[Any]]]:
    import python_calamine as calamine

    has_merged_cells = not name.lower().removesuffix(".gz").endswith(".ods")  # Not supported.
    grids = {}
    try:
        workbook = calamine.load_workbook(io.BytesIO(file.read()))
        for metadata in workbook.sheets_metadata:
            is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
            if is_visible and metadata.typ == calamine.SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(
                    metadata.name, load_merged_cells=has_merged_cells
                )
                grids[sheet.name] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                if has_merged_cells:
                    _fill_merged_rows(grids[sheet.name], sheet.merged_cell_ranges)
    except calamine.CalamineError as error:
        raise InputError(f"{name} cannot be read: {get_first_line(error)}") from error
    return {title: grid for title, grid in grids.items() if grid}


def _fill_merged_rows(grid: list[list[Any]], ranges: list[Any]) -> None:
    """A cell that spans rows, such as a passage for several questions, belongs to each of them."""
    for (top, left), (bottom, _) in ranges:
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        number = float(f"{cell:.15g}")  # Spreadsheets display 15 digits: 0.1 + 0.2 is 0.3.
        return int(number) if number.is_integer() else number
    if isinstance(cell, datetime.time):
        return cell.isoformat("seconds" if cell.second else "minutes")
    if isinstance(cell, datetime.date | datetime.timedelta):
        return str(cell)
    return getattr(cell, "value", cell)  # An error cell's value is its text, such as #DIV/0!.
