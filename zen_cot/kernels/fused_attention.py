"""Attention that does not materialize its logits: splash on a TPU, and cuDNN's on a GPU.

Each kernel receives as much of the mask's structure as it can use, and a dense mask for the rest:

    rows                       splash                            cuDNN
    one sequence               static causal mask                `is_causal`
    packed sequences           the same, and segment ids         `is_causal` and a dense mask
    shared prompts or forks    dense mask, empty tiles skipped   the same

Shape suffixes: B rows, K key heads, G query heads per key head, N = K * G, T queries, S keys,
H head size.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zen_cot import sharding
from zen_cot.kernels.masks import Mask, build_dense_mask

_LANE_COUNT = 128  # Splash's tile sizes must be multiples of it. cuDNN accepts the same padding.
# MaxText's default tile size, and by `device_kind` the query tile size of its v6e recipes.
_MAX_TILE_SIZE = 512
_MAX_QUERY_TILE_SIZES = {"TPU v6 lite": 1024}


def attend_fused(
    kernel: str,
    q_BKGTH: Array,
    k_BKSH: Array,
    v_BKSH: Array,
    mask: Mask,
    window: int | None = None,
    softcap: float | None = None,
) -> Array:
    """Returns the attention output. `q_BKGTH` is already scaled by 1 / sqrt(head_dim)."""
    row_multiple, dims = [sharding.get_shard_count("rows")], ("rows", "kv_heads")
    inputs = jax.tree.map(
        lambda x: sharding.pad_to_multiples(x, row_multiple), (q_BKGTH, k_BKSH, v_BKSH, mask)
    )
    attend = functools.partial(_KERNELS[kernel], window=window, softcap=softcap)
    return sharding.map_shards(attend, [dims, dims, dims, ("rows",)], dims)(*inputs)[: len(q_BKGTH)]


def choose_tile_sizes(query_count: int, key_count: int, device_kind: str) -> tuple[int, int]:
    """Returns the sizes that cover the queries and the keys in the fewest tiles, least padded."""

    def fit_tile(length: int, max_size: int) -> int:
        return _LANE_COUNT * math.ceil(length / math.ceil(length / max_size) / _LANE_COUNT)

    max_query_size = _MAX_QUERY_TILE_SIZES.get(device_kind, _MAX_TILE_SIZE)
    return fit_tile(query_count, max_query_size), fit_tile(key_count, _MAX_TILE_SIZE)


def _attend_splash(
    q_BKGTH: Array,
    k_BKSH: Array,
    v_BKSH: Array,
    mask: Mask,
    window: int | None,
    softcap: float | None,
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    query_count, key_count = q_BKGTH.shape[3], k_BKSH.shape[2]
    tile_sizes = choose_tile_sizes(query_count, key_count, jax.local_devices()[0].device_kind)
    query_tile, key_tile = tile_sizes
    make_kernel = functools.partial(
        splash.make_splash_mha_single_device,
        block_sizes=splash.BlockSizes(
            block_q=query_tile,
            block_kv=key_tile,
            block_q_dkv=query_tile,
            block_kv_dkv=key_tile,
            block_q_dq=query_tile,
            block_kv_dq=key_tile,
        ),
        attn_logits_soft_cap=softcap,
    )
    inputs: list[Any] = _pad_inputs(q_BKGTH, k_BKSH, v_BKSH, tile_sizes)

    def attend_dense_row(row: tuple[Array, ...], interpret: bool) -> Array:
        *qkv, mask_TS = row
        kernel = make_kernel(mask_TS[None], interpret=interpret)
        # Under jit, this flag is a tracer, but the kernel needs a Python bool.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(*qkv)

    def attend_dense(*arrays: Array, interpret: bool) -> Array:
        return jax.lax.map(functools.partial(attend_dense_row, interpret=interpret), arrays)

    def attend_static(q_BNTH: Array, k_BKSH: Array, *others: Any, interpret: bool) -> Array:
        shape, window_size = (q_BNTH.shape[2], k_BKSH.shape[2]), (window and window - 1, 0)
        head_masks = [splash.LocalMask(shape, window_size, offset=0)] * q_BNTH.shape[1]
        kernel = make_kernel(splash.MultiHeadMask(head_masks), interpret=interpret)
        return jax.vmap(kernel)(q_BNTH, k_BKSH, *others)

    if mask.has_spans:
        inputs.append(_pad_dense_mask(build_dense_mask(mask, window, q_BKGTH, k_BKSH), tile_sizes))
    elif mask.segments_BT is not None:
        segments = (sharding.pad_to_multiples(mask.segments_BT, (1, size)) for size in tile_sizes)
        inputs.append(splash.SegmentIds(*segments))
    attend = attend_dense if mask.has_spans else attend_static
    output_BNTH = jax.lax.platform_dependent(
        *inputs,
        tpu=functools.partial(attend, interpret=False),
        default=functools.partial(attend, interpret=True),
    )
    return output_BNTH[:, :, :query_count].reshape(q_BKGTH.shape)


def _attend_cudnn(
    q_BKGTH: Array, k_BKSH: Array, v_BKSH: Array, mask: Mask, window: int | None, softcap: None
) -> Array:
    """Falls back to XLA's implementation without a GPU."""
    query_count, key_count = q_BKGTH.shape[3], k_BKSH.shape[2]
    # With `is_causal`, cuDNN skips the tiles above the diagonal that starts at the first key. So
    # each prefix key needs a padding query, which saves time if the prefix is the shorter part.
    is_causal = key_count < 2 * query_count
    offset = key_count - query_count if is_causal else 0
    multiples, options = (_LANE_COUNT, _LANE_COUNT), dict[str, Any]()
    if mask.has_spans or mask.segments_BT is not None:
        mask_BTS = _pad_queries(build_dense_mask(mask, window, q_BKGTH, k_BKSH), offset)
        options["mask"] = _pad_dense_mask(mask_BTS, multiples)[:, None]
    elif window:
        options["local_window_size"] = (window - 1, 0)
    inputs = _pad_inputs(_pad_queries(q_BKGTH, offset), k_BKSH, v_BKSH, multiples)
    output_BTNH = jax.nn.dot_product_attention(
        *(x.swapaxes(1, 2) for x in inputs),
        scale=1.0,
        is_causal=is_causal,
        implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
        **options,
    )
    return output_BTNH[:, offset : offset + query_count].swapaxes(1, 2).reshape(q_BKGTH.shape)


def _pad_queries(x: Array, count: int) -> Array:
    """Prepends `count` zeros to the second-last dimension."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(count, 0), (0, 0)])


def _pad_inputs(
    q_BKGTH: Array, k_BKSH: Array, v_BKSH: Array, multiples: tuple[int, int]
) -> list[Array]:
    """Returns `q_BNTH`, `k_BKSH` and `v_BKSH`, with T and S padded to `multiples`."""
    q_BNTH = sharding.pad_to_multiples(jax.lax.collapse(q_BKGTH, 1, 3), (1, 1, multiples[0]))
    return [q_BNTH, *(sharding.pad_to_multiples(x, (1, 1, multiples[1])) for x in (k_BKSH, v_BKSH))]


def _pad_dense_mask(mask_BTS: Array, multiples: tuple[int, int]) -> Array:
    mask_BTS = sharding.pad_to_multiples(mask_BTS, (1, *multiples))
    # A fully masked query gives NaN, which would reach the gradients, so it attends to key 0.
    return mask_BTS.at[:, :, 0].max(~mask_BTS.any(-1))


_KERNELS: dict[str, Any] = {"splash": _attend_splash, "fused": _attend_cudnn}
