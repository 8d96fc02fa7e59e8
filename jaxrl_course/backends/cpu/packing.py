"""Many narrow arrays as one, since each gather is a separate operation that is slow to start."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_course.core.types import Tree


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
