"""The sampler's KV cache: one shared prefix, one prompt per group, and each row's new tokens.

A row stays on the device that holds its prompt, so attention to the cache needs no communication.
A layer with a sliding window stores every token too, and masks those outside its window.

Shape suffixes: G prompts, P prompt tokens, S shared prefix tokens, R rows in the decode batch.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from zen_cot import packing, sharding
from zen_cot.kernels.plain_attention import SoftmaxState, attend_partial
from zen_cot.models.attention import KeysValues
from zen_cot.models.config import DecoderConfig
from zen_cot.models.networks import Network, Params

# Attention skips the blocks of new tokens that are still empty. On an accelerator, each iteration
# of that loop costs as much as reading hundreds of tokens.
CPU_BLOCK_SIZE, ACCELERATOR_BLOCK_SIZE = 64, 512
_ROW_DIMS = ("rows", "kv_heads")


class LayerCache(NamedTuple):
    prefix: KeysValues | None  # [1, kv_heads, S, head_dim]
    prompts: KeysValues  # [G, kv_heads, P, head_dim]
    blocks: KeysValues  # The new tokens: [blocks, R, kv_heads, block_size, head_dim].


class RowIndex(NamedTuple):
    """The cached tokens that each row attends to, in every layer."""

    prefix_lengths_R: Array
    prompt_lengths_G: Array
    # The queries of a group form one matrix, so a single product covers the group's prompt.
    slot_R: Array  # The flat index of each row in `row_grid`.
    row_grid: Array  # [G, slots]: the row in each slot. An unused slot has any row.


class Cache(NamedTuple):
    row_index: RowIndex
    layers: list[LayerCache]


_LAYER_DIMS = LayerCache((None, "kv_heads"), _ROW_DIMS, (None, *_ROW_DIMS))  # type: ignore[arg-type]


def prefill_prompts(
    network: Network,
    params: Params,
    prefix_S: Array,
    prefix_lengths_G: Array,
    prompts_GP: Array,
) -> tuple[KeysValues | None, KeysValues]:
    """Returns the keys and values of the prefix and the prompts, stacked over the layers."""

    def prefill_rows(tokens_GP: Array, offset_G: Array, prefix: KeysValues | None) -> KeysValues:
        width = tokens_GP.shape[1]
        positions_GP = offset_G[:, None] + jnp.arange(width)
        span_GP2 = prefix and jnp.stack([0 * offset_G, offset_G], -1)[:, None].repeat(width, 1)
        batch = packing.PackedBatch(tokens_GP, positions_GP, None, 0 * offset_G, span_GP2, {})
        return network.run(params, batch, prefix, method="prefill")

    prefix = prefill_rows(prefix_S[None], jnp.zeros(1, int), None) if prefix_S.size else None
    return prefix, prefill_rows(prompts_GP, prefix_lengths_G, prefix)


def allocate_cache(
    prefilled: tuple[KeysValues | None, KeysValues],
    prefix_lengths_G: Array,
    prompt_lengths_G: Array,
    group_size: int,
    token_count: int,
) -> Cache:
    """Returns the cache of `group_size` rows per prompt, with room for `token_count` tokens."""
    layer_count, prompt_count, kv_heads, _, head_dim = prefilled[1].keys.shape
    max_size = CPU_BLOCK_SIZE if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK_SIZE
    block_count = math.ceil(token_count / max_size)
    block_size = 8 * math.ceil(token_count / block_count / 8)
    slot_R = jnp.arange(prompt_count * group_size)
    shape = (block_count, len(slot_R), kv_heads, block_size, head_dim)
    zeros = sharding.constrain(jnp.zeros(shape, prefilled[1].keys.dtype), None, *_ROW_DIMS)
    layers = []
    for layer_index in range(layer_count):
        prefix, prompts = jax.tree.map(operator.itemgetter(layer_index), prefilled)
        layers.append(LayerCache(prefix, prompts, KeysValues(zeros, zeros)))
    row_grid = slot_R.reshape(prompt_count, group_size)
    index = RowIndex(prefix_lengths_G.repeat(group_size), prompt_lengths_G, slot_R, row_grid)
    return Cache(index, layers)


def select_cache_rows(cache: Cache, kept_indices: Array) -> Cache:
    """Each device must keep as many rows as the others, all of them its own."""
    dims = Cache(("rows",), [_LAYER_DIMS] * len(cache.layers))  # type: ignore[arg-type]
    return sharding.map_shards(_select_local_rows, [dims, ("rows",)], dims)(cache, kept_indices)


def attend_cached(
    index: RowIndex,
    step: Array,
    q: Array,
    new_kv: KeysValues,
    layer: LayerCache,
    config: DecoderConfig,
    is_sliding: bool,
) -> tuple[Array, LayerCache]:
    """Attends from one token per row. Returns the output, and `layer` with that token appended."""
    input_dims = [("rows",), (), _ROW_DIMS, _ROW_DIMS, _LAYER_DIMS]
    window = config.sliding_window if is_sliding else None
    attend = functools.partial(_attend_locally, window, config.attention_softcap)
    attend = sharding.map_shards(attend, input_dims, [_ROW_DIMS, _LAYER_DIMS.blocks])
    output, blocks = attend(index, step, q, new_kv, layer)
    return output, layer._replace(blocks=blocks)


def _select_local_rows(cache: Cache, kept_indices: Array) -> Cache:
    index, row_R = cache.row_index, jnp.arange(len(kept_indices))
    kept_indices %= len(index.slot_R)
    slot_R = index.slot_R[kept_indices] % index.row_grid.size
    row_grid = index.row_grid.ravel().at[slot_R].set(row_R).reshape(index.row_grid.shape)
    prompt_indices: Array | slice = slice(None)
    # With no more rows than prompts, one prompt per row takes less memory than one per group.
    if len(row_R) <= len(row_grid):
        prompt_indices, slot_R, row_grid = slot_R // row_grid.shape[1], row_R, row_R[:, None]
    layers = [
        layer._replace(
            prompts=KeysValues(*(x[prompt_indices] for x in layer.prompts)),
            blocks=KeysValues(*(x[:, kept_indices] for x in layer.blocks)),
        )
        for layer in cache.layers
    ]
    lengths = index.prefix_lengths_R[kept_indices], index.prompt_lengths_G[prompt_indices]
    return Cache(RowIndex(*lengths, slot_R, row_grid), layers)


def _attend_locally(
    window: int | None,
    softcap: float | None,
    index: RowIndex,
    step: Array,
    q: Array,
    new_kv: KeysValues,
    layer: LayerCache,
) -> list[Array | KeysValues]:
    block_count, row_count, _, block_size, _ = layer.blocks.keys.shape
    start_indices = (step // block_size, 0, 0, step % block_size, 0)
    blocks = jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_slice(x, new[None], start_indices),
        layer.blocks,
        new_kv,
    )
    # Otherwise XLA repeats the update inside its reader, and copies the cache at every step.
    blocks = jax.lax.optimization_barrier(blocks)

    def make_mask(kv: KeysValues, lengths: Array, query_columns: Array) -> Array:
        """`query_columns` is the column that each query would have, if `kv` extended to it."""
        columns = jnp.arange(kv.keys.shape[2])
        mask = columns < lengths[:, None]
        return mask & (columns > query_columns[:, None] - window) if window else mask

    prompt_index_R, slot_R = jnp.divmod(index.slot_R % index.row_grid.size, index.row_grid.shape[1])
    q_grid = jnp.moveaxis(q[index.row_grid % row_count, :, :, 0], 1, 3)
    query_column_G = index.prompt_lengths_G + step
    mask_GP = make_mask(layer.prompts, index.prompt_lengths_G, query_column_G)
    state = attend_partial(q_grid, *layer.prompts, mask_GP[:, None], softcap)
    state = jax.tree.map(lambda x: x[prompt_index_R, :, :, slot_R][:, :, :, None], state)
    if layer.prefix:
        query_column_R = index.prefix_lengths_R + query_column_G[prompt_index_R]
        mask_RS = make_mask(layer.prefix, index.prefix_lengths_R, query_column_R)
        prefix_state = attend_partial(q.swapaxes(0, 3), *layer.prefix, mask_RS[None], softcap)
        state = state.merge(jax.tree.map(lambda x: x.swapaxes(0, 3), prefix_state))

    def merge_block(block_index: Array | int, state: SoftmaxState) -> SoftmaxState:
        block: KeysValues = jax.tree.map(lambda x: x[block_index], blocks)
        query_column = (step - block_index * block_size)[None]
        mask = make_mask(block, query_column + 1, query_column)
        return state.merge(attend_partial(q, *block, mask[None], softcap))

    if block_count == 1:
        state = merge_block(0, state)
    else:
        first_block = jnp.maximum(step + 1 - window, 0) // block_size if window else 0
        state = jax.lax.fori_loop(first_block, step // block_size + 1, merge_block, state)
    return [state.compute_output(), blocks]
