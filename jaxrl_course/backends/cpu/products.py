"""A matrix product whose gradient suits XLA's CPU compiler."""

import jax
from jaxtyping import Array, Float

_FIRST_AXES = (((0,), (0,)), ((), ()))


@jax.custom_jvp
def product(x: Float[Array, "B m"], weights: Float[Array, "m n"]) -> Float[Array, "B n"]:
    """`x @ weights`. The weights' gradient is `x.T @ dy`, which XLA computes at half speed unless
    the transpose is copied first."""
    return x @ weights


@product.defjvp
def _(arrays: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, weights), (dx, dweights) = arrays, tangents
    copied = jax.lax.optimization_barrier(x.T)
    return x @ weights, dx @ weights + jax.lax.dot_general(copied, dweights, _FIRST_AXES)
