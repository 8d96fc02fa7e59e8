"""Operations on every array of a pytree at once."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxrl_course.core.types import Tree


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
