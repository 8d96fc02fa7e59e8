"""The part of a GRU that must run step by step, in plain JAX. The native kernel is held to it.

The inputs' products do not depend on the state, so a caller takes them for all steps at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends.loops import scan


class Cell(NamedTuple):
    """The state's parameters. The columns are the reset gate, the update gate and the candidate."""

    weights: Float[Array, "H 3*H"]
    bias: Float[Array, "H"]  # of the candidate


def unroll(
    cell: Cell,
    inputs: Float[Array, "T B 3*H"],
    first: Float[Array, "B H"],
    done: Bool[Array, "T B"],
) -> tuple[Float[Array, "T B H"], list[Float[Array, "T B H"]]]:
    """The state after each step, and its gates. The step after a `done` begins from zeros.

    The equations are those of Cho et al. (2014), with the reset after the product, as in Flax.
    """

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, tuple[Array, list[Array]]]:
        x, h = (jnp.split(shares, 3, -1) for shares in (now[0], state @ cell.weights))
        reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
        recalled = h[2] + cell.bias
        candidate = jnp.tanh(x[2] + reset * recalled)
        state = (1 - update) * candidate + update * state
        return jnp.where(now[1][:, None], 0, state), (state, [reset, update, candidate, recalled])

    return scan(step, first, (inputs, done), len(done))[1]
