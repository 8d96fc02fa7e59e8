"""The one replay buffer: a ring of rows, each one step of every environment.

It keeps no cursor. Row `iteration % rows` is written on each iteration, and the loop passes that
number in unbatched, so under `vmap` a write stays a slice and nothing is copied.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.backends import random
from jaxrl_course.backends.kernels import once, pack
from jaxrl_course.backends.sharding import spread
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Scalar, Transition, Tree
from jaxrl_course.envs.task import FrameStack
from jaxrl_course.ops.returns import n_step, td_target
from jaxrl_course.rollout import sum_tree
from jaxrl_course.rollout.frames import Frames


class Batch(NamedTuple):
    """Sampled steps, each perhaps several folded into one."""

    obs: Tree
    action: Array
    reward: Float[Array, "N"]
    discount: Float[Array, "N"]  # of the value of `next_obs`
    next_obs: Tree
    weight: Any = 1.0  # [N]: importance weights, if the draw was not uniform

    def bootstrap(self, next_value: Float[Array, "N"]) -> Float[Array, "N"]:
        """The TD target: reward + discount * next_value."""
        return td_target(self.reward, self.discount, next_value)


class Priorities(NamedTuple):
    tree: sum_tree.SumTree
    largest: Float[Array, ""]  # what a new step is given


class Storage(NamedTuple):
    arrays: list[Array]  # [rows * num_envs, ...]: packed transitions
    priorities: Priorities | None
    frames: Frames | None = None  # if so, `arrays` hold addresses in place of images


def allocate(
    example: Transition, capacity: int, prioritized: bool = False, stack: FrameStack | None = None
) -> Storage:
    """An empty buffer of `capacity` transitions, rounded up to whole rows like `example`.

    Given the `stack` that its observations are, it stores each frame once.
    """
    num_envs = len(example.reward)
    size = -(-capacity // num_envs) * num_envs
    frames = stack and Frames.empty(example, size // num_envs, stack)
    row = jax.eval_shape(
        lambda step: _packed(frames.addressed(step) if frames else step)[0], example
    )
    arrays = [jnp.zeros((size, *x.shape[1:]), x.dtype) for x in row]
    priorities = Priorities(sum_tree.empty(size), jnp.ones(())) if prioritized else None
    return Storage(arrays, priorities, frames)


def end_episodes(storage: Storage, example: Transition, iteration: Int[Array, ""]) -> Storage:
    """Mark the row of `iteration` as truncated, so that no window goes on from it."""
    num_envs, example = len(example.reward), jax.tree.map(jnp.zeros_like, example)
    start = iteration % (len(storage.arrays[0]) // num_envs) * num_envs
    unpack = _packed(storage.frames.addressed(example) if storage.frames else example)[1]
    step = unpack([jax.lax.dynamic_slice_in_dim(x, start, num_envs) for x in storage.arrays])
    row = _packed(step._replace(truncated=~step.terminated))[0]
    return storage._replace(arrays=_written(storage.arrays, row, start))


def _packed(step: Transition) -> tuple[list[Array], Callable[[list[Array]], Transition]]:
    return pack(step.essentials())


def _written(arrays: list[Array], row: list[Array], start: Int[Array, ""]) -> list[Array]:
    pairs = zip(arrays, spread(row, None), strict=True)
    return [jax.lax.dynamic_update_slice_in_dim(array, new, start, 0) for array, new in pairs]


class Replay(NamedTuple):
    """A buffer just after a write, ready to be sampled."""

    storage: Storage
    iteration: Int[Array, ""]
    num_envs: int
    unpack: Callable[[list[Array]], Transition]

    @staticmethod
    def add(storage: Storage, step: Transition, iteration: Int[Array, ""]) -> "Replay":
        (arrays, priorities, frames), num_envs, lost = storage, len(step.reward), None
        rows = len(arrays[0]) // num_envs
        if frames:
            frames, step, lost = frames.add(spread(step.essentials(), None), iteration)
        (row, unpack), start = _packed(step), iteration % rows * num_envs
        if priorities is not None:
            index, weight = start + jnp.arange(num_envs), jnp.full(num_envs, priorities.largest)
            if frames and lost:  # Steps that have lost a frame are never drawn again.
                at = lost.iteration[:, None] + jnp.arange(frames.count)
                held = lost.any[:, None] & (at > iteration - rows)
                gone = jnp.where(held, at % rows * num_envs + lost.env[:, None], start)
                index = jnp.concatenate([index, gone.ravel()])
                weight = jnp.concatenate([weight, jnp.where(held, 0, priorities.largest).ravel()])
            priorities = priorities._replace(tree=sum_tree.update(priorities.tree, index, weight))
        storage = Storage(_written(arrays, row, start), priorities, frames)
        return Replay(storage, iteration, num_envs, unpack)

    @property
    def rows(self) -> int:
        return len(self.storage.arrays[0]) // self.num_envs

    @property
    def held(self) -> Int[Array, ""]:
        """How many steps can be drawn. Very short episodes can use up the room for frames first."""
        oldest = self.storage.frames.oldest if self.storage.frames else 0
        return jnp.minimum(self.iteration + 1 - oldest, self.rows) * self.num_envs

    def draw_uniform(self, key: Key, count: int) -> Int[Array, "count"]:
        index = once(lambda key, below: random.integers(key, (count,), below), key, self.held)
        if not (frames := self.storage.frames):
            return index
        return self.later(
            index, frames.oldest % self.rows * (self.held < self.rows * self.num_envs)
        )

    def window(self, index: Int[Array, "N"], n_steps: int) -> tuple[Transition, Bool[Array, "n N"]]:
        """`n_steps` steps of one env from each `index`, and the flags at which a window stops.

        It stops at the end of its episode and at the newest row. What follows is of no use.
        """
        window = spread(index)[None]
        if n_steps > 1:
            window = self.later(window, jnp.arange(n_steps)[:, None])
        steps, newest = self.at(window), window // self.num_envs == self.iteration % self.rows
        return steps, steps.done | newest

    def later(self, index: Int[Array, "*batch"], rows: Any) -> Int[Array, "*batch"]:
        """Where the same envs' steps are, some `rows` further round the ring."""
        return (index + rows * self.num_envs) % (self.rows * self.num_envs)

    def at(self, index: Int[Array, "*batch"]) -> Transition:
        rows = [x.at[index].get(mode="promise_in_bounds") for x in self.storage.arrays]
        steps, frames = self.unpack(rows), self.storage.frames
        return frames.read(steps) if frames else steps


