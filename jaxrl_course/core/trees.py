"""Operations on every array of a pytree at once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from jaxrl_course.core.types import Tree

LANE_AXIS = "lanes"


def select(condition: Bool[ArrayLike, "*batch"], chosen: Tree, other: Tree) -> Tree:
    """`jnp.where` over the leading axes of two trees."""

    def where(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(b) - jnp.ndim(condition))
        return jax.lax.select(
            jnp.broadcast_to(jnp.reshape(condition, jnp.shape(condition) + trailing), b.shape),
            jnp.broadcast_to(a, b.shape),
            b,
        )

    return jax.tree.map(where, chosen, other)


def take(tree: Tree, index: Tree) -> Tree:
    return jax.tree.map(lambda x: x[index], tree)


def merge_axes(tree: Tree, count: int = 2) -> Tree:
    """Merge the first `count` axes into one."""
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:count]), *x.shape[count:]), tree)


def split_axis(tree: Tree, shape: tuple[int, ...]) -> Tree:
    """The inverse of `merge_axes`."""
    return jax.tree.map(lambda x: x.reshape((*shape, *x.shape[1:])), tree)


def cast_like(tree: Tree, model: Tree) -> Tree:
    """Give each leaf the dtype of its partner, and no weak type, so it can be a loop's carry."""

    def cast(x: Array, y: Array) -> Array:
        is_key = jnp.issubdtype(y.dtype, jax.dtypes.prng_key)
        return x if is_key else jnp.asarray(x, y.dtype)

    return jax.tree.map(cast, tree, model)


def nbytes(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def pack(tree: Tree) -> tuple[list[Array], Callable[[list[Array]], Tree]]:
    """Join a batch's narrow fields into one matrix, so that drawing a row is one gather.

    Returns the arrays, and a function that turns any rows of them back into the tree. Wide
    fields, such as images, keep their own arrays and dtypes.
    """
    leaves, structure = jax.tree.flatten(tree)
    widths = [math.prod(x.shape[1:]) for x in leaves]
    exact = (jnp.float32, jnp.int32, jnp.bool_)
    narrow = [i for i, x in enumerate(leaves) if widths[i] <= 32 and x.dtype in exact]
    wide = [i for i in range(len(leaves)) if i not in narrow]
    offsets = np.cumsum([0] + [widths[i] for i in narrow])

    def to_words(x: Array) -> Array:
        return (x.astype(jnp.int32) if x.dtype == bool else x.view(jnp.int32)).reshape(len(x), -1)

    def unpack(arrays: list[Array]) -> Tree:
        restored = dict(zip(wide, arrays[1:], strict=True))
        for i, start in zip(narrow, offsets, strict=False):
            words = arrays[0][..., start : start + widths[i]]
            field = words != 0 if leaves[i].dtype == bool else words.view(leaves[i].dtype)
            restored[i] = field.reshape(words.shape[:-1] + leaves[i].shape[1:])
        return jax.tree.unflatten(structure, [restored[i] for i in range(len(leaves))])

    matrix = jnp.concatenate([to_words(leaves[i]) for i in narrow], axis=1)
    return [matrix, *(leaves[i] for i in wide)], unpack


def spread(tree: Tree, axis: int | None = 0) -> Tree:
    """Split `axis` over the devices when one run has several; `None` gives each a whole copy.

    The compiler then adds the sums across devices, so agents hold no collective operations and
    draw the same random numbers on any number of devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if LANE_AXIS not in mesh.axis_names:
        return tree

    def place(x: Array) -> Array:
        divides = axis is not None and x.shape[axis] % mesh.shape[LANE_AXIS] == 0
        names = [None] * axis + [LANE_AXIS] if divides and axis is not None else []
        return jax.lax.with_sharding_constraint(x, jax.P(*names))

    return jax.tree.map(place, tree)
