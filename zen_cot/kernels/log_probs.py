"""Differentiable token log-probabilities that never hold the logits of a whole batch.

Shape suffixes: B rows, T tokens, C tokens of a chunk, D hidden units, V vocabulary.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zen_cot import sharding
from zen_cot.kernels.matmul import contract_rows
from zen_cot.kernels.softcap import apply_softcap, backpropagate_softcap

_Gradients = tuple[Array, Array]  # With respect to hidden_BTD and unembed_VD.
_Carry = tuple[Array, _Gradients]

# For a smaller embedding, the last chunk's padding takes less time than compiling more sizes.
_MIN_EMBEDDING_SIZE = 1 << 23


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def compute_log_probs(
    hidden_BTD: Array,
    unembed_VD: Array,
    targets_BT: Array,
    expected_cotangent_BT: Array | None,
    temperature: float,
    chunk_size: int,
    softcap: float | None = None,
) -> Array:
    """Returns log p(target), or 0 where the target is negative. `softcap` precedes `temperature`.

    Logits exist for `chunk_size` tokens of each row at a time, so the backward pass has to compute
    them again. A loss that is linear in the result avoids that by passing its derivative as
    `expected_cotangent_BT`. That changes the speed only: the gradient is exact for any loss.
    """
    return _scan_chunks(hidden_BTD, unembed_VD, targets_BT, temperature, chunk_size, softcap)[0]


def _run_forward(
    hidden_BTD: Array,
    unembed_VD: Array,
    targets_BT: Array,
    expected_BT: Array | None,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
) -> tuple[Array, Any]:
    inputs = hidden_BTD, unembed_VD, targets_BT
    log_probs_BT, gradients = _scan_chunks(*inputs, temperature, chunk_size, softcap, expected_BT)
    return log_probs_BT, (inputs, expected_BT, gradients)


def _run_backward(
    temperature: float, chunk_size: int, softcap: float | None, residuals: Any, cotangent_BT: Array
) -> tuple[Array | None, ...]:
    (hidden_BTD, unembed_VD, targets_BT), expected_BT, gradients = residuals
    # Gradients are linear in the cotangent, so only the unexpected part remains to be added.
    remainder_BT = cotangent_BT if expected_BT is None else cotangent_BT - expected_BT
    targets_BT = jnp.where(remainder_BT != 0, targets_BT, -1)
    _, gradients = _scan_chunks(
        hidden_BTD,
        unembed_VD,
        targets_BT,
        temperature,
        chunk_size,
        softcap,
        remainder_BT,
        gradients,
    )
    return *gradients, None, None


compute_log_probs.defvjp(_run_forward, _run_backward)


def _scan_chunks(
    hidden_BTD: Array,
    unembed_VD: Array,
    targets_BT: Array,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    cotangent_BT: Array | None = None,
    gradients: _Gradients | None = None,
) -> tuple[Array, _Gradients]:
    """Returns the log-probabilities, and `gradients` plus those for `cotangent_BT`, if given."""
    width, dtype = targets_BT.shape[1], hidden_BTD.dtype
    chunk_size = min(width, chunk_size)
    scaled_cap = softcap and softcap / temperature  # For logits divided by `temperature`.
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    table_VD = sharding.constrain(unembed_VD.astype(dtype), "vocab")
    # Positions with a target come first. Padding indexes past the row, where writes are dropped.
    # Without padding, one chunk would be loop-invariant, and XLA would compute it unconditionally.
    order_BT = jnp.argsort(targets_BT < 0, axis=-1, stable=True)
    order_BT = jnp.pad(order_BT, ((0, 0), (0, chunk_size)), constant_values=width)
    # Mapped over rows, so that a sharded row stays on its device.
    gather = jax.vmap(lambda x, indices: x.at[indices].get(mode="fill", fill_value=-1))
    scatter_add = jax.vmap(lambda x, indices, values: x.at[indices].add(values))

    def add_chunk(size: int, chunk_index: Array, carry: _Carry) -> _Carry:
        log_probs_BT, (d_hidden_BTD, d_unembed_VD) = carry
        indices_BC = jax.lax.dynamic_slice_in_dim(order_BT, chunk_index * chunk_size, size, 1)
        targets_BC = gather(targets_BT, indices_BC)
        hidden_BCD = sharding.constrain(gather(hidden_BTD, indices_BC) / temperature, "batch")
        logits_BCV = apply_softcap(einsum("bcd,vd->bcv", hidden_BCD, table_VD), scaled_cap)
        logits_BCV = sharding.constrain(logits_BCV, "batch", None, "vocab")
        max_logit_BC = logits_BCV.max(-1)
        target_logit_BC = jnp.take_along_axis(logits_BCV, targets_BC[..., None], -1)[..., 0]
        mass_BCV = jnp.exp(logits_BCV - max_logit_BC[..., None])
        total_BC = mass_BCV.sum(-1)
        log_probs_BC = target_logit_BC - max_logit_BC - jnp.log(total_BC)
        log_probs_BC = jnp.where(targets_BC >= 0, log_probs_BC, 0.0)
        if cotangent_BT is not None:
            cotangent_BC = jnp.where(targets_BC >= 0, gather(cotangent_BT, indices_BC), 0.0)
            is_target_BCV = jnp.arange(len(table_VD)) == targets_BC[..., None]
            d_logits_BCV = jnp.where(is_target_BCV, total_BC[..., None] - mass_BCV, -mass_BCV)
            d_logits_BCV = backpropagate_softcap(d_logits_BCV, logits_BCV, scaled_cap)
            d_logits_BCV = ((cotangent_BC / total_BC)[..., None] * d_logits_BCV).astype(dtype)
            d_hidden_BCD = d_logits_BCV @ table_VD / temperature
            d_hidden_BTD = scatter_add(d_hidden_BTD, indices_BC, d_hidden_BCD)
            d_logits_NV, hidden_ND = (jax.lax.collapse(x, 0, 2) for x in (d_logits_BCV, hidden_BCD))
            d_unembed_VD += contract_rows(d_logits_NV, hidden_ND, jnp.float32)
            d_unembed_VD = sharding.constrain(d_unembed_VD, "vocab", "embed")
        return scatter_add(log_probs_BT, indices_BC, log_probs_BC), (d_hidden_BTD, d_unembed_VD)

    gradients = gradients or (jnp.zeros_like(hidden_BTD), jnp.zeros_like(unembed_VD))
    carry, start = (jnp.zeros(targets_BT.shape), gradients), jnp.int32(0)
    full_count, remainder = jnp.divmod((targets_BT >= 0).sum(-1).max(), chunk_size)
    # The remainder gets one chunk, of the smallest size that holds it.
    sizes = [chunk_size]
    if jax.default_backend() == "cpu" and table_VD.size >= _MIN_EMBEDDING_SIZE:
        sizes = [math.ceil(chunk_size * quarters / 4) for quarters in (4, 3, 2, 1)]
    for size, smaller_size in itertools.pairwise([*sizes, 0]):
        stop = full_count + ((smaller_size < remainder) & (remainder <= size))
        carry = jax.lax.fori_loop(start, stop, functools.partial(add_chunk, size), carry)
        start = full_count
    return carry
