"""Attention masks in a structured form, so that a kernel can avoid a dense one where possible.

Shape suffixes: B rows, T queries, S keys. The last T keys are the queries' own, and any before
them are the prefix.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Mask(NamedTuple):
    """A query attends causally within its segment, and to the columns [start, stop) of its spans.

    Kernels take a static `window` beside it, which limits the attention within a segment.
    """

    segments_BT: Array | None = None  # None if each row is one sequence, padded on the right.
    row_spans: tuple[Array, ...] = ()  # Each is [B, T, 2], and refers to earlier queries' keys.
    prefix_span_BT2: Array | None = None

    @property
    def has_spans(self) -> bool:
        return bool(self.row_spans) or self.prefix_span_BT2 is not None


def build_dense_mask(mask: Mask, window: int | None, q_BKGTH: Array, k_BKSH: Array) -> Array:
    """Returns the boolean `mask_BTS`."""
    row_count, query_count = len(q_BKGTH), q_BKGTH.shape[3]
    causal_TT = jnp.tri(query_count, dtype=bool)
    if window:
        causal_TT &= ~jnp.tri(query_count, k=-window, dtype=bool)
    mask_BTT = jnp.broadcast_to(causal_TT, (row_count, query_count, query_count))
    if mask.segments_BT is not None:
        mask_BTT &= mask.segments_BT[:, :, None] == mask.segments_BT[:, None]
    for span_BT2 in mask.row_spans:
        mask_BTT |= _expand_span(span_BT2, query_count)
    if mask.prefix_span_BT2 is None:
        return mask_BTT
    prefix_length = k_BKSH.shape[2] - query_count
    return jnp.concatenate([_expand_span(mask.prefix_span_BT2, prefix_length), mask_BTT], 2)


def _expand_span(span_BT2: Array, column_count: int) -> Array:
    columns = jnp.arange(column_count)
    return (span_BT2[..., :1] <= columns) & (columns < span_BT2[..., 1:])
