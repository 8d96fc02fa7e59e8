"""Operations whose fastest form depends on the device. Each gives the plain form's values."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu import reductions
from jaxrl_course.backends.cpu.fusion import once
from jaxrl_course.backends.cpu.packing import pack
from jaxrl_course.backends.cpu.reductions import argmax, maximum
from jaxrl_course.backends.cpu.reuse import shift_and_refresh
from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.types import Transition, Tree

__all__ = ["argmax", "at_next_obs", "ensemble", "maximum", "norm", "once", "pack", "pick"]

_SMALL = 2**14


def pick(values: Float[Array, "*batch A"], action: Array) -> Float[Array, "*batch"]:
    """Each sample's value of its action."""
    return (reductions.pick_by_mask if traced_for().kernel else reductions.pick)(values, action)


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
    """`apply` to each member's parameters: together, or in turn where batched products are slow."""
    if traced_for().saves_launches and len(members) > 1:
        return jax.vmap(apply)(jax.tree.map(lambda *x: jnp.stack(x), *members))
    return jnp.stack([apply(params) for params in members])


def norm(tree: Tree) -> Float[Array, ""]:
    """The length of all the arrays as one vector. Joined, the small ones take one launch."""
    arrays = jax.tree.leaves(tree)
    small = [x.ravel() for x in arrays if x.size <= _SMALL]
    if traced_for().saves_launches and small:
        arrays = [jnp.concatenate(small), *(x for x in arrays if x.size > _SMALL)]
    return optax.tree.norm(arrays)
