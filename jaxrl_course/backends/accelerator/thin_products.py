"""A network's first and last products as plain sums, which fuse with their neighbours.

XLA may repeat a sum for each of its readers, and round it differently each time. The gradient of
`min` or `max` would then find no entry equal to the result, and divide 0 by 0. So a network's
output never comes from a sum that XLA is free to repeat.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.fusion import once

_MOST_INPUTS, _MOST_OUTPUTS = 8, 4
_FEWEST_ROWS = 32  # With fewer, XLA fuses the bias and the activation into its own product.


def thin_product(
    x: Float[Array, "B m"], weights: Float[Array, "m n"], last: bool
) -> Float[Array, "B n"]:
    """`x @ weights`, with the same number of multiplications, for a layer that may be `last`."""
    inputs, outputs = weights.shape
    if isinstance(x.shape[0], int) and x.shape[0] >= _FEWEST_ROWS:
        if last and 0 < outputs <= _MOST_OUTPUTS:
            return jnp.stack(_pinned([(x * weights[:, j]).sum(-1) for j in range(outputs)]), -1)
        if not last and 0 < inputs <= _MOST_INPUTS:
            return functools.reduce(jnp.add, (x[:, i, None] * weights[i] for i in range(inputs)))
    return x @ weights


@jax.custom_jvp
def _pinned(columns: list[Array]) -> list[Array]:
    return once(jax.lax.optimization_barrier, columns)


@_pinned.defjvp
def _(columns: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    return _pinned(*columns), tangents[0]
