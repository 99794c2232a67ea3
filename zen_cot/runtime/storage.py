"""Files on a disk or in a `gs://` bucket, which has neither appends, renames nor locks."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import filelock

from zen_cot.errors import InputError
from zen_cot.json_limits import parse_json

Source = str | os.PathLike[str]


def to_string(source: Source) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path or a name, not {type(source).__name__}")
    return os.fspath(source)


def is_remote(source: Source) -> bool:
    return to_string(source).startswith("gs://")


def expand_user(source: Source) -> Path:
    """Unlike `Path.expanduser`, accepts a name such as `~backup` that starts with no user."""
    return Path(os.path.expanduser(to_string(source)))  # noqa: PTH111


def resolve_path(source: Source) -> Path:
    """Returns a `Path`, or for `gs://` an object with the subset of its methods for buckets."""
    if not is_remote(source):
        return expand_user(source)
    from etils import epath  # Slow to import.

    _import_buckets()
    return cast(Path, epath.Path(source))


def write_file(file: Path, content: str | bytes) -> None:
    """Writes `content` atomically."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(file):
        _import_buckets().check_leases(str(file))
        file.write_bytes(data)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".{file.name}.partial")
    try:
        with temporary_file.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_file.replace(file)
    except OSError as error:
        temporary_file.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(file)) from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        if isinstance(value := parse_json(file.read_bytes()), dict):
            return value
    except ValueError as error:
        raise InputError(f"{file} is not JSON: {error}") from error
    raise InputError(f"{file} is not a JSON object")


def write_json(file: Path, value: Any) -> None:
    write_file(file, json.dumps(value, indent=2) + "\n")


def move_entry(source: Path, destination: Path) -> None:
    """Moves a file or directory, and overwrites `destination`."""
    if is_remote(source):
        _import_buckets().move_entry(str(source), str(destination))
        return
    destination.parent.mkdir(exist_ok=True)
    if destination.is_dir():
        shutil.rmtree(destination)
    source.replace(destination)


@contextlib.contextmanager
def open_local_copy(file: Path) -> Iterator[Path]:
    if not is_remote(file):
        yield file
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        local_copy = Path(temporary_directory, file.name)
        _import_buckets().download_file(str(file), str(local_copy))
        yield local_copy


@contextlib.contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Holds an exclusive lock on `directory`. The lock of a killed process expires."""
    file = directory / ".lock"
    lock: contextlib.AbstractContextManager[Any]
    if is_remote(directory):
        lock = _import_buckets().hold_lease(str(file), wait)
    else:
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(file, blocking=wait)
    try:
        with lock:
            yield
    except filelock.Timeout as error:
        raise InputError(f"another run is writing to {directory}") from error


def _import_buckets() -> ModuleType:
    """The import is slow, and registers the file system that `gs://` paths use."""
    from zen_cot.runtime import buckets

    return buckets
