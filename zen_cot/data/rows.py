"""Input rows: reading them from any supported file, accessing their fields, and adding fields."""

import contextlib
import functools
import gzip
import itertools
import json
import math
import re
import sys
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zen_cot.data import columns, literals
from zen_cot.data.readers import binary_files, csv_files, decoding, json_files, workbooks
from zen_cot.data.readers.records import FileRecord
from zen_cot.errors import InputError, get_first_line
from zen_cot.runtime import storage
from zen_cot.text.chains import format_scalar

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".tar")

_QUOTED_LIST_START = re.compile(r"""\s*\[['"]""")


class InputRecord(dict[str, Any]):
    """A row with its location, for error messages. Field names match in any letter case."""

    def __init__(self, fields: Any, file: str, position: str) -> None:
        self.file = file
        self.location = f"{file}, {position}" if file and position else file or position
        if not isinstance(fields, (dict, Mapping)):  # The check for dict is much faster.
            raise self.make_error("a row must be an object with named fields")
        super().__init__(fields)

    def make_error(self, cause: str) -> InputError:
        return InputError(f"{self.location}: {cause}")

    def make_missing_error(self, cause: str) -> InputError:
        return self.make_error(f"{cause}; the row has {', '.join(map(str, self)) or 'no fields'}")

    def wrap_nested(self, fields: Any) -> "InputRecord":
        """Wraps an object that is nested in this row."""
        return InputRecord(fields, "", self.location)

    def has_field(self, *names: str) -> bool:
        """Returns whether any of `names` is present, even with an empty value."""
        return bool(_match_keys(tuple(self), names))

    def find_key(self, *names: str) -> str | None:
        """Returns the row's own spelling of the first of `names` that is present, or None."""
        return next(iter(_match_keys(tuple(self), names)), None)

    def require_fields(self, *names: str) -> None:
        """Raises InputError unless all of `names` are present."""
        for name in names:
            if not self.has_field(name):
                raise self.make_missing_error(f'no field "{name}"')

    def get_value(self, *names: str) -> Any:
        """Returns the first non-empty value among `names`, or None."""
        for key in _match_keys(tuple(self), names):
            if (value := _to_builtin(self[key])) is not None:
                return value
        return None

    def parse_value(self, *names: str) -> Any:
        """Like `value`, but text that spells a list or dict is returned as one."""
        value = self.get_value(*names)
        parsed = literals.parse_literal(value) if isinstance(value, str) else None
        return value if parsed is None else parsed

    def get_optional_text(self, *names: str) -> str:
        return self.to_text(self.get_value(*names), names[0])

    def get_text(self, *names: str) -> str:
        if not (text := self.get_optional_text(*names)):
            raise self.make_missing_error(f'no text in "{names[0]}"')
        return text

    def get_items(self, *names: str) -> list[Any]:
        """Returns a list. In text, that is JSON, a Python or numpy repr, or one item per line."""
        value = self.get_value(*names)
        if isinstance(value, str):
            items = literals.parse_literal(value)
            # Parentheses around numbers are mathematics, as in the step "(1, 2)".
            if isinstance(items, list) and not re.match(r"\s*\([^'\"]*\)\s*$", value):
                return items
            if _QUOTED_LIST_START.match(value):
                raise self.make_error(
                    f'the list in "{names[0]}" is truncated or malformed: {value[:40]!r}; '
                    "write it as JSON or as one item per line"
                )
            return [line for line in re.split("[\r\n]", value) if line.strip()]
        if not isinstance(value, list):
            raise self.make_missing_error(f'no list in "{names[0]}"')
        return value

    def get_texts(self, *names: str) -> tuple[str, ...]:
        return tuple(self.to_text(item, names[0]) for item in self.get_items(*names))

    def to_text(self, value: Any, name: str) -> str:
        """Converts a scalar or a one-item list. `name` is its field, for the error message."""
        value = _to_builtin(value)
        if isinstance(value, list) and len(value) <= 1:
            value = _to_builtin(value[0]) if value else None
        if isinstance(value, list | dict):
            raise self.make_error(f'"{name}" holds a {type(value).__name__} where text should be')
        # JSON can encode a lone surrogate, which no tokenizer accepts.
        text = format_scalar(value).encode(errors="replace").decode()
        return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def to_input_records(rows: Iterable[Mapping[str, Any]]) -> list[InputRecord]:
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"rows must be a list of dictionaries, not {type(rows).__name__}")
    return [
        row if isinstance(row, InputRecord) else InputRecord(row, "", f"row {number}")
        for number, row in enumerate(to_list(rows), 1)
    ]


