"""Operations whose fastest form depends on the device. Each gives the plain form's values."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.fusion import once
from jaxrl_course.backends.cpu.packing import pack
from jaxrl_course.backends.cpu.reductions import argmax, maximum, pick
from jaxrl_course.backends.cpu.reuse import shift_and_refresh
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Transition, Tree

__all__ = ["argmax", "at_next_obs", "ensemble", "maximum", "once", "pack", "pick", "scan"]


def at_next_obs(
    apply: Callable[[Tree], Array], steps: Transition, output: Float[Array, "T B ..."]
) -> Float[Array, "T B ..."]:
    """`apply(steps.next_obs)`, given `output` for `steps.obs`. Arbitrary after a termination."""
    return jax.lax.platform_dependent(
        steps,
        output,
        cpu=lambda steps, output: shift_and_refresh(apply, steps, output),
        default=lambda steps, _: apply(steps.next_obs),
    )


def ensemble(
    apply: Callable[[Tree], Array], members: Sequence[Tree]
) -> Float[Array, "members ..."]:
    """`apply` to each member's parameters in turn, since XLA's batched products are slow on CPU."""
    return jnp.stack([apply(params) for params in members])


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, inputs: Tree, length: int
) -> tuple[Tree, Tree]:
    """`jax.lax.scan`, with no loop for one step: XLA would keep it, and its overhead."""
    if length > 1:
        return jax.lax.scan(step, carry, inputs, length)
    carry, record = step(carry, take(inputs, 0))
    return carry, take(record, None)
