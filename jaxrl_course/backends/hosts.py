"""What several hosts must share: their results and their decisions."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl_course.core.types import Tree


def to_host(tree: Tree, count: int) -> Tree:
    """The first `count` runs of every array, as NumPy, on every host."""
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    # On a CPU, `asarray` would be a view of a buffer that training goes on to overwrite.
    fetch = np.array if jax.default_backend() == "cpu" else np.asarray
    return jax.tree.map(lambda x: fetch(x)[:count], tree)


def agree(*values: int) -> list[int]:
    """The largest of each value over the hosts, so that all make the same decision."""
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), axis=0).tolist()
