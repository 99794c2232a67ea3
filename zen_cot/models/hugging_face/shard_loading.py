"""Loads a sharded weight from stored matrices, so that a host reads no more than it will hold.

A file stores a matrix row by row, so a shard of its columns is scattered over all of it. Each
device therefore reads whole rows, as many values as its shard has, and the devices then exchange
them. With two devices, for a matrix whose columns are sharded:

    read     0 0 0 0      held     0 0 1 1
             1 1 1 1               0 0 1 1
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from zen_cot import sharding
from zen_cot.models.hugging_face.weight_files import Tensor
from zen_cot.models.weights import WeightSpec
from zen_cot.runtime import hosts

# By the index of a layer or an expert in the weight: the tensors whose rows form that slice.
Blocks = Mapping[tuple[int, ...], Sequence[Tensor]]
_Ranges = tuple[range, ...]  # The indices of a shard, in each dimension.

_THREAD_COUNT = 16  # A remote file is read at a fraction of the network's speed per connection.
_MAX_READ_SIZE = 1 << 22  # Values.


def load_weight(spec: WeightSpec, blocks: Blocks, is_transposed: bool) -> jax.Array:
    """Returns the float32 weight on the current mesh. On a mesh, it is a collective operation.

    With `is_transposed`, the weight's last two dimensions are the stored columns and rows.
    """
    read_shard = functools.partial(_read_shard, blocks, is_transposed)
    if (mesh := jax.sharding.get_mesh()).empty:
        return jax.device_put(read_shard(tuple(map(range, spec.shape))))
    target = jax.NamedSharding(mesh, sharding.make_partition_spec(*spec.dims))
    source = _shard_rows(target, spec.shape, is_transposed) if _is_matrix(blocks) else target
    weight = _load_shards(spec.shape, source, read_shard)
    if source is target:
        return weight
    # Waiting frees the rows before the next weight is read.
    return jax.jit(_return_input, out_shardings=target)(weight).block_until_ready()


def _load_shards(
    shape: tuple[int, ...], source: jax.NamedSharding, read_shard: Callable[[_Ranges], np.ndarray]
) -> jax.Array:
    def to_ranges(slices: Any) -> _Ranges:
        return tuple(range(size)[s] for size, s in zip(shape, slices, strict=True))

    local_ranges = set(map(to_ranges, source.addressable_devices_indices_map(shape).values()))
    shards: dict[_Ranges, np.ndarray] = {}
    # A host sees invalid values only in its own shards, and all hosts must raise its error.
    hosts.gather_from_hosts(lambda: shards.update({x: read_shard(x) for x in local_ranges}))
    weight = jax.make_array_from_callback(shape, source, lambda x: shards[to_ranges(x)])
    return weight.block_until_ready()


def _return_input(x: jax.Array) -> jax.Array:
    return x


def _is_matrix(blocks: Blocks) -> bool:
    return len(next(iter(blocks.values()))[0].shape) == 2


def _shard_rows(
    target: jax.NamedSharding, shape: tuple[int, ...], is_transposed: bool
) -> jax.NamedSharding:
    """Moves the mesh axes of the stored columns to the rows, if they divide the row count."""
    row_dim, column_dim = (-1, -2) if is_transposed else (-2, -1)
    axes = [(x,) if isinstance(x, str) else x or () for x in target.spec]
    row_shards, column_shards = (
        math.prod(target.mesh.shape[axis] for axis in axes[dim]) for dim in (row_dim, column_dim)
    )
    if column_shards == 1 or shape[row_dim] % (row_shards * column_shards):
        return target
    axes[row_dim], axes[column_dim] = axes[row_dim] + axes[column_dim], ()
    return jax.NamedSharding(target.mesh, jax.P(*axes))


def _read_shard(blocks: Blocks, is_transposed: bool, ranges: _Ranges) -> np.ndarray:
    shard = np.empty([len(r) for r in ranges], np.float32)
    stored_view = shard.mT if is_transposed else shard
    ranges = (*ranges[:-2], ranges[-1], ranges[-2]) if is_transposed else ranges
    stacked_count = len(next(iter(blocks)))
    rows, *columns = ranges[stacked_count:]
    column_slices = [slice(r.start, r.stop) for r in columns]

    def copy_rows(task: tuple[tuple[int, ...], int, Tensor]) -> None:
        local_index, start, tensor = task
        values = np.asarray(tensor)[:, *column_slices]
        stored_view[local_index][start : start + len(values)] = values

    indices = itertools.product(*ranges[:stacked_count])
    tasks = (
        (local_index, start, tensor)
        for local_index, index in zip(np.ndindex(shard.shape[:stacked_count]), indices, strict=True)
        for start, tensor in _slice_rows(blocks[index], rows)
    )
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        list(executor.map(copy_rows, tasks))
    return shard


def _slice_rows(tensors: Sequence[Tensor], rows: range) -> Iterator[tuple[int, Tensor]]:
    """Yields `concatenate(tensors)[rows]` in bounded pieces, each with its offset in the result."""
    offset = 0
    for tensor in tensors:
        step = max(1, _MAX_READ_SIZE // math.prod(tensor.shape[1:]))
        stop = min(rows.stop - offset, tensor.shape[0])
        for start in range(max(rows.start - offset, 0), stop, step):
            yield offset + start - rows.start, tensor[start : min(start + step, stop)]
        offset += tensor.shape[0]
