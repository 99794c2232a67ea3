"""The device mesh, and the tables from dimension name to mesh axis."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from zen_cot.errors import InputError

Dims = Sequence[str | None]

AXES = ("data", "fsdp", "expert", "tensor")
# Code names an array's logical dimensions, and this table gives the mesh axes that shard each one.
# An empty tuple replicates the dimension. For example, the MLP's `up` weight has the dimensions
# ("layers", "embed", "mlp"): with fsdp=4 and tensor=2, a device stores [layers, D / 4, F / 2].
#
#   data    Data parallelism: shards the batch, and replicates the weights.
#   fsdp    Shards the batch and each weight's "embed" dimension. XLA all-gathers a layer's weights
#           when it runs the layer, and reduce-scatters their gradients.
#   tensor  Tensor parallelism: shards attention heads, MLP units and the vocabulary. These weights
#           stay sharded, and XLA all-reduces the activations.
#   expert  Shards the experts of a mixture-of-experts block. Elsewhere it extends `fsdp`.
#
# An array can use a mesh axis only once, and a device's experts need the tokens of the whole
# `expert` axis. So "expert_embed" and "expert_batch" are "embed" and "batch" without that axis.
MESH_AXES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "layers": (),
    "batch": ("data", "fsdp", "expert"),
    "embed": ("fsdp", "expert"),
    "heads": ("tensor",),  # The columns of all heads, in a projection or its output.
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
    "expert_batch": ("data", "fsdp"),
    "expert_embed": ("fsdp",),
    # Attention's own arrays, and the KV cache.
    "rows": ("data", "fsdp", "expert"),
    "kv_heads": ("tensor",),
}
# A decode step has one token per row, so its activations are far smaller than the weights. The
# `fsdp` axis then extends `tensor`: no weight moves, and attention alone is sharded by row.
DECODING_MESH_AXES = MESH_AXES | {
    "batch": ("data",),
    "embed": (),
    "heads": ("tensor", "fsdp"),
    "mlp": ("tensor", "fsdp"),
    "vocab": ("tensor", "fsdp"),
    "expert_batch": ("data",),
    "expert_embed": (),
}
_IS_DECODING = jax.make_user_context(False)  # Part of the cache key of every trace.
_AXIS_TYPES = (AxisType.Auto,) * len(AXES)


def resolve_mesh_shape(
    device_count: int, data: int = -1, fsdp: int = 1, tensor: int = 1, expert: int = 1
) -> tuple[int, ...]:
    """Returns the axis sizes in the order of `AXES`. A size of -1 takes the remaining devices."""
    sizes = (data, fsdp, expert, tensor)
    fixed_product = abs(math.prod(sizes))
    non_positive_sizes = [size for size in sizes if size < 1]
    if non_positive_sizes not in ([], [-1]) or device_count % fixed_product:
        description = ", ".join(f"{axis}={size}" for axis, size in zip(AXES, sizes, strict=True))
        raise InputError(
            f"mesh {description} does not divide {device_count} device(s): the product of the "
            "axis sizes must divide the device count, and at most one size may be -1"
        )
    return tuple(device_count // fixed_product if size == -1 else size for size in sizes)


def make_mesh(data: int = -1, fsdp: int = 1, tensor: int = 1, expert: int = 1) -> Mesh:
    """Returns a mesh for `jax.set_mesh`."""
    shape = resolve_mesh_shape(jax.device_count(), data, fsdp, tensor, expert)
    return Mesh(arrange_devices(jax.devices(), shape), AXES, axis_types=_AXIS_TYPES)


def arrange_devices(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """Returns `devices` as an array of `shape`, in which the last axes have the fastest links.

    TPU slices, and GPU nodes, are joined by a slower network. The first axes span that network,
    since they communicate least often.
    """
    size = math.prod(shape)
    if size < len(devices) and len({device.process_index for device in devices}) > 1:
        raise InputError(
            f"the mesh has {size} devices; "
            f"on several hosts, the mesh must use all {len(devices)} devices"
        )
    devices = devices[:size]
    slice_sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slice_sizes) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(slice_sizes.values())) > 1:
        counts = ", ".join(map(str, slice_sizes.values()))
        raise InputError(f"every slice or node must have equally many devices, not {counts}")
    slice_counts: list[int] = []  # Along each axis.
    for axis_size in shape:
        slice_counts.append(math.gcd(axis_size, len(slice_sizes) // math.prod(slice_counts)))
    local_shape = [axis_size // count for axis_size, count in zip(shape, slice_counts, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        local_shape, slice_counts, devices, allow_split_physical_axes=True
    )


def use_mesh(sizes: Mapping[str, int] | None) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that sets the mesh, or keeps the current one if `sizes` is empty."""
    return jax.set_mesh(make_mesh(**sizes)) if sizes else contextlib.nullcontext()


