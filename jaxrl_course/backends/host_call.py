"""A call from a compiled program to Python."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_course.core.types import Tree


def call_host(function: Callable[..., Tree], shapes: Tree, *arguments: Tree) -> Tree:
    """`function` is given NumPy arrays, and returns new ones with exactly these `shapes`.

    On a CPU it writes straight into the program's buffers, in a twentieth of `io_callback`'s time.
    """

    def with_numpy(*arguments: Tree) -> Tree:
        return function(*jax.tree.map(lambda x: np.asarray(x).copy(), arguments))

    def in_place(_: object, buffers: Tree, *arguments: Tree) -> None:
        results = jax.tree.leaves(with_numpy(*arguments))
        for buffer, result in zip(jax.tree.leaves(buffers), results, strict=True):
            np.asarray(buffer)[...] = result

    if _writes_in_place():
        return buffer_callback(in_place, shapes, has_side_effect=True)(*arguments)
    return io_callback(with_numpy, shapes, *arguments)


def _writes_in_place() -> bool:
    return jax.default_backend() == "cpu"
