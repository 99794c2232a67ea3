"""Streams rows from JSON Lines, from a JSON array, and from the layouts of pandas' `to_json`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from zen_cot.data.readers.records import (
    MAX_ROW_BYTES,
    ROW_SIZE_ERROR,
    FileRecord,
    exceeds_row_limit,
)
from zen_cot.errors import InputError
from zen_cot.json_limits import parse_json_at

# Allowed between rows: whitespace, commas, a BOM, `//` comments and Markdown code fences.
_SEPARATOR = re.compile(r"(?:[\s,\ufeff]++|(?://|```)[^\r\n]*+[\r\n]?)*+")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
_MAX_TOKEN_LENGTH = 16  # A syntax error this close to the end of the buffer may be truncation.


def read_json(blocks: Iterator[str], name: str, expand_tables: bool) -> Iterator[FileRecord]:
    """With `expand_tables`, a top-level object that holds a whole table yields its rows."""
    parser, is_in_array, row_count = _StreamParser(blocks, name), False, 0
    while character := parser.skip_separators():
        # In JSON Lines, an array that holds no objects is a malformed row.
        if character == ("]" if is_in_array else "[") and (
            is_in_array or expand_tables or parser.is_at_array_of_objects()
        ):
            is_in_array = not is_in_array
            parser.index += 1
            continue
        position, value = f"line {parser.line_number}", parser.parse_value()
        table = [value] if is_in_array else expand_tables and _expand_table(value)
        if not table:
            yield FileRecord(value, name, position)
            continue
        for fields in table:
            row_count += 1
            yield FileRecord(fields, name, f"{position}, row {row_count}")
    if is_in_array:
        raise InputError(f"{name}, line {parser.line_number}: not JSON: the array is not closed")


class _StreamParser:
    """Parses consecutive JSON values, with only the unread part of a block in memory."""

    def __init__(self, blocks: Iterator[str], name: str) -> None:
        self._blocks, self._name, self._buffer = blocks, name, ""
        self.index, self.line_number = 0, 1

    def skip_separators(self) -> str:
        """Returns the next value's first character, or "" at the end of the file."""
        while True:
            separator = _SEPARATOR.match(self._buffer, self.index)
            end = separator.end() if separator else self.index
            if end + _MAX_TOKEN_LENGTH < len(self._buffer) or not self._read_block():
                self._advance(end)
                return self._buffer[end : end + 1]

    def is_at_array_of_objects(self) -> bool:
        return bool(_ARRAY_OF_OBJECTS.match(self._buffer, self.index))

    def parse_value(self) -> Any:
        while True:
            try:
                value, end = parse_json_at(self._buffer, self.index)
                break
            except json.JSONDecodeError as error:
                is_at_end = error.pos + _MAX_TOKEN_LENGTH > len(self._buffer)
                if (is_at_end or error.msg.startswith("Unterminated")) and self._read_block():
                    continue
                # A truncated row fails only at the start of the next row.
                self._advance(max(self.index, len(self._buffer[: error.pos].rstrip())))
                raise self._make_error(f"not JSON: {error.msg.removesuffix(' at')}") from error
            except ValueError as error:
                raise self._make_error(f"cannot be read: {error}") from error
        if exceeds_row_limit(self._buffer[self.index : end]):
            raise self._make_error(ROW_SIZE_ERROR)
        self._advance(end)
        return value

    def _read_block(self) -> bool:
        if len(self._buffer) - self.index > MAX_ROW_BYTES:
            raise self._make_error(ROW_SIZE_ERROR)
        if (block := next(self._blocks, None)) is None:
            return False
        self._buffer, self.index = self._buffer[self.index :] + block, 0
        return True

    def _advance(self, end: int) -> None:
        self.line_number += self._buffer.count("\n", self.index, end)
        self.index = end

    def _make_error(self, cause: str) -> InputError:
        return InputError(f"{self._name}, line {self.line_number}: {cause}")


def _expand_table(value: Any) -> list[Any] | None:
    """Returns the rows of pandas' `split`, `table`, `index` or `columns` layout, or None."""
    if not (isinstance(value, dict) and value):
        return None
    data, names = value.get("data"), value.get("columns")
    if isinstance(data, list) and value.keys() <= {"data", "columns", "index", "schema"}:
        if isinstance(names, list) and all(isinstance(cells, list) for cells in data):
            return [dict(zip(map(str, names), cells, strict=True)) for cells in data]
        return data
    if not all(isinstance(child, dict) for child in value.values()):
        return None
    if all(map(str.isdecimal, value)):
        return list(value.values())
    indices = next(iter(value.values()))
    if all(map(str.isdecimal, indices)):
        return [{name: column.get(index) for name, column in value.items()} for index in indices]
    return None