def to_list(value: Any) -> list[Any]:
    """Returns an iterable's items or a DataFrame's rows. Text and a dictionary are one item."""
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    is_single = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    return [value] if is_single else list(value)


def add_fields(row: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `row` with `fields`. A different value that `row` has for NAME moves to input_NAME.

    If that name also exists, the value moves to input_input_NAME, and so on.
    """
    merged = {**row, **fields}
    for name, value in fields.items():
        if name in row and not (_to_builtin(row[name]) is None or _is_same(row[name], value)):
            backup_name = f"input_{name}"
            while not _is_same(merged.setdefault(backup_name, row[name]), row[name]):
                backup_name = f"input_{backup_name}"
    return merged


def format_jsonl(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def get_suffix(path: Path) -> str:
    """Returns the format's suffix in lower case, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: str | Path, renamed: Mapping[str, str] | None = None) -> Iterator[InputRecord]:
    """Streams a file's rows; `-` is standard input. `renamed` maps roles to its column names."""
    name = str(path)
    opener = gzip.open if name.lower().endswith(".gz") else open
    with (
        storage.open_local_copy(storage.resolve_path(path)) as local,
        contextlib.nullcontext(sys.stdin.buffer) if name == "-" else opener(local, "rb") as file,
    ):
        try:
            yield from itertools.starmap(InputRecord, _read_records(file, name, renamed or {}))
        except InputError:
            raise
        except (ValueError, EOFError, OSError, RuntimeError, zlib.error, tarfile.TarError) as error:
            raise InputError(f"{name} cannot be read: {get_first_line(error)}") from error


def _read_records(file: Any, name: str, renamed: Mapping[str, str]) -> Iterator[FileRecord]:
    suffix = get_suffix(Path(name))
    if suffix == ".parquet":
        return binary_files.read_parquet(file, name)
    if suffix == ".tar":
        return binary_files.read_tar(file, name)
    if suffix in workbooks.SUFFIXES:
        return workbooks.read_workbook(file, name, renamed)
    blocks = decoding.decode_blocks(file, name)
    first_block = next(blocks, "")
    blocks = itertools.chain([first_block], blocks)
    if suffix in (".csv", ".tsv") or (
        suffix not in SUFFIXES and csv_files.has_header(first_block, renamed)
    ):
        return csv_files.read_csv(blocks, name, renamed)
    return json_files.read_json(blocks, name, expand_tables=suffix == ".json")


@functools.lru_cache(maxsize=4096)
def _match_keys(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the key that matches each of `names`. Cached, as a file's rows share their keys."""
    normalized = {columns.normalize_name(key): key for key in reversed(keys)}
    matches = (n if n in keys else normalized.get(columns.normalize_name(n)) for n in names)
    return tuple(key for key in matches if key is not None)


def _to_builtin(value: Any) -> Any:
    """Converts tuples and numpy values to lists and scalars, and every kind of blank to None."""
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType":
        return None
    return list(value) if isinstance(value, tuple) else value


def _is_same(first: Any, second: Any) -> bool:
    """Compares as JSON, in which true differs from 1 and NaN equals itself."""
    first, second = (json.dumps(_to_builtin(value), default=str) for value in (first, second))
    return first == second
