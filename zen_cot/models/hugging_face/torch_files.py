"""Reads PyTorch's `.bin` checkpoints, in which some PRMs are published, without running their code.

Such a file is a zip archive of raw buffers and a pickle that describes the tensors. The pickle may
name only the tensor constructor and storage types, and each name resolves to a function here.
"""

import collections
import dataclasses
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from zen_cot.errors import InputError, get_first_line
from zen_cot.models.hugging_face import weight_files
from zen_cot.models.hugging_face.weight_files import StoredTensor

FILE_PATTERN = "pytorch_model*.bin"
_DTYPES: dict[str, Any] = {
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "Double": np.float64,
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends in the lengths of two fields that follow it.


def open_tensors(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each (name, tensor) unread."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            (name,) = (x for x in archive.namelist() if x.endswith("/data.pkl"))
            with archive.open(name) as description:
                tensors = _TensorUnpickler(description, archive, path).load()
        named_tensors = [(x, dataclasses.replace(tensors[x], name=x)) for x in tensors]
    except Exception as error:  # A damaged archive or pickle can raise almost any exception.
        cause = get_first_line(error)
        raise InputError(f"{path.name} is not a readable PyTorch checkpoint: {cause}") from error
    yield from named_tensors


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, description: IO[bytes], archive: zipfile.ZipFile, path: Path) -> None:
        super().__init__(description)
        self._file = weight_files.open_range_file(path)
        self._entries = {x.filename.partition("/data/")[2]: x for x in archive.infolist()}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _view_storage(*arguments[:4])
        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return name.removesuffix("Storage")
        raise pickle.UnpicklingError(f"its pickle refers to {module}.{name}, which is never run")

    def persistent_load(self, identifier: Any) -> StoredTensor:
        _, dtype_name, key, *_ = identifier
        entry, dtype = self._entries[key], np.dtype(_DTYPES[dtype_name])
        if entry.compress_type != zipfile.ZIP_STORED:
            raise pickle.UnpicklingError("its buffers are compressed")
        header_end = entry.header_offset + _LOCAL_HEADER.size
        lengths = _LOCAL_HEADER.unpack(self._file.read_range(entry.header_offset, header_end))
        shape = (entry.file_size // dtype.itemsize,)
        return StoredTensor(self._file, key, dtype, shape, header_end + sum(lengths))


def _view_storage(
    storage: StoredTensor, start: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> StoredTensor:
    view = storage[start : start + math.prod(shape)]
    is_contiguous = all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )
    if not is_contiguous or view.shape != (math.prod(shape),):
        raise pickle.UnpicklingError(f"a tensor of shape {shape} is not contiguous in its buffer")
    return dataclasses.replace(view, shape=tuple(shape))
