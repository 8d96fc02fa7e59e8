"""Cheap random numbers for the engine's own draws, and a shuffle that needs no sort.

On CPU, every call to JAX's Threefry is a small loop that is slow to start and to compile. These
draws hash a counter with the key instead, in a few operations that fuse with their neighbours.
Keys stay Threefry keys, so tasks can use all of `jax.random`. JAX's Philox is as fast, but its
`mulhi` does not compile for several devices.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxrl_course.backends.cpu.fusion import once
from jaxrl_course.backends.cpu.hashing import keyed_hash
from jaxrl_course.core.types import Key

Shape = tuple[int, ...]


def _spend(key: Key) -> UInt32[Array, "2"]:
    jax.random.bits(key)  # Compiled away, but `jax_debug_key_reuse` sees that the key is spent.
    return jax.random.key_data(key)[-2:]


def _count(shape: Shape) -> UInt32[Array, "*shape"]:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


@jax.jit(static_argnames="shape", inline=True)
def bits(key: Key, shape: Shape) -> UInt32[Array, "*shape"]:
    return keyed_hash(_spend(key), _count(shape))


def uniform(key: Key, shape: Shape) -> Float[Array, "*shape"]:
    """Strictly between 0 and 1."""
    return ((bits(key, shape) >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def normal(key: Key, shape: Shape) -> Float[Array, "*shape"]:
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(key, shape) - 1)


def gumbel(key: Key, shape: Shape) -> Float[Array, "*shape"]:
    return -jnp.log(-jnp.log(uniform(key, shape)))


def integers(key: Key, shape: Shape, below: Int[Array, ""] | int) -> Int[Array, "*shape"]:
    """From 0 to `below - 1`. The probabilities are equal to one part in 2**32 / below."""
    return (bits(key, shape) % jnp.asarray(below).astype(jnp.uint32)).astype(jnp.int32)


@jax.jit(static_argnames="shape", inline=True)
def fan_out(key: Key, shape: Shape) -> Key:
    """An array of independent keys: a cheaper `jax.random.split`."""
    words = once(lambda words: keyed_hash(words, _count((*shape, 2))), _spend(key))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@jax.jit(inline=True)
def nth(key: Key, index: Int[Array, ""]) -> Key:
    """`fan_out(key, (count,))[index]` for any count below 2**31: a cheaper `jax.random.fold_in`."""
    counter = 2 * index.astype(jnp.uint32) + _count((2,))
    words = once(keyed_hash, jax.random.key_data(key)[-2:], counter)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def permutations(key: Key, count: int, size: int) -> Int[Array, "count size"]:
    """`count` independent shuffles of 0 to size - 1.

    The indices are laid out as a near-square grid, whose rows and columns are rotated in turn by
    random amounts. That is a Feistel network with truly random rounds, so it is a bijection, and
    each index is equally likely to land anywhere.
    """
    rows = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    if rows < 8:  # Too thin a grid to mix well.
        return jnp.argsort(bits(key, (count, size)), axis=1)
    columns = size // rows
    drawn = bits(key, (count, 3, rows + columns))
    across = (drawn[..., :rows] % columns).astype(jnp.int32)
    down = (drawn[..., rows:] % rows).astype(jnp.int32)

    def shuffle(across: Int[Array, "3 rows"], down: Int[Array, "3 columns"]) -> Int[Array, "size"]:
        row, column = jnp.indices((rows, columns), jnp.int32).reshape(2, size)
        for turn in range(3):
            column = _wrap(column + across[turn].at[row].get(mode="promise_in_bounds"), columns)
            row = _wrap(row + down[turn].at[column].get(mode="promise_in_bounds"), rows)
        return row * columns + column

    return once(jax.vmap(shuffle), across, down)


def _wrap(index: Int[Array, "n"], size: int) -> Int[Array, "n"]:
    return jnp.where(index >= size, index - size, index)