def fold(steps: Transition, stop: Bool[Array, "n N"], gamma: Scalar) -> Batch:
    """Each of `Replay.window`'s windows as one step."""
    reward, discount, last = n_step(steps.reward, steps.discount(gamma), stop)
    next_obs = take(steps.next_obs, 0 if len(stop) == 1 else (last, jnp.arange(len(last))))
    return Batch(take(steps.obs, 0), steps.action[0], reward, discount, next_obs)


def draw_prioritized(
    priorities: Priorities, key: Key, count: int, correction: Scalar
) -> tuple[Int[Array, "count"], Float[Array, "count"]]:
    """Indices in proportion to priority, and importance weights whose largest is 1."""
    uniform = random.uniform(key, (len(priorities.tree), count))
    # As one operation, XLA can see that the draw is over before `reprioritize` writes. Fused with
    # its neighbours, it costs two copies of the tree.
    index, priority = once(sum_tree.draw, priorities.tree, uniform)
    return index, (priority.min() / priority) ** correction


def reprioritize(
    priorities: Priorities, index: Int[Array, "N"], error: Float[Array, "N"], exponent: Scalar
) -> Priorities:
    priority = (jnp.abs(error) + 1e-5) ** exponent
    tree = sum_tree.update(priorities.tree, index, priority)
    return Priorities(tree, jnp.maximum(priorities.largest, priority.max()))
