"""A replay's images, with each frame stored once. A stored step holds only its frames' addresses.

A step adds one frame: the newest of its `next_obs`. An observation that does not follow from the
last step, such as an episode's first, is stored whole, in a second and smaller ring.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from jaxrl_course.core.pytree import Node
from jaxrl_course.core.types import Transition, Tree, applied, features, with_applied
from jaxrl_course.envs.task import FrameStack, Task

_LARGE = 64 * 64  # numbers in a frame. Smaller ones are quicker to store with their steps.
_SPARE_FRAMES = 2**14  # for first observations at least, so a small buffer takes any episodes
_NEVER = -(2**30)


def frame_stack(task: Task) -> FrameStack | None:
    """How the task's observation is made of frames, if it is one large image."""
    space, stack = features(task.observation_space), task._frame_stack
    shape = getattr(space, "shape", ())
    if len(shape) < 3 or math.prod(shape) < _LARGE * stack.frames:
        return None
    return stack._replace(short_episode=min(stack.short_episode, task.max_steps_in_episode))


class Lost(NamedTuple):
    """For each environment, the episode whose first observation its own has just replaced."""

    any: Bool[Array, "B"]
    iteration: Int[Array, "B"]  # at which that episode began
    env: Int[Array, "B"]


class Frames(Node):
    """The frames of `rows` steps in each environment."""

    shape: tuple[int, ...]  # of one observation
    joined_last: bool  # whether its frames are joined along the last axis, and not the first
    pixels: Shaped[Array, "addresses size"]  # the ring of newest frames, then that of firsts
    began: Int[Array, "firsts 2"]  # the iteration and the environment of each first observation
    next_first: Int[Array, ""]
    latest: Shaped[Array, "B frames size"]  # the last step's `next_obs`
    latest_at: Int[Array, "B frames"]
    oldest: Int[Array, ""]  # the first iteration from which no step has lost a frame

    @staticmethod
    def empty(example: Transition, rows: int, stack: FrameStack) -> "Frames":
        image, count = features(example.obs), stack.frames
        envs, size = image.shape[0], math.prod(image.shape[1:]) // count
        # With a first for every step, and some for the steps being overwritten, none is ever lost.
        likely = max(rows * envs // stack.short_episode, _SPARE_FRAMES // count)
        firsts = min(rows * envs, likely) + (count + 1) * envs
        return Frames(
            shape=image.shape[1:],
            joined_last=stack.axis == -1,
            pixels=jnp.zeros(((rows + count) * envs + firsts * count, size), image.dtype),
            began=jnp.full((firsts, 2), _NEVER, jnp.int32),
            next_first=jnp.zeros((), jnp.int32),
            latest=jnp.zeros((envs, count, size), image.dtype),
            latest_at=jnp.zeros((envs, count), jnp.int32),
            oldest=jnp.zeros((), jnp.int32),
        )

    @property
    def count(self) -> int:
        """Of the frames in one observation."""
        return self.latest_at.shape[-1]

    def add(self, step: Transition, iteration: Int[Array, ""]) -> tuple["Frames", Transition, Lost]:
        """Store one step of every environment. It is returned with addresses for its images."""
        obs, next_obs = (self._split(features(x)) for x in (step.obs, step.next_obs))
        envs, firsts = jnp.arange(len(obs), dtype=jnp.int32), len(self.began)
        ring = len(self.pixels) - firsts * self.count

        begins = (obs != self.latest).any((1, 2)) | (iteration == 0)
        place = (self.next_first + jnp.cumsum(begins, dtype=jnp.int32) - 1) % firsts
        first_at = ring + place[:, None] * self.count + jnp.arange(self.count, dtype=jnp.int32)
        obs_at = jnp.where(begins[:, None], first_at, self.latest_at)
        start = iteration % (ring // len(envs)) * len(envs)
        next_at = jnp.concatenate([obs_at[:, 1:], start + envs[:, None]], 1)

        pixels = jax.lax.dynamic_update_slice_in_dim(self.pixels, next_obs[:, -1], start, 0)
        pixels = pixels.at[jnp.where(begins[:, None], first_at, len(pixels))].set(obs, mode="drop")
        lost = Lost(begins, *self.began[place].T)
        now = jnp.stack([jnp.full_like(envs, iteration), envs], 1)
        frames = self.replace(
            pixels=pixels,
            began=self.began.at[jnp.where(begins, place, firsts)].set(now, mode="drop"),
            next_first=(place[-1] + 1) % firsts,
            latest=next_obs,
            latest_at=next_at,
            oldest=jnp.where(begins, lost.iteration + self.count, 0).max(initial=self.oldest),
        )
        return frames, _with_images(step, obs_at, next_at), lost

    def addressed(self, step: Transition) -> Transition:
        """The form in which `add` returns such a step."""
        return _with_images(step, self.latest_at, self.latest_at)

    def read(self, steps: Transition) -> Transition:
        """Stored steps with their images again."""
        places = features(steps.obs), features(steps.next_obs)
        found = (self.pixels.at[x].get(mode="promise_in_bounds") for x in places)
        return _with_images(steps, *map(self._join, found))

    def _split(self, images: Shaped[Array, "B ..."]) -> Shaped[Array, "B frames size"]:
        if self.joined_last:
            images = jnp.moveaxis(images.reshape(*images.shape[:-1], self.count, -1), -2, 1)
        return images.reshape(len(images), self.count, -1)

    def _join(self, frames: Shaped[Array, "*batch frames size"]) -> Shaped[Array, "..."]:
        batch = frames.shape[:-2]
        if self.joined_last:
            channels = self.shape[-1] // self.count
            frames = frames.reshape(*batch, self.count, -1, channels).swapaxes(-3, -2)
        return frames.reshape(*batch, *self.shape)


def _with_images(step: Transition, obs: Any, next_obs: Any) -> Transition:
    def replaced(whole: Tree, image: Any) -> Tree:
        return with_applied(image, applied(whole))

    return step._replace(obs=replaced(step.obs, obs), next_obs=replaced(step.next_obs, next_obs))
