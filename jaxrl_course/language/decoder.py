"""A key-value cache with a slot for each conversation, and the programs that fill and read it.

Both programs have fixed shapes, whatever the prompts' lengths. What a slot computes depends on no
other slot, so a conversation comes out the same whenever and wherever it is run.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_course.backends.language import Sizes, sizes
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.language.lengths import padded_length
from jaxrl_course.language.transformer import (
    MASKED,
    Attention,
    Keys,
    Queries,
    Transformer,
    Weights,
    product,
)

Cache = Sequence[Float[Array, "layers slots kv_heads capacity head_width"]]  # keys, then values
EMPTY = -1  # the position of a token that is only padding
_SAMPLING_BLOCK = 256


def cache_shape(model: Transformer, slots: int, capacity: int) -> jax.ShapeDtypeStruct:
    """Of the keys, and of the values. Each device holds those of its own heads."""
    own = model.architecture
    shape = own.layers, slots, own.kv_heads, capacity, own.head_width
    return jax.ShapeDtypeStruct(shape, jnp.dtype(model.dtype), sharding=model.sharding(shape, 2))


def slot_bytes(model: Transformer, length: int) -> int:
    """What a slot needs of each device for `length` tokens.

    Its cache counts twice, since it is copied when it grows. Sampling holds several rows of logits.
    """
    one = cache_shape(model, 1, padded_length(length, sizes().cache_block))
    cache = 2 * math.prod(one.sharding.shard_shape(one.shape)) * one.dtype.itemsize
    return 2 * cache + 16 * model.architecture.vocabulary


class Decoder:
    """Holds the cache, which doubles its capacity whenever a conversation outgrows it."""

    def __init__(self, model: Transformer, weights: Weights, slots: int, length: int) -> None:
        self._model, self._weights, self._sizes, self.slots = model, weights, sizes(), slots
        like = cache_shape(model, slots, padded_length(length, self._sizes.cache_block))
        self._cache = [jnp.zeros(like.shape, like.dtype, device=like.sharding) for _ in "kv"]

    def read(self, texts: Mapping[int, tuple[int, Sequence[int]]]) -> None:
        """Put tokens in the cache: for each slot, where they begin and what they are.

        They are cut into chunks. Those of one slot may share a call, since every layer writes its
        keys before it attends.
        """
        rows, width = self._sizes.chunks, self._sizes.chunk_tokens
        chunks = [
            (slot, start + i, tokens[i : i + width])
            for slot, (start, tokens) in texts.items()
            for i in range(0, len(tokens), width)
        ]
        for first in range(0, len(chunks), rows):
            slots, tokens = np.zeros(rows, np.int32), np.zeros((rows, width), np.int32)
            positions = np.full((rows, width), EMPTY, np.int32)
            for row, (slot, start, chunk) in enumerate(chunks[first : first + rows]):
                slots[row], tokens[row, : len(chunk)] = slot, chunk
                positions[row, : len(chunk)] = start + np.arange(len(chunk))
            self._cache = prefill(*self._holding(positions), tokens, positions, slots)

    def step(
        self,
        tokens: Int[np.ndarray, "slots"],
        positions: Int[np.ndarray, "slots"],
        streams: Int[np.ndarray, "slots"],
        key: Key,
        temperature: float,
    ) -> tuple[list[int], list[float], list[float]]:
        """Read one token in each slot, and sample the next, with its log-probability and entropy.

        A draw depends on `key`, the slot's stream and the position.
        """
        given = tokens, positions, streams, key, np.float32(temperature)
        self._cache, sampled = decode(*self._holding(positions), *given)
        token, log_prob, entropy = jax.device_get(sampled)
        return token.tolist(), log_prob.tolist(), entropy.tolist()

    def copy_of(self, slot: int) -> Cache:
        return _take(self._model, self._cache, slot)

    def put(self, slot: int, saved: Any) -> None:
        """Fill a slot with what `copy_of` gave, which may have been on the host since."""
        self._cache = _put(self._model, self._cache, saved, slot)

    def _holding(self, positions: np.ndarray) -> tuple[Transformer, Sizes, Weights, Cache]:
        if (last := int(positions.max())) >= self._cache[0].shape[3]:
            self._cache = [_grown(self._model, x, padded_length(last + 1)) for x in self._cache]
        return self._model, self._sizes, self._weights, self._cache


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def prefill(
    model: Transformer,
    sizes: Sizes,
    weights: Weights,
    cache: Cache,
    tokens: Int[Array, "chunks time"],
    positions: Int[Array, "chunks time"],
    slots: Int[Array, "chunks"],
) -> Cache:
    attend = _cached_attention(sizes, positions, slots)
    return _placed(model, model.hidden(weights, tokens, positions, attend, cache)[1])


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def decode(
    model: Transformer,
    sizes: Sizes,
    weights: Weights,
    cache: Cache,
    tokens: Int[Array, "slots"],
    positions: Int[Array, "slots"],
    streams: Int[Array, "slots"],
    key: Key,
    temperature: Float[Array, ""],
) -> tuple[Cache, Tree]:
    attend = _cached_attention(sizes, positions[:, None], None)
    hidden, cache = model.hidden(weights, tokens[:, None], positions[:, None], attend, cache)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, streams)
    keys = jax.vmap(jax.random.fold_in)(keys, positions)
    sampled = jax.vmap(sample, (0, 0, None))(model.logits(weights, hidden[:, 0]), keys, temperature)
    return _placed(model, cache), sampled


def sample(
    logits: Float[Array, "vocabulary"], key: Key, temperature: Float[Array, ""]
) -> tuple[Array, Array, Array]:
    """A token, its log-probability, and the entropy. A temperature of 0 takes the likeliest.

    It draws a block of tokens and then one within it, which needs far fewer random numbers.
    """
    greedy = temperature == 0
    logits = logits / jnp.where(greedy, 1, temperature)
    blocks = jnp.pad(logits, (0, -len(logits) % _SAMPLING_BLOCK), constant_values=MASKED)
    blocks = blocks.reshape(-1, _SAMPLING_BLOCK)
    tops = blocks.max(-1)
    odds = jnp.exp(blocks - tops.max())
    masses, (outer, inner) = odds.sum(-1), jax.random.split(key)
    block = jnp.where(greedy, tops.argmax(), jax.random.categorical(outer, jnp.log(masses)))
    place = jnp.where(greedy, blocks[block].argmax(), jax.random.categorical(inner, blocks[block]))
    token = jnp.minimum(block * _SAMPLING_BLOCK + place, len(logits) - 1)
    log_total = jnp.log(masses.sum())
    entropy = log_total - (odds * (blocks - tops.max())).sum() / masses.sum()
    return token, jnp.where(greedy, 0, logits[token] - tops.max() - log_total), entropy


def _cached_attention(
    sizes: Sizes, positions: Int[Array, "rows time"], slots: Int[Array, "rows"] | None
) -> Attention:
    """Each row writes to its slot, and attends to it. Without `slots`, row `i` has slot `i`.

    The softmax is summed block by block. A block that is all masked adds exact zeros, so neither
    the capacity nor a longer neighbour changes how the result is rounded.
    """
    rows, width = (jnp.arange(len(positions)) if slots is None else slots), sizes.cache_block

    def attend(queries: Queries, keys: Keys, values: Keys, layer: Array, cache: Cache) -> Tree:
        capacity = cache[0].shape[3]
        places = jnp.where(positions == EMPTY, capacity, positions)
        cache = [
            held.at[layer, rows[:, None], :, places].set(new, mode="drop")
            for held, new in zip(cache, (keys, values), strict=True)
        ]

        def block_of(held: Array, start: Array) -> Array:
            def of_slots(first: Any, count: int) -> Array:
                corner = [jnp.asarray(x, jnp.int32) for x in (layer, first, 0, start, 0)]
                shape = 1, count, held.shape[2], width, held.shape[4]
                return jax.lax.dynamic_slice(held, corner, shape)[0]

            if slots is None:
                return of_slots(0, len(rows))
            return jax.vmap(lambda slot: of_slots(slot, 1)[0])(slots)

        def add_block(number: Array, sums: Tree) -> Tree:
            (top, total, mixed), start = sums, number * width
            scores = product("bqhgd,bhkd->bhgqk", queries, block_of(cache[0], start), jnp.float32)
            seen = start + jnp.arange(width) <= positions[:, None, None, :, None]
            scores = jnp.where(seen, scores / math.sqrt(keys.shape[-1]), MASKED)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            odds, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            parts = odds.astype(keys.dtype), block_of(cache[1], start)
            mixed = shrink * mixed + product("bhgqk,bhkd->bhgqd", *parts, jnp.float32)
            return new_top, shrink * total + odds.sum(-1, keepdims=True), mixed

        mixed = jnp.zeros_like(queries.transpose(0, 2, 3, 1, 4), jnp.float32)
        first = mixed[..., :1] + MASKED, mixed[..., :1], mixed
        blocks = positions.max() // width + 1 if sizes.skips_empty_blocks else capacity // width
        _, total, mixed = jax.lax.fori_loop(0, blocks, add_block, first)
        return (mixed / total).transpose(0, 3, 1, 2, 4), cache

    return attend


def _placed(model: Transformer, cache: Cache) -> Cache:
    return [jax.lax.with_sharding_constraint(x, model.sharding(x.shape, 2)) for x in cache]


@functools.partial(jax.jit, static_argnums=0)
def _take(model: Transformer, cache: Cache, slot: Int[Array, ""]) -> Cache:
    return _placed(model, [jax.lax.dynamic_slice_in_dim(x, slot, 1, 1) for x in cache])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put(model: Transformer, cache: Cache, saved: Cache, slot: Int[Array, ""]) -> Cache:
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=1)
    return _placed(model, list(map(put, cache, saved)))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _grown(model: Transformer, held: Array, capacity: int) -> Array:
    return _placed(model, [jnp.pad(held, [(0, 0)] * 3 + [(0, capacity - held.shape[3]), (0, 0)])])[
        0
    ]
