"""A way to stop XLA's CPU compiler from repeating work."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.types import Tree


def once(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, computed in one place.

    On CPU, XLA copies a cheap chain of operations into each loop that reads its result, and runs
    it again for every element: a key is hashed anew for each number drawn from it. It ignores an
    optimisation barrier when it does so, but it cannot copy out of a branch. Accelerators skip the
    branch, which would cost them a trip to the host.
    """
    if traced_for().saves_launches:  # Even a dropped branch splits a gradient's fusions.
        return function(*args)
    function = jax.jit(function, inline=True)
    shapes = function.eval_shape(*args)

    def never(*_: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def in_a_branch(*args: Tree) -> Tree:
        return jax.lax.cond(jax.lax.optimization_barrier(True), function, never, *args)

    return jax.lax.platform_dependent(*args, cpu=in_a_branch, default=function)
