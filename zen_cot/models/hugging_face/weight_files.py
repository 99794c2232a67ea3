"""Finds a checkpoint's safetensors files, and reads byte ranges of them on demand.

A file is the length of its header in 8 bytes, the JSON header, and the tensors' row-major data.
"""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from zen_cot.errors import InputError
from zen_cot.json_limits import parse_json
from zen_cot.runtime import storage

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_UNINDEXED_FILES = "model*.safetensors"
_FLOAT_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's limit.


class Tensor(Protocol):
    """An array, or one that only `np.asarray` reads. A slice selects consecutive rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> "Tensor": ...

    def __array__(self) -> np.ndarray: ...


class RangeFile(NamedTuple):
    name: str
    size: int
    read_range: Callable[[int, int], bytes]  # From a start and a stop offset.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A `Tensor` in a file. Reading it rejects non-finite values."""

    file: RangeFile
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: int | slice) -> "StoredTensor":
        selected, row_shape = range(self.shape[0])[rows], self.shape[1:]
        if isinstance(selected, range):
            start, shape = selected.start, (len(selected), *row_shape)
        else:
            start, shape = selected, row_shape
        offset = self.offset + start * math.prod(row_shape) * self.dtype.itemsize
        return dataclasses.replace(self, shape=shape, offset=offset)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = _read_exactly(self.file, self.offset, self.nbytes)
        values = np.frombuffer(data, self.dtype).reshape(self.shape)
        if not _is_finite(values):
            raise InputError(f"{self.name} in {self.file.name} contains NaN or infinity")
        return np.array(values, dtype, copy=copy)


def list_file_names(
    directory: Path, settings: dict[str, Any], available_names: Collection[str] | None = None
) -> list[str]:
    """Returns the weight files' names, with the precedence of `transformers`. They may not exist.

    `settings` is config.json, whose `transformers_weights` can name the file or the index.
    `available_names` replaces the listing of `directory`, if its weights are stored elsewhere.
    """
    if available_names is None:
        available_names = [file.name for file in directory.glob("model*")]
    defaults = (name for name in (SINGLE_FILE, INDEX_FILE) if name in available_names)
    name = settings.get("transformers_weights") or next(defaults, None)
    if name is None:
        return sorted(fnmatch.filter(available_names, _UNINDEXED_FILES))
    _check_file_name(name, "transformers_weights", (".safetensors", ".safetensors.index.json"))
    if name.endswith(".safetensors") or not (directory / name).exists():
        return [name]
    if not isinstance(weight_map := storage.read_json(directory / name).get("weight_map"), dict):
        raise InputError(f"{name} has no weight_map")
    for shard_name in weight_map.values():
        _check_file_name(shard_name, name, (".safetensors",))
    return sorted(set(weight_map.values()))


def open_tensors(files: Iterable[Path | RangeFile]) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each (name, tensor) unread. Rejects a truncated, quantized or duplicate tensor."""
    file_names: dict[str, str] = {}
    for file in files:
        for tensor in _read_header(file if isinstance(file, RangeFile) else open_range_file(file)):
            if tensor.name in file_names:
                other_name = file_names[tensor.name]
                raise InputError(f"{tensor.name} is in both {other_name} and {file.name}")
            file_names[tensor.name] = file.name
            yield tensor.name, tensor


def read_tensors(files: Iterable[Path | RangeFile]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each (name, tensor) of `open_tensors`, read whole."""
    return ((name, np.array(tensor)) for name, tensor in open_tensors(files))


def _check_file_name(name: Any, source: str, suffixes: tuple[str, ...]) -> None:
    path = PurePosixPath(str(name))
    if path.is_absolute() or ".." in path.parts or not str(name).endswith(suffixes):
        raise InputError(f"{source} lists {name!r}, not a safetensors file in the model directory")


def open_range_file(path: Path) -> RangeFile:
    if storage.is_remote(path):
        import fsspec

        filesystem = fsspec.filesystem("gcs")
        read_range = functools.partial(filesystem.cat_file, str(path))
        return RangeFile(path.name, filesystem.size(str(path)), read_range)

    def read_local_range(start: int, stop: int) -> bytes:
        with path.open("rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)

    return RangeFile(path.name, path.stat().st_size, read_local_range)


def _read_exactly(file: RangeFile, start: int, count: int) -> bytes:
    _check_size(file, start + count)
    data = file.read_range(start, start + count) if count else b""
    if len(data) != count:
        raise InputError(f"{file.name} gave {len(data)} bytes at offset {start}, not {count}")
    return data


def _check_size(file: RangeFile, min_size: int) -> None:
    if file.size < min_size:
        raise InputError(
            f"{file.name} is truncated: it has {file.size} bytes, and needs at least {min_size}"
        )


def _read_header(file: RangeFile) -> list[StoredTensor]:
    header_size = int.from_bytes(_read_exactly(file, 0, _LENGTH_BYTES), "little")
    if header_size > _MAX_HEADER_BYTES:
        raise InputError(f"{file.name} is not a safetensors file; it may be a Git LFS pointer")
    header = _read_exactly(file, _LENGTH_BYTES, header_size)
    try:
        tensors = [
            _parse_entry(file, name, entry, _LENGTH_BYTES + header_size)
            for name, entry in parse_json(header).items()
            if name != "__metadata__"
        ]
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file.name} has an invalid header: {error!r}") from error
    _check_size(file, max((tensor.offset + tensor.nbytes for tensor in tensors), default=0))
    return tensors


def _parse_entry(file: RangeFile, name: str, entry: Any, data_offset: int) -> StoredTensor:
    if (dtype := entry["dtype"]) not in _FLOAT_DTYPES:
        raise InputError(
            f"{name} in {file.name} has dtype {dtype}; quantized weights are not supported"
        )
    (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    tensor = StoredTensor(file, name, np.dtype(_FLOAT_DTYPES[dtype]), shape, data_offset + start)
    are_sizes = all(isinstance(x, int) and x >= 0 for x in (start, *shape))
    if not are_sizes or stop - start != tensor.nbytes:
        raise InputError(f"{name} in {file.name} has data_offsets that do not match shape={shape}")
    return tensor


def _is_finite(tensor: np.ndarray) -> bool:
    """Compares bit patterns, because `np.isfinite` is not vectorized for 16-bit floats.

    Non-finite values have the largest patterns: as signed integers if positive, else as unsigned.
    """
    infinities = np.array([np.inf, -np.inf], tensor.dtype)
    signed, unsigned = f"i{tensor.itemsize}", f"u{tensor.itemsize}"
    return bool(
        tensor.view(signed).max(initial=0) < infinities.view(signed)[0]
        and tensor.view(unsigned).max(initial=0) < infinities.view(unsigned)[1]
    )
