"""A matrix product whose gradient suits XLA's CPU compiler."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.fusion import once

_FIRST_AXES = (((0,), (0,)), ((), ()))
_MOST_ROWS, _MOST_INPUTS = 512, 128  # A larger copy costs more than it saves.


def product(x: Float[Array, "B m"], weights: Float[Array, "m n"]) -> Float[Array, "B n"]:
    """`x @ weights`. The weights' gradient is `x.T @ dy`, which XLA computes sooner if the
    transpose is copied first."""
    small = x.shape[0] <= _MOST_ROWS and x.shape[1] <= _MOST_INPUTS
    return _copying(x, weights) if small and weights.shape[1] > 1 else x @ weights


@jax.custom_jvp
def _copying(x: Array, weights: Array) -> Array:
    return x @ weights


def _tangent(arrays: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    (x, weights), (dx, dweights), terms = arrays, tangents, []
    if not isinstance(dx, SymbolicZero):
        terms.append(dx @ weights)
    if not isinstance(dweights, SymbolicZero):
        terms.append(jax.lax.dot_general(once(jnp.transpose, x), dweights, _FIRST_AXES))
    return x @ weights, sum(terms[1:], terms[0])


_copying.defjvp(_tangent, symbolic_zeros=True)
