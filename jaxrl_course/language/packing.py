"""Transcripts laid out for an update, as a tree in which each distinct prefix stands once.

A group's replies then share the one copy of their prompt, and no reply is padded to the longest.
The tree is written depth first, so that a token's descendants are those up to its `end`.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.backends.language import sizes
from jaxrl_course.language.lengths import common_length, padded_length
from jaxrl_course.language.transformer import Transformer, Weights, causal_attention


class Transcript(NamedTuple):
    """Some tokens, which of them the loss is on, and what else it needs to know."""

    tokens: Sequence[int]
    trained: Sequence[bool]
    values: Mapping[str, Any] = {}  # each a number, or a number for each token

    @staticmethod
    def of_reply(prompt: Sequence[int], reply: Sequence[int], **values: Any) -> "Transcript":
        return Transcript([*prompt, *reply], [False] * len(prompt) + [True] * len(reply), values)

    @property
    def inputs(self) -> tuple[int, ...]:
        """What the model must read to predict every trained token."""
        return tuple(self.tokens[: np.flatnonzero(self.trained)[-1]])


Example = Sequence[Transcript]  # those that one term of a loss needs together, such as a pair


class Targets(NamedTuple):
    """The trained tokens of a pack, followed by padding."""

    token: Int[Array, "targets"]
    source: Int[Array, "targets"]  # the place in the pack that predicts it
    example: Int[Array, "targets"]  # from 0 in each pack
    valid: Bool[Array, "targets"]
    values: dict[str, Float[Array, "targets"]]

    def sum(self, x: Float[Array, "targets"]) -> Float[Array, ""]:
        return jnp.where(self.valid, x, 0).sum()

    def sum_by_example(self, x: Any) -> Float[Array, "targets"]:
        """Entry `i` is example `i`'s, and entries past the last example are 0."""
        return jax.ops.segment_sum(jnp.where(self.valid, x, 0.0), self.example, len(self.example))


class Pack(NamedTuple):
    """The tokens of one forward and backward pass."""

    tokens: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]
    ends: Int[Array, "tokens"]
    targets: Targets


def packs(examples: Sequence[Example], most_tokens: int) -> Iterator[Pack]:
    """Fill packs of up to `most_tokens`. An example that is longer gets a pack of its own."""
    held: list[Example] = []
    used, last = np.zeros(2, int), ()
    for example in sorted(examples, key=lambda x: x[0].inputs):
        if held and (used + _size(example, last)).max() > most_tokens:
            yield _pack(held)
            held, used, last = [], 0 * used, ()
        held.append(example)
        used, last = used + _size(example, last), example[-1].inputs
    yield _pack(held)


def _size(example: Example, last: tuple[int, ...]) -> Int[np.ndarray, "2"]:
    """The most tokens and targets that it adds to a pack which already has the tokens `last`."""
    inputs = [last, *(x.inputs for x in example)]
    added = sum(len(x) - common_length(before, x) for before, x in itertools.pairwise(inputs))
    return np.array([added, sum(sum(x.trained) for x in example)])


def _pack(examples: Sequence[Example]) -> Pack:
    numbered = [(x.inputs, i, x) for i, example in enumerate(examples) for x in example]
    tokens, positions, ends, targets, last, path = (
        [],
        [],
        np.zeros(0, int),
        [],
        (),
        np.zeros(0, int),
    )
    for inputs, number, transcript in sorted(numbered, key=lambda x: x[0]):
        shared = common_length(last, inputs)
        new = len(tokens) + np.arange(len(inputs) - shared)
        last, path, ends = inputs, np.append(path[:shared], new), np.append(ends, new)
        tokens += inputs[shared:]
        positions += range(shared, len(inputs))
        ends[path] = len(tokens)
        at, length = np.flatnonzero(transcript.trained), len(transcript.tokens)
        values = {
            k: np.broadcast_to(np.float32(x), length)[at] for k, x in transcript.values.items()
        }
        own = np.take(transcript.tokens, at), path[at - 1], np.full(len(at), number), at > 0
        targets.append(Targets(*own, values))  # pyright: ignore[reportArgumentType]
    joined = jax.tree.map(lambda *x: np.concatenate(x), *targets)
    size = padded_length(max(len(tokens), len(joined.token)))
    ends = np.append(ends, np.arange(len(ends), size) + 1)  # Padding is seen only by itself.

    def padded(x: np.ndarray) -> np.ndarray:
        return np.pad(x.astype(np.int32) if x.dtype.kind == "i" else x, (0, size - len(x)))

    return jax.tree.map(padded, Pack(np.array(tokens), np.array(positions), ends, joined))  # pyright: ignore


def log_probs(
    model: Transformer, weights: Weights, pack: Pack, temperature: Any, remat: bool
) -> Float[Array, "targets"]:
    """Each target's log-probability. Logits are large, so they are held a few tokens at a time."""
    inputs = pack.tokens[None], pack.positions[None], causal_attention(pack.ends[None])
    hidden = model.hidden(weights, *inputs, remat=remat)[0][0, pack.targets.source]

    def pick(hidden: Array, token: Array) -> Array:
        logits = model.logits(weights, hidden) / temperature
        return jnp.take_along_axis(logits, token[:, None], -1)[:, 0] - jax.nn.logsumexp(logits, -1)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def unless_padding(part: tuple[Array, Array, Array]) -> Array:
        *given, valid = part
        return jax.lax.cond(valid[0], pick, lambda *_: jnp.zeros(len(valid), jnp.float32), *given)

    width = min(len(hidden), sizes().tokens_per_head)
    parts = hidden, pack.targets.token, pack.targets.valid
    parts = tuple(x.reshape(-1, width, *x.shape[1:]) for x in parts)
    return jax.lax.map(unless_padding, parts).ravel()
