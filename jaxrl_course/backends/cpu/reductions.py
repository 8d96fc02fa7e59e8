"""Reductions and lookups over a short last axis, such as the actions.

Written out column by column they fuse with their neighbours, where XLA's own are separate and
slow to start. A longer axis takes the usual call.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_SHORT = 12


def maximum(x: Float[Array, "*batch A"]) -> Float[Array, "*batch"]:
    if x.shape[-1] > _SHORT:
        return x.max(-1)
    return functools.reduce(jnp.maximum, (x[..., i] for i in range(x.shape[-1])))


def argmax(x: Float[Array, "*batch A"]) -> Int[Array, "*batch"]:
    """The first of the largest."""
    if x.shape[-1] > _SHORT:
        return x.argmax(-1).astype(jnp.int32)
    best, index = x[..., 0], jnp.zeros(x.shape[:-1], jnp.int32)
    for i in range(1, x.shape[-1]):
        best, index = jnp.maximum(best, x[..., i]), jnp.where(x[..., i] > best, i, index)
    return index


def pick(values: Float[Array, "*batch A"], action: Array) -> Float[Array, "*batch"]:
    """values[action]. Its gradient is a select, where indexing would need a slow scatter."""
    if values.shape[-1] <= _SHORT:
        columns = (jnp.where(action == i, values[..., i], 0.0) for i in range(values.shape[-1]))
        return functools.reduce(jnp.add, columns)
    return jnp.where(jnp.arange(values.shape[-1]) == action[..., None], values, 0.0).sum(-1)


pick_by_mask = jax.custom_jvp(pick)


@pick_by_mask.defjvp
def _(arrays: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """One product with a mask. Selecting each column's gradient takes a CPU a branch a number."""
    values, action = arrays
    chosen = jax.nn.one_hot(action, values.shape[-1], dtype=values.dtype)
    return pick(values, action), (chosen * tangents[0]).sum(-1)
