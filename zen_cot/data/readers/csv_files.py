"""Splits CSV and TSV text into cells. The header's column names determine the delimiter."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping

from zen_cot.data.readers import decoding, tables
from zen_cot.data.readers.records import MAX_ROW_BYTES, FileRecord
from zen_cot.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_HEADER_LENGTH = 1 << 16
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\W*', re.IGNORECASE)  # Excel's first line.


def read_csv(blocks: Iterator[str], name: str, renamed: Mapping[str, str]) -> Iterator[FileRecord]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = decoding.split_lines(blocks, name)
    sample = list(itertools.islice(lines, tables.MAX_TITLE_ROWS))
    _, header_index, delimiter = _find_header([line for _, line in sample], renamed)
    cell_rows = _parse_lines(itertools.chain(sample[header_index:], lines), delimiter, name)
    return tables.build_records(cell_rows, name, renamed, delimiter)


def has_header(text: str, renamed: Mapping[str, str]) -> bool:
    """Whether `text`, the start of a file whose suffix names no format, is a table."""
    if text.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        return False
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="")
    return _find_header(list(itertools.islice(lines, tables.MAX_TITLE_ROWS)), renamed)[0] > 0


def _find_header(lines: list[str], renamed: Mapping[str, str]) -> tuple[int, int, str]:
    """Returns the count of known column names, the line index and the delimiter of the header."""
    declared = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    best = (-1, 0, ",")
    for index, whole_line in enumerate(lines):
        line = whole_line[:_MAX_HEADER_LENGTH]
        if (declared and index == 0) or not line.strip(",;\t \r\n"):
            continue
        delimiters = sorted(_DELIMITERS, key=line.count, reverse=True)
        for delimiter in declared[1] if declared else delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if (count := tables.count_known_columns(cells, renamed)) > best[0]:
                best = (count, index, delimiter)
    return best


def _parse_lines(
    lines: Iterator[tuple[int, str]], delimiter: str, name: str
) -> Iterator[tuple[str, list[str]]]:
    """Yields each record's position and cells, starting with the header."""
    tab_count = None
    while numbered_line := next(lines, None):
        line_number, line = numbered_line
        if tab_count is None:
            tab_count = line.count("\t") if delimiter == "\t" else 0
        if tab_count and '"' in line and line.count("\t") == tab_count:
            lines, lookahead = itertools.tee(lines)
            next_line = next((text for _, text in lookahead if text.strip()), line)
            del lookahead  # Otherwise `tee` would buffer the rest of the file for it.
            if _has_literal_quote(line, next_line):
                yield f"line {line_number}", line.rstrip("\r\n").split("\t")
                continue
        texts = itertools.chain([line], (text for _, text in lines))
        try:
            cells = next(csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line_number}: not CSV: {error}; "
                'enclose a cell that contains " in quotes, and write that character as ""'
            ) from error
        yield f"line {line_number}", cells


def _has_literal_quote(line: str, next_line: str) -> bool:
    """Whether a TSV line with a full set of cells uses `"` as text, as TSV without quoting does."""
    # The second line closes an open quote, so the reader consumes it only in that case.
    reader = csv.reader([line, '"'], delimiter="\t", skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return True
    if reader.line_num == 1:
        return len(cells) != line.count("\t") + 1
    # A quoted cell's continuation would not be a full row itself.
    return next_line.count("\t") == line.count("\t")
