"""Rotary embeddings and grouped-query attention over packed rows.

Shape suffixes: B rows, K key heads, G query heads per key head, T queries, S keys, H head size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from zen_cot import sharding
from zen_cot.kernels import fused_attention, masks, plain_attention
from zen_cot.models import rope
from zen_cot.models.config import DecoderConfig
from zen_cot.packing import PackedBatch

Angles = tuple[Array, Array]  # RoPE's cosines and sines, each [B, T, H / 2].


class KeysValues(NamedTuple):
    """Each array is [B, K, S, H] for one layer, or [layers, B, K, S, H] for a decoder."""

    keys: Array
    values: Array


Prefix = KeysValues  # The KV cache of packed prompts, for the rows that continue them.


def attend_packed(
    kernel: str,
    batch: PackedBatch,
    q_BKGTH: Array,
    kv: KeysValues,
    prefix: Prefix | None,
    config: DecoderConfig,
    is_sliding: Array,
) -> Array:
    """Attends causally within each segment, and to each token's `fork_span` and `prompt_span`."""
    if prefix is not None:
        dims = ("rows", "kv_heads")
        row_prefix = (
            sharding.constrain(sharding.take_rows(x, batch.prompt_row, *dims), *dims)
            for x in prefix
        )
        kv = KeysValues(*(jnp.concatenate(pair, 2) for pair in zip(row_prefix, kv, strict=True)))

    def attend(window: int | None) -> Array:
        mask, softcap = _build_mask(batch, prefix is not None, window), config.attention_softcap
        if kernel != "plain":
            return fused_attention.attend_fused(kernel, q_BKGTH, *kv, mask, window, softcap)
        mask_BTS = masks.build_dense_mask(mask, window, q_BKGTH, kv.keys)
        return plain_attention.attend_plain(q_BKGTH, *kv, mask_BTS, softcap)

    window = config.sliding_window
    if not window or window >= kv.keys.shape[2]:
        return attend(None)
    # The layers are scanned, so `is_sliding` is traced, but the kernels need a static window.
    return jax.lax.cond(is_sliding, lambda: attend(window), lambda: attend(None))


def _build_mask(batch: PackedBatch, has_prefix: bool, window: int | None) -> masks.Mask:
    spans = [span for span in (batch.prompt_span, batch.fork_span) if span is not None]
    if window:
        # The spans hold a token's first positions in order, so the window shortens their starts.
        skipped_count_BT = jnp.asarray(batch.positions) + 1 - window
        for index, span_BT2 in enumerate(spans):
            start_BT, stop_BT = jnp.unstack(span_BT2, axis=-1)
            spans[index] = jnp.stack([start_BT + jnp.maximum(skipped_count_BT, 0), stop_BT], -1)
            skipped_count_BT -= stop_BT - start_BT
    prefix_span_BT2 = spans.pop(0) if has_prefix else None  # Else any prompts are in the same row.
    segments_BT = batch.segments
    if segments_BT is not None:
        segments_BT = sharding.constrain(jnp.asarray(segments_BT), "rows")
    return masks.Mask(segments_BT, tuple(spans), prefix_span_BT2)


def compute_rotary_angles(config: DecoderConfig, positions_BT: Array) -> list[Angles]:
    """Returns the angles of all layers, and then those of the sliding layers if they differ."""

    def compute_angles(theta: float, scaling: rope.RopeScaling | None) -> Angles:
        angles = positions_BT[..., None] * rope.compute_frequencies(config.head_dim, theta, scaling)
        amplitude = scaling.attention_factor if isinstance(scaling, rope.YarnRope) else 1.0
        return amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)

    local_angles = [compute_angles(theta, None)] if (theta := config.local_rope_theta) else []
    return [compute_angles(config.rope_theta, config.rope_scaling), *local_angles]


def select_layer_angles(all_angles: list[Angles], is_sliding: Any) -> Angles:
    """`all_angles` is the result of `compute_rotary_angles`."""
    if len(all_angles) == 1:
        return all_angles[0]
    return jax.tree.map(functools.partial(jax.lax.select_n, is_sliding), *all_angles)


def apply_rotary_embedding(x_BKGTH: Array, angles: Angles) -> Array:
    cos, sin = (x[:, None, None] for x in angles)
    first, second = jnp.split(x_BKGTH, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x_BKGTH.dtype)
