"""Heads for actions with several independent parts."""

import itertools
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_course.backends.random import fan_out
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.ops.distributions import MASKED, Categorical, Head, Output, PerSample


def cut(x: Float[Array, "*batch width"], sizes: tuple[int, ...]) -> list[Array]:
    """Pieces of the last axis with these sizes, and then what is left."""
    edges = [0, *np.cumsum(sizes).tolist(), None]
    return [x[..., start:end] for start, end in itertools.pairwise(edges)]


class MultiCategorical(Head):
    """A softmax for each choice. The output is their logits, end to end."""

    sizes: tuple[int, ...]

    takes_logits: ClassVar[bool] = True

    def rows(self, output: Output) -> Float[Array, "*batch choices largest"]:
        """The logits with a row for each choice. Short rows end in masked actions."""
        largest = max(self.sizes)
        if min(self.sizes) == largest:
            return output.reshape(*output.shape[:-1], len(self.sizes), largest)
        rows = []
        for logits, size in zip(cut(output, self.sizes), self.sizes, strict=False):
            padding = jnp.broadcast_to(MASKED, (*output.shape[:-1], largest - size))
            rows.append(jnp.concatenate([logits, padding], axis=-1))
        return jnp.stack(rows, axis=-2)

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        return Categorical().noise(key, shape, sum(self.sizes))

    def sample(self, output: Output, noise: Array) -> Array:
        return self.mode(output + noise)

    def mode(self, output: Output) -> Array:
        return Categorical().mode(self.rows(output))

    def log_prob(self, output: Output, action: Array) -> PerSample:
        return Categorical().log_prob(self.rows(output), action).sum(-1)

    def entropy(self, output: Output) -> PerSample:
        return Categorical().entropy(self.rows(output)).sum(-1)

    def kl(self, output: Output, other: Output) -> PerSample:
        return Categorical().kl(self.rows(output), self.rows(other)).sum(-1)

    def as_distrax(self, distrax: Any, output: Output) -> Any:
        return distrax.Independent(Categorical().as_distrax(distrax, self.rows(output)), 1)


class Joint(Head):
    """A head for each name. Actions and noise are dictionaries.

    The output holds each part's logits or means in turn, and then each part's log standard
    deviations. Both are in the order of the sorted names.
    """

    heads: dict[str, Head]
    outputs: tuple[int, ...]
    dimensions: tuple[int, ...]  # of each part's continuous actions

    def parts(self, output: Output) -> dict[str, Output]:
        *located, rest = cut(output, self.outputs)
        pairs = zip(sorted(self.heads), located, cut(rest, self.dimensions), strict=False)
        return {name: jnp.concatenate([x, log_std], axis=-1) for name, x, log_std in pairs}

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Tree:
        each = zip(sorted(self.heads), fan_out(key, (len(self.heads),)), self.outputs, strict=True)
        return {name: self.heads[name].noise(key, shape, size) for name, key, size in each}

    def sample(self, output: Output, noise: Tree) -> Tree:
        return {k: self.heads[k].sample(x, noise[k]) for k, x in self.parts(output).items()}

    def mode(self, output: Output) -> Tree:
        return {k: self.heads[k].mode(x) for k, x in self.parts(output).items()}

    def emit(self, action: Tree) -> Tree:
        return {k: head.emit(action[k]) for k, head in self.heads.items()}

    def log_prob(self, output: Output, action: Tree) -> PerSample:
        return _sum([self.heads[k].log_prob(x, action[k]) for k, x in self.parts(output).items()])

    def entropy(self, output: Output) -> PerSample:
        return _sum([self.heads[k].entropy(x) for k, x in self.parts(output).items()])

    def kl(self, output: Output, other: Output) -> PerSample:
        others = self.parts(other)
        return _sum([self.heads[k].kl(x, others[k]) for k, x in self.parts(output).items()])

    def as_distrax(self, distrax: Any, output: Output) -> Any:
        parts = self.parts(output).items()
        return distrax.Joint({k: self.heads[k].as_distrax(distrax, x) for k, x in parts})


def _sum(terms: list[PerSample]) -> PerSample:
    return sum(terms[1:], terms[0])
