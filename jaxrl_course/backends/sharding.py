"""One run's environments over several devices."""

from collections.abc import Callable

import jax
from jaxtyping import Array

from jaxrl_course.core.types import Tree

ENV_AXIS = "envs"


def spread(tree: Tree, axis: int | None = 0) -> Tree:
    """Split `axis` over the devices when one run has several; `None` gives each a whole copy.

    The compiler then adds the sums across devices, so agents hold no collective operations and
    draw the same random numbers on any number of devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if ENV_AXIS not in mesh.axis_names:
        return tree

    def place(x: Array) -> Array:
        divides = axis is not None and x.shape[axis] % mesh.shape[ENV_AXIS] == 0
        names = [None] * axis + [ENV_AXIS] if divides and axis is not None else []
        return jax.lax.with_sharding_constraint(x, jax.P(*names))

    return jax.tree.map(place, tree)


def on_each_device(function: Callable[..., Tree], whole: Tree, *rows: Tree, axis: int = 0) -> Tree:
    """`function(whole, *rows)`, for a function that the compiler cannot split by itself.

    When one run has several devices, each takes its share of the rows, which lie along `axis`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if ENV_AXIS not in mesh.auto_axes:
        return function(whole, *rows)
    divides = rows and rows[0].shape[axis] % mesh.shape[ENV_AXIS] == 0
    share = jax.P(*[None] * axis, ENV_AXIS) if divides else jax.P()
    shares = (jax.P(), *[share] * len(rows))
    return jax.shard_map(function, in_specs=shares, out_specs=share, check_vma=False)(whole, *rows)
