"""Draw indices in proportion to their weights, at a cost logarithmic in their number.

A tree is a tuple of levels, leaves first. Each node holds the sum of 16 children, which share a
cache line. Sums are recomputed from the children, never adjusted, so rounding cannot build up.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

WIDTH = 16
SumTree = tuple[Float[Array, "nodes 16"], ...]


def empty(size: int) -> SumTree:
    levels = []
    while not levels or size > 1:
        size = -(-size // WIDTH)
        levels.append(jnp.zeros((size, WIDTH)))
    return tuple(levels)


def update(tree: SumTree, index: Int[Array, "n"], weight: Float[Array, "n"]) -> SumTree:
    levels = []
    for level in tree:
        index, child = jnp.divmod(index, WIDTH)
        levels.append(level.at[index, child].set(weight))
        weight = levels[-1][index].sum(-1)
    return tuple(levels)


def draw(tree: SumTree, uniform: Float[Array, "levels n"]) -> tuple[Int[Array, "n"], Array]:
    """Indices and their weights. An index of weight 0 is never drawn."""
    index = jnp.zeros(uniform.shape[1], jnp.int32)
    running_sum = np.triu(np.ones((WIDTH, WIDTH), np.float32))
    for level, fraction in zip(reversed(tree), uniform, strict=True):
        children = level[index]
        upto = jnp.matmul(children, running_sum, precision="highest")
        reached = (upto >= fraction[:, None] * upto.max(-1, keepdims=True)) & (children > 0)
        index = index * WIDTH + jnp.where(reached.any(-1), reached.argmax(-1), children.argmax(-1))
    return index, tree[0][index // WIDTH, index % WIDTH]
