"""From a task's observations to a network's inputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.networks.modules import is_image
from jaxrl_course.ops.moments import Moments
from jaxrl_course.spaces import Box, Discrete, Space
from jaxrl_course.types import ACTION_MASK, REFERENCE_LOGITS, Tree

Normalizer = tuple[Moments | None, ...]  # one entry for each array of the observation


def features(obs: Tree) -> Tree:
    """An observation, or its space, without the entries that the policy applies itself."""
    if not isinstance(obs, Mapping):
        return obs
    return {name: x for name, x in obs.items() if name not in (ACTION_MASK, REFERENCE_LOGITS)}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """An observation space in hashable form, and how to encode its members."""

    structure: Any
    spaces: tuple[Space, ...]

    @staticmethod
    def of(observation_space: Tree) -> "Inputs":
        spaces, structure = jax.tree.flatten(features(observation_space))
        return Inputs(structure, tuple(spaces))

    def example(self) -> Tree:
        """A batch of one observation."""
        return self.structure.unflatten([jnp.zeros((1, *space.shape)) for space in self.spaces])

    def batch_shape(self, obs: Tree) -> tuple[int, ...]:
        """The leading axes of `obs`, or a ValueError if it is not of this space."""
        leaves = jax.tree.leaves(features(obs))
        shapes, wanted = [jnp.shape(x) for x in leaves], [space.shape for space in self.spaces]
        batch = shapes[0][: len(shapes[0]) - len(wanted[0])] if shapes else ()
        if shapes != [batch + shape for shape in wanted]:
            raise ValueError(f"obs must hold arrays of shapes {wanted}, got {shapes}.")
        return batch

    def new_normalizer(self) -> Normalizer:
        """Vectors are normalised. Images and indices keep their own scale."""
        return tuple(
            Moments.empty(space.shape)
            if isinstance(space, Box) and not is_image(space.shape)
            else None
            for space in self.spaces
        )

    def encode(self, obs: Tree, normalizer: Normalizer | None) -> Tree:
        """Floats: an index becomes one-hot, and a byte image is scaled to [0, 1]."""

        def one(space: Space, x: Array, moments: Moments | None) -> Array:
            if isinstance(space, Discrete):
                return jax.nn.one_hot(x.astype(jnp.int32), space.n)
            if is_image(space.shape) and space.high.max() == 255:
                return x / 255.0
            return x.astype(float) if moments is None else moments.normalize(x)

        leaves = map(jnp.asarray, jax.tree.leaves(features(obs)))
        moments = normalizer or [None] * len(self.spaces)
        return self.structure.unflatten(map(one, self.spaces, leaves, moments))


def update_normalizer(normalizer: Normalizer | None, obs: Tree) -> Normalizer | None:
    if normalizer is None:
        return None
    pairs = zip(normalizer, jax.tree.leaves(features(obs)), strict=True)
    return tuple(None if moments is None else moments.update(x) for moments, x in pairs)
