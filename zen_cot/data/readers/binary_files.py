"""Streams rows from Parquet files and tar archives."""

import itertools
import tarfile
from collections.abc import Iterator
from typing import IO

from zen_cot.data.readers.records import MAX_ROW_BYTES, ROW_SIZE_ERROR, FileRecord
from zen_cot.errors import InputError
from zen_cot.json_limits import parse_json


def read_parquet(file: IO[bytes], name: str) -> Iterator[FileRecord]:
    import pyarrow.parquet  # Slow to import.

    table, row_numbers = pyarrow.parquet.ParquetFile(file, pre_buffer=False), itertools.count(1)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        if 0 < group.num_rows * MAX_ROW_BYTES < group.total_byte_size:  # Before decompression.
            raise InputError(f"{name}: {ROW_SIZE_ERROR}")
    for batch in table.iter_batches(1024):
        is_large = batch.nbytes > MAX_ROW_BYTES
        for fields in batch.to_pylist():
            position = f"row {next(row_numbers)}"
            if is_large and len(str(fields).encode()) > MAX_ROW_BYTES:
                raise InputError(f"{name}, {position}: {ROW_SIZE_ERROR}")
            yield FileRecord(fields, name, position)


def read_tar(file: IO[bytes], name: str) -> Iterator[FileRecord]:
    """Reads MATH's archive, which has one JSON file per row, without extracting it."""
    with tarfile.open(fileobj=file, mode="r|") as archive:
        for member in archive:
            if member.isfile() and member.name.endswith(".json") and "/." not in member.name:
                member_path, content = f"{name}/{member.name}", archive.extractfile(member)
                if not content or member.size > MAX_ROW_BYTES:
                    raise InputError(f"{member_path}: {ROW_SIZE_ERROR}")
                try:
                    yield FileRecord(parse_json(content.read()), member_path, "")
                except ValueError as error:
                    raise InputError(f"{member_path} cannot be read: {error}") from error
