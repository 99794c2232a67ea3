"""Attention as matrix products, over blocks of queries, with a backward pass that saves no logits.

Shape suffixes: B rows, K key heads, G query heads per key head, T queries, S keys, H head size,
I and O a product's input and output size.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from zen_cot.kernels.matmul import contract_rows
from zen_cot.kernels.softcap import apply_softcap, backpropagate_softcap

MASK_VALUE = -1e30  # Finite, so that a fully masked query gives no NaN.
_MIN_BLOCK_SIZE, _MAX_BLOCK_COUNT = 128, 4


class SoftmaxState(NamedTuple):
    """The online-softmax state of attention over a subset of the keys."""

    numerator: Array
    max_logit: Array
    denominator: Array

    def merge(self, other: "SoftmaxState") -> "SoftmaxState":
        max_logit = jnp.maximum(self.max_logit, other.max_logit)
        self_scale = jnp.exp(self.max_logit - max_logit)
        other_scale = jnp.exp(other.max_logit - max_logit)
        numerator = self.numerator * self_scale + other.numerator * other_scale
        denominator = self.denominator * self_scale + other.denominator * other_scale
        return SoftmaxState(numerator, max_logit, denominator)

    def compute_output(self) -> Array:
        return self.numerator / self.denominator


def get_query_block_size(width: int) -> int:
    return math.ceil(width / min(_MAX_BLOCK_COUNT, max(1, width // _MIN_BLOCK_SIZE)))


def attend_partial(
    q_BKGTH: Array, k_BKSH: Array, v_BKSH: Array, mask_BTS: Array, softcap: float | None
) -> SoftmaxState:
    """Attends to the keys where `mask_BTS` is true, without normalizing."""
    logits = _mask_logits(_compute_logits(q_BKGTH, k_BKSH, softcap), mask_BTS)
    max_logit = logits.max(-1, keepdims=True)
    mass = jnp.exp(logits - max_logit)
    return SoftmaxState(_matmul_heads(mass, v_BKSH), max_logit, mass.sum(-1, keepdims=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attend_plain(
    q_BKGTH: Array, k_BKSH: Array, v_BKSH: Array, mask_BTS: Array, softcap: float | None = None
) -> Array:
    """Returns the attention output. `q_BKGTH` is already scaled by 1 / sqrt(head_dim).

    The last T keys are the queries' own, and `mask_BTS` must be causal on them: each block of
    queries skips the keys that follow it.
    """
    return _run_forward(q_BKGTH, k_BKSH, v_BKSH, mask_BTS, softcap)[0]


def _run_forward(
    q_BKGTH: Array, k_BKSH: Array, v_BKSH: Array, mask_BTS: Array, softcap: float | None
) -> tuple[Array, tuple[Array, ...]]:
    outputs, log_totals = [], []
    for queries, keys in _iter_blocks(mask_BTS):
        q, k, v = q_BKGTH[..., queries, :], k_BKSH[:, :, keys], v_BKSH[:, :, keys]
        state = attend_partial(q, k, v, mask_BTS[:, queries, keys], softcap)
        outputs.append(state.compute_output())
        log_totals.append(state.max_logit + jnp.log(state.denominator))
    output_BKGTH = jnp.concatenate(outputs, 3).astype(q_BKGTH.dtype)
    log_total_BKGT1 = jnp.concatenate(log_totals, 3)
    return output_BKGTH, (q_BKGTH, k_BKSH, v_BKSH, mask_BTS, output_BKGTH, log_total_BKGT1)


def _run_backward(
    softcap: float | None, residuals: tuple[Array, ...], d_output_BKGTH: Array
) -> tuple[Array | None, ...]:
    """Recomputes the probabilities from each query's log-sum-exp (Dao et al. 2022)."""
    q_BKGTH, k_BKSH, v_BKSH, mask_BTS, output_BKGTH, log_total_BKGT1 = residuals
    dtype = q_BKGTH.dtype
    mean_d_prob_BKGT1 = (d_output_BKGTH.astype(jnp.float32) * output_BKGTH).sum(-1, keepdims=True)
    d_queries, d_keys, d_values = [], *jnp.zeros((2, *k_BKSH.shape))
    for queries, keys in _iter_blocks(mask_BTS):
        q, d_output, log_total, mean_d_prob = (
            x[..., queries, :]
            for x in (q_BKGTH, d_output_BKGTH, log_total_BKGT1, mean_d_prob_BKGT1)
        )
        k, v = k_BKSH[:, :, keys], v_BKSH[:, :, keys]
        logits = _compute_logits(q, k, softcap)
        probs = jnp.exp(_mask_logits(logits, mask_BTS[:, queries, keys]) - log_total)
        d_logits = probs * (_matmul_heads(d_output, v.mT) - mean_d_prob)
        d_logits = backpropagate_softcap(d_logits, logits, softcap).astype(dtype)
        d_queries.append(_matmul_heads(d_logits, k))
        d_keys = d_keys.at[:, :, keys].add(
            contract_rows(_flatten_heads(d_logits), _flatten_heads(q))
        )
        d_values = d_values.at[:, :, keys].add(
            contract_rows(_flatten_heads(probs.astype(dtype)), _flatten_heads(d_output))
        )
    gradients = (jnp.concatenate(d_queries, 3), d_keys, d_values)
    return *(x.astype(dtype) for x in gradients), None


attend_plain.defvjp(_run_forward, _run_backward)


def _iter_blocks(mask_BTS: Array) -> Iterator[tuple[slice, slice]]:
    """Yields the queries of each block, and the keys that they may attend to."""
    _, query_count, key_count = mask_BTS.shape
    block_size = get_query_block_size(query_count)
    for start in range(0, query_count, block_size):
        stop = start + block_size
        yield slice(start, stop), slice(key_count - query_count + stop)


def _compute_logits(q_BKGTH: Array, k_BKSH: Array, softcap: float | None) -> Array:
    return apply_softcap(_matmul_heads(q_BKGTH, k_BKSH.mT), softcap)


def _mask_logits(logits_BKGTS: Array, mask_BTS: Array) -> Array:
    return jnp.where(mask_BTS[:, None, None], logits_BKGTS, MASK_VALUE)


def _matmul_heads(x_BKGTI: Array, y_BKIO: Array) -> Array:
    product = jnp.matmul(
        _flatten_heads(x_BKGTI).astype(y_BKIO.dtype), y_BKIO, preferred_element_type=jnp.float32
    )
    return product.reshape(*x_BKGTI.shape[:-1], -1)


def _flatten_heads(x_BKGTI: Array) -> Array:
    return jax.lax.collapse(x_BKGTI, 2, 4)
