"""The output file of a row command: checked first, resumable, and visible only when complete."""

import contextlib
import gzip
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

import filelock

from zen_cot.data import rows
from zen_cot.errors import InputError
from zen_cot.runtime import storage

# Suffixes that name a format other than JSON Lines, JSON or gzip.
_UNSUPPORTED_SUFFIXES = (
    ".csv .tsv .xlsx .xlsm .xlsb .xls .ods .parquet .pq .arrow .feather .orc .avro .pkl .pickle "
    ".npy .npz .h5 .db .sqlite .yaml .yml .toml .xml .html .md .pdf "
    ".tar .tgz .zip .bz2 .xz .zst .lz4 .7z"
).split()


def check_output(source: str, output: str | None) -> None:
    """Raises InputError if writing `output` would destroy data or misname the format."""
    input_status = _get_status(sys.stdin if source == "-" else storage.expand_user(source))
    output_status = _get_status(storage.expand_user(output) if output else sys.stdout)
    is_file = output_status is not None and stat.S_ISREG(output_status.st_mode)
    if is_file and input_status and output_status and os.path.samestat(input_status, output_status):
        name = f"--output={output}" if output else "standard output"
        raise InputError(f"{name} is the input file: write to another path")
    if not output:
        return
    if storage.is_remote(output):
        raise InputError(f"--output={output} must be a local path")
    path = storage.resolve_path(output)
    if path.is_dir() or output.endswith("/"):
        raise InputError(f"--output={output} is a directory")
    # `os.access` alone would let root overwrite a read-only file.
    if is_file and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"--output={output} is read-only")
    for suffix in (rows.get_suffix(path), rows.get_suffix(path.resolve())):
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise InputError(
                f"--output={output}: rows are not written as {suffix}; "
                "use .jsonl or .json, optionally with .gz"
            )


@contextlib.contextmanager
def open_output(
    output: str | None, job_id: str | None, chunk_size: int
) -> Iterator[tuple[TextIO, int]]:
    """Yields the stream for JSON Lines, and how many rows an earlier run of `job_id` wrote to it.

    A `job_id` of None never resumes.
    """
    if not output:
        yield sys.stdout, 0
        return
    path = storage.resolve_path(output)
    if path.exists() and not path.is_file():  # A pipe or a device.
        with path.open("w") as stream:
            yield stream, 0
        return
    target = path.resolve()  # A link is written through, not replaced.
    partial = target.with_name(f"{target.name}.{job_id or 'stream'}.partial")
    lock = partial.with_suffix(".lock")
    with filelock.FileLock(lock):
        try:
            row_count = _truncate_to_chunks(partial, chunk_size) if job_id else 0
            with partial.open("a" if job_id else "w") as stream:
                yield stream, row_count
            _publish_output(partial, target, path)
        finally:
            lock.unlink(missing_ok=True)
            if partial.exists() and not partial.stat().st_size:
                partial.unlink()


def _get_status(file: Path | IO[str] | None) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        if file is not None:
            return file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    return None


def _truncate_to_chunks(partial: Path, chunk_size: int) -> int:
    """Keeps whole chunks only, so that the rest is batched as in an uninterrupted run."""
    row_count = byte_count = 0
    with partial.open("a+b") as file:
        file.seek(0)
        for line_number, line in enumerate(file, 1):
            if line_number % chunk_size == 0 and line.endswith(b"\n"):
                row_count, byte_count = line_number, file.tell()
        file.truncate(byte_count)
    return row_count


def _publish_output(partial: Path, target: Path, named_path: Path) -> None:
    """Replaces `target` atomically, in the format that the suffix of `named_path` names."""
    is_array = rows.get_suffix(named_path) == ".json"
    is_compressed = named_path.name.lower().endswith(".gz")
    complete = partial.with_suffix(".converted") if is_array or is_compressed else partial
    try:
        if complete != partial:
            with partial.open("rb") as lines, complete.open("wb") as file:
                compressor = (
                    gzip.GzipFile("", "wb", fileobj=file, mtime=0) if is_compressed else None
                )
                with compressor or file as stream:
                    stream.writelines(_format_array(lines) if is_array else lines)
        if target.exists():
            shutil.copymode(target, complete)
        complete.replace(target)
        partial.unlink(missing_ok=True)
    finally:
        partial.with_suffix(".converted").unlink(missing_ok=True)


def _format_array(lines: IO[bytes]) -> Iterator[bytes]:
    yield b"["
    for index, line in enumerate(lines):
        yield (b",\n" if index else b"\n") + line.rstrip()
    yield b"\n]\n"
