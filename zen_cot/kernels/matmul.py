"""Matrix multiplication, with the operand layouts that XLA needs to be fast on a CPU."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.typing import DTypeLike

_Operands = tuple[Array, Array]


class Transposed(NamedTuple):
    """A matrix that is stored as [outputs, inputs]."""

    array: Array


def prepare_for_decoding(matrix: Array) -> Array | Transposed:
    """Returns `matrix` in the layout that is fastest to multiply a few rows by."""
    return Transposed(matrix.T) if _is_cpu() else matrix


def matmul(a: Array, b: Array | Transposed, output_dtype: DTypeLike | None = None) -> Array:
    """Returns `a @ b` with `b` cast to `a.dtype`. The operands have the same batch dimensions."""
    if isinstance(b, Transposed):
        return _matmul_transposed(a, b.array.astype(a.dtype), output_dtype)
    implementation = _matmul_on_cpu if _is_cpu() else _matmul_default
    return implementation(a, b.astype(a.dtype), output_dtype)


def contract_rows(a: Array, b: Array, output_dtype: DTypeLike | None = None) -> Array:
    """Returns `a.mT @ b`. XLA on a CPU copies a transposed left operand, so that is the smaller."""
    if not _is_cpu():
        return _matmul_default(a.mT, b, output_dtype)
    if a.size <= b.size:
        return _matmul_default(optimization_barrier(a.mT), b, output_dtype)
    return _matmul_default(optimization_barrier(b.mT), a, output_dtype).mT


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _matmul_default(a: Array, b: Array, output_dtype: DTypeLike | None) -> Array:
    return jnp.matmul(a, b, preferred_element_type=output_dtype)


def _matmul_transposed(a: Array, b_transposed: Array, output_dtype: DTypeLike | None) -> Array:
    """XLA on a CPU repacks the right operand at every call, which for 32 rows takes as long as the
    product. So the weights go on the left, and barriers stop XLA from swapping the operands back.
    """
    if not _is_cpu():
        return _matmul_default(a, b_transposed.T, output_dtype)
    product = _matmul_default(b_transposed, optimization_barrier(a.T), output_dtype)
    return optimization_barrier(product).T


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul_on_cpu(a: Array, b: Array, output_dtype: DTypeLike | None) -> Array:
    """For the gradient of `b`, autodiff transposes the cotangent, and XLA on a CPU then recomputes
    the cotangent's producers in transposed order. This VJP uses `contract_rows` instead.
    """
    return _matmul_default(a, b, output_dtype)


def _matmul_forward(a: Array, b: Array, output_dtype: DTypeLike | None) -> tuple[Array, _Operands]:
    return _matmul_default(a, b, output_dtype), (a, b)


def _matmul_backward(_: object, operands: _Operands, cotangent: Array) -> _Operands:
    a, b = operands
    cotangent = cotangent.astype(a.dtype)
    return cotangent @ b.mT, contract_rows(a, cotangent)


_matmul_on_cpu.defvjp(_matmul_forward, _matmul_backward)