@contextlib.contextmanager
def use_decoding_axes() -> Iterator[None]:
    """Replaces `MESH_AXES` by `DECODING_MESH_AXES`."""
    with _IS_DECODING(True):
        yield


def make_abstract_mesh(shape: tuple[int, ...]) -> AbstractMesh:
    """Returns a mesh without devices, which is sufficient to lower programs."""
    return AbstractMesh(shape, AXES, _AXIS_TYPES)


def get_shard_count(dim: str | None) -> int:
    """Returns the number of shards of the logical dimension `dim` on the current mesh."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes.get(axis, 1) for axis in _get_axes(dim))


def make_partition_spec(*dims: str | None) -> PartitionSpec:
    return PartitionSpec(*(_get_axes(dim) or None for dim in dims))


def constrain(x: jax.Array, *dims: str | None) -> jax.Array:
    """Shards the leading dimensions of an activation."""
    return jax.lax.with_sharding_constraint(x, make_partition_spec(*dims)) if _has_mesh() else x


def replicate_array(x: jax.Array) -> jax.Array:
    return constrain(x)


def take_rows(x: jax.Array, indices: Any, *dims: str | None) -> jax.Array:
    """Returns `x[indices]`, where `x` has the dimensions `dims`.

    Without the constraint, JAX would scatter the gradient into its accumulator element by element,
    and XLA would all-gather the whole batch's cotangent for that.
    """
    return constrain(x, *dims)[indices]


def map_shards(
    function: Callable[..., Any], inputs: Sequence[Any], outputs: Any, axes: Sequence[str] = AXES
) -> Any:
    """Wraps `function` to run on each shard along the mesh `axes`, with no implicit communication.

    `inputs` and `outputs` are pytree prefixes of its arguments and results, with `Dims` as leaves.
    """
    if not _has_mesh():
        return function
    axis_names = set(axes) - set(jax.sharding.get_abstract_mesh().manual_axes)

    def make_spec(dims: Dims) -> PartitionSpec:
        return jax.P(*(tuple(x for x in _get_axes(dim) if x in axes) or None for dim in dims))

    in_specs, out_specs = jax.tree.map(
        make_spec, [list(inputs), outputs], is_leaf=lambda node: type(node) is tuple
    )
    return jax.shard_map(
        function,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names=axis_names,
        check_vma=False,
    )


def get_shard_index(dim: str) -> Any:
    """Returns the index of this device's shard of `dim`. Only valid inside `map_shards`."""
    return jax.lax.axis_index(_get_table()[dim]) if _has_mesh() else 0


def sum_over_shards(x: jax.Array, *dims: str) -> jax.Array:
    """Sums `x` over the mesh axes that shard `dims`. Only valid inside `map_shards`."""
    axes = tuple(axis for dim in dims for axis in _get_table()[dim])
    return jax.lax.psum(x, axes) if _has_mesh() else x


def pad_to_multiples(x: jax.Array, multiples: Sequence[int]) -> jax.Array:
    """Zero-pads each leading dimension of `x` to a multiple of its entry in `multiples`."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=False)]
    return jnp.pad(x, padding + [(0, 0)] * (x.ndim - len(padding)))


def check_divisible(shape: Sequence[int], dims: Dims) -> None:
    for size, dim in zip(shape, dims, strict=True):
        if size % get_shard_count(dim):
            raise InputError(
                f"the mesh's shard count, {get_shard_count(dim)}, does not divide "
                f"the model's {dim} dimension, of size {size}"
            )


def shard_array(x: jax.Array | np.ndarray, dims: Dims) -> jax.Array:
    """Puts a weight on the current mesh, or on the default device when there is none."""
    check_divisible(x.shape, dims)
    if isinstance(x, jax.core.Tracer):  # `plan` traces the stages, on a mesh with no devices.
        return constrain(x, *dims)
    return jax.device_put(x, make_partition_spec(*dims) if _has_mesh() else None)


def _get_table() -> dict[str | None, tuple[str, ...]]:
    return DECODING_MESH_AXES if _IS_DECODING.value else MESH_AXES


def _get_axes(dim: str | None) -> tuple[str, ...]:
    """Omits the axes along which `map_shards` has already split the arrays."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in _get_table()[dim] if axis not in manual_axes)


def _has_mesh() -> bool:
    return not jax.sharding.get_abstract_mesh().empty
