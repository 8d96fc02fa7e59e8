"""From a task's observations to a network's inputs."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import ACTION_MASK, Tree, applied, features, with_applied
from jaxrl_course.envs.spaces import Box, Indices
from jaxrl_course.networks.images import channels_lead, is_image
from jaxrl_course.ops.moments import Moments

Normalizer = tuple[Moments | None, ...]  # one entry for each array of the observation


@dataclasses.dataclass(frozen=True)
class Inputs:
    """An observation space in hashable form, and how to encode its members."""

    structure: Any
    spaces: tuple[Any, ...]
    applied: frozenset[str] = frozenset()  # the entries that the policy applies itself
    ignored: frozenset[str] = frozenset()  # entries that may be there, and are never read
    moves_channels: bool = False  # whether frames or channels that lead an image are put last
    flattens: bool = False  # whether an image is read as a plain vector

    @staticmethod
    def of(observation_space: Tree) -> "Inputs":
        spaces, structure = jax.tree.flatten(features(observation_space))
        return Inputs(structure, tuple(spaces), frozenset(applied(observation_space)))

    def without(self, names: Iterable[str], normalizer: Normalizer | None) -> tuple["Inputs", Any]:
        """These inputs and their normaliser, blind to some entries of a dictionary."""
        blind = dataclasses.replace(self, ignored=self.ignored | frozenset(names))
        places = self.structure.unflatten(range(len(self.spaces)))
        kept, structure = jax.tree.flatten(blind.visible(places))
        spaces = tuple(self.spaces[i] for i in kept)
        narrowed = normalizer and tuple(normalizer[i] for i in kept)
        return dataclasses.replace(blind, structure=structure, spaces=spaces), narrowed

    def visible(self, obs: Tree) -> Tree:
        """An observation, or its space, without the ignored entries."""
        if not (self.ignored and isinstance(obs, Mapping)):
            return obs
        return {name: x for name, x in obs.items() if name not in self.ignored}

    def example(self) -> Tree:
        """A batch of one observation."""
        return self.structure.unflatten([jnp.zeros((1, *space.shape)) for space in self.spaces])

    def arrays(self, obs: Tree) -> list[Array]:
        """The arrays of `obs`, in the order of `spaces`. It must have their keys and lengths."""
        return [jnp.asarray(x) for x in self._parts(obs)]

    def _parts(self, obs: Tree) -> list[Any]:
        return _parts(self.structure.unflatten(self.spaces), features(self.visible(obs)), "obs")

    def read(self, obs: Tree) -> Tree:
        """An observation as a user gives it, checked and made of arrays where they are."""
        arrays, extra = [_as_array(x) for x in self._parts(obs)], applied(obs)
        if missing := self.applied - extra.keys():
            advice = " Pass it as act(obs, action_mask=...)." * (min(missing) == ACTION_MASK)
            raise InputError(f"obs has no {min(missing)}, which this policy acts by.{advice}")
        self._leading_axes(arrays)
        self.check_indices(arrays)
        return with_applied(self.structure.unflatten(arrays), _as_arrays(extra))

    def check_indices(self, arrays: list[Array]) -> None:
        for space, x in zip(self.spaces, arrays, strict=False):
            if isinstance(space, Indices) and not isinstance(x, Tracer):
                x = np.asarray(x, float)
                for stray in x[~space.holds(x)][:1]:
                    raise InputError(f"The observation {stray:g} is outside its space, {space}.")

    def batch_shape(self, obs: Tree) -> tuple[int, ...]:
        """The leading axes of `obs`, or a ValueError if it is not of this space."""
        return self._leading_axes(self.arrays(obs))

    def _leading_axes(self, arrays: list[Array]) -> tuple[int, ...]:
        shapes, wanted = [x.shape for x in arrays], [space.shape for space in self.spaces]
        batch = shapes[0][: len(shapes[0]) - len(wanted[0])] if shapes else ()
        if shapes != [batch + shape for shape in wanted]:
            raise InputError(f"obs must hold arrays of shapes {wanted}, got {shapes}.")
        return batch

    def with_images_of(self, obs: Tree, move_channels: bool) -> "Inputs":
        """These inputs, once the dtypes of `obs` have shown which images are bytes."""
        moves = move_channels and any(channels_lead(space.shape) for space in self.spaces)
        moved = dataclasses.replace(self, moves_channels=moves)
        spaces = tuple(
            Box(0, 255, space.shape)
            if x.dtype == np.uint8 and moved.is_image(space) and not space.bounded
            else space
            for space, x in zip(self.spaces, self._parts(obs), strict=True)
        )
        return dataclasses.replace(moved, spaces=spaces)

    def is_image(self, space: Any) -> bool:
        leads = self.moves_channels and channels_lead(space.shape)
        return not self.flattens and (is_image(space.shape) or leads)

    @property
    def image_shapes(self) -> list[tuple[int, ...]]:
        """Of each image as the network gets it: (height, width, channels)."""
        images = (x.shape for x in self.spaces if isinstance(x, Box) and self.is_image(x))
        return [
            (*x[1:3], math.prod((x[0], *x[3:]))) if self.moves_channels and channels_lead(x) else x
            for x in images
        ]

    def new_normalizer(self) -> Normalizer:
        """Vectors are normalised. Images and indices keep their own scale."""
        return tuple(
            Moments.empty(space.shape)
            if isinstance(space, Box) and not self.is_image(space)
            else None
            for space in self.spaces
        )

    def encode(self, obs: Tree, normalizer: Normalizer | None) -> Tree:
        """Floats: an index becomes one-hot, and a byte image is scaled to [0, 1]."""

        def one(space: Any, x: Array, moments: Moments | None) -> Array:
            if isinstance(space, Indices):
                return space.one_hot(x.astype(jnp.int32))
            if self.moves_channels and channels_lead(space.shape):
                x = jnp.moveaxis(x, -len(space.shape), 2 - len(space.shape))
                x = jax.lax.collapse(x, x.ndim + 2 - len(space.shape))  # frames beside channels
            if self.is_image(space) and space.high.max() == 255:
                return x / 255.0
            x = x.astype(float) if moments is None else moments.normalize(x)
            return jax.lax.collapse(x, -len(space.shape)) if self.flattens and space.shape else x

        moments = normalizer or [None] * len(self.spaces)
        return self.structure.unflatten(map(one, self.spaces, self.arrays(obs), moments))


def _as_arrays(entry: Tree) -> Tree:
    if isinstance(entry, Mapping):
        return {name: _as_arrays(x) for name, x in entry.items()}
    return _as_array(entry)


def _as_array(x: Any) -> Any:
    if isinstance(x, np.ndarray | jax.Array):
        return x
    traced = any(isinstance(number, Tracer) for number in jax.tree.leaves(x))
    return jnp.asarray(x) if traced else np.asarray(x)


def _parts(space: Tree, obs: Tree, path: str) -> list[Any]:
    """What `obs` holds in the place of each space. There, a list of numbers is one array."""
    if isinstance(space, Mapping) and isinstance(obs, Mapping):
        if space.keys() != obs.keys():
            raise InputError(f"{path} must have the keys {list(space)}, got {list(obs)}.")
        return [x for key in space for x in _parts(space[key], obs[key], f"{path}[{key!r}]")]
    if isinstance(space, tuple | list) and isinstance(obs, tuple | list):
        if len(space) != len(obs):
            raise InputError(f"{path} must have {len(space)} parts, got {len(obs)}.")
        return [x for i, part in enumerate(space) for x in _parts(part, obs[i], f"{path}[{i}]")]
    alone = len(jax.tree.leaves(space)) == 1
    if isinstance(obs, Mapping) or (isinstance(space, Mapping) and not alone):
        raise InputError(f"{path} is a {type(obs).__name__}, but its space is {space}.")
    return [obs] if alone and isinstance(obs, tuple | list) else jax.tree.leaves(obs)


def update_normalizer(
    normalizer: Normalizer | None, obs: Tree, valid: Array | None = None
) -> Normalizer | None:
    if normalizer is None:
        return None
    pairs = zip(normalizer, jax.tree.leaves(features(obs)), strict=True)
    return tuple(None if moments is None else moments.update(x, valid) for moments, x in pairs)
