"""A network's outputs at a rollout's next observations, mostly from those it has already given."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Transition, Tree


def shift_and_refresh(
    apply: Callable[[Tree], Array], steps: Transition, output: Float[Array, "T B ..."]
) -> Float[Array, "T B ..."]:
    """`next_obs` is the next step's `obs`, except in the last row and at a time limit."""

    def refresh(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        following, stale = carry
        row = stale.argmax()
        return following.at[row].set(apply(take(steps.next_obs, row))), stale.at[row].set(False)

    at_limit = steps.truncated.reshape(len(output), -1).any(1)
    first = jnp.roll(output, -1, 0), at_limit.at[-1].set(True)
    return jax.lax.while_loop(lambda carry: carry[1].any(), refresh, first)[0]
