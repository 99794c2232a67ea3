"""Soft-capping of logits, as in Gemma 2. A `cap` of None leaves its input unchanged."""

import jax.numpy as jnp
from jax import Array


def apply_softcap(logits: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(logits / cap) if cap else logits


def backpropagate_softcap(cotangent: Array, capped_logits: Array, cap: float | None) -> Array:
    """Returns the cotangent of `apply_softcap`'s input, given its output and that cotangent."""
    return cotangent * (1 - (capped_logits / cap) ** 2) if cap else cotangent
