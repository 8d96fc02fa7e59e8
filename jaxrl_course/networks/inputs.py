"""From a task's observations to a network's inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.errors import InputError
from jaxrl_course.networks.modules import is_image
from jaxrl_course.ops.moments import Moments
from jaxrl_course.spaces import Box, Discrete, Space
from jaxrl_course.types import Tree, features

Normalizer = tuple[Moments | None, ...]  # one entry for each array of the observation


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

    def arrays(self, obs: Tree) -> list[Array]:
        """The arrays of `obs`, in the order of `spaces`."""
        return [jnp.asarray(x) for x in jax.tree.leaves(features(obs))]

    def batch_shape(self, obs: Tree) -> tuple[int, ...]:
        """The leading axes of `obs`, or a ValueError if it is not of this space."""
        shapes, wanted = [x.shape for x in self.arrays(obs)], [space.shape for space in self.spaces]
        batch = shapes[0][: len(shapes[0]) - len(wanted[0])] if shapes else ()
        if shapes != [batch + shape for shape in wanted]:
            raise InputError(f"obs must hold arrays of shapes {wanted}, got {shapes}.")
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

        moments = normalizer or [None] * len(self.spaces)
        return self.structure.unflatten(map(one, self.spaces, self.arrays(obs), moments))


def update_normalizer(
    normalizer: Normalizer | None, obs: Tree, valid: Array | None = None
) -> Normalizer | None:
    if normalizer is None:
        return None
    pairs = zip(normalizer, jax.tree.leaves(features(obs)), strict=True)
    return tuple(None if moments is None else moments.update(x, valid) for moments, x in pairs)
