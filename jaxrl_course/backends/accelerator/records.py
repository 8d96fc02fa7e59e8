"""A step's many small outputs as a few matrices, since writing each array is a launch."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.core.types import Tree

_WIDEST = 32


def side_by_side(record: Tree) -> tuple[list[Array], Callable[[list[Array]], Tree]]:
    """The matrices, and a function from those of many steps, stacked, to their records.

    The first axis stays apart, since it may lie over several devices. Floats stay floats, so
    gradients pass.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, record))
    kinds, by_kind = [jax.typeof(x) for x in leaves], {}
    for i, x in enumerate(kinds):
        dtype = jnp.dtype(jnp.int32) if x.dtype == bool else x.dtype
        joins = 0 < _width(x) <= _WIDEST and dtype in (jnp.int32, jnp.float32)
        joins &= x.size > 0 and not x.sharding.mesh.explicit_axes
        by_kind.setdefault((x.shape[:1], dtype) if joins else i, []).append(i)
    groups = list(by_kind.values())

    def join(members: list[int]) -> Array:
        if len(members) == 1:
            return leaves[members[0]]
        return jnp.concatenate([leaves[i].reshape(*kinds[i].shape[:1], -1) for i in members], -1)

    def undo(matrices: list[Array]) -> Tree:
        found = {}
        for members, matrix in zip(groups, matrices, strict=True):
            start = 0
            for i in members:
                like, end = kinds[i], start + _width(kinds[i])
                columns = matrix if len(members) == 1 else matrix[..., start:end].astype(like.dtype)
                found[i], start = columns.reshape(len(matrix), *like.shape), end
        return structure.unflatten(found[i] for i in range(len(kinds)))

    return [join(members) for members in groups], undo


def _width(x: Any) -> int:
    return math.prod(x.shape[1:])
