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
from jaxrl_course.ops.returns import n_step, td_target
from jaxrl_course.rollout import sum_tree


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


def allocate(example: Transition, capacity: int, prioritized: bool = False) -> Storage:
    """An empty buffer of `capacity` transitions, rounded up to whole rows like `example`."""
    num_envs = len(example.reward)
    size = -(-capacity // num_envs) * num_envs
    row = jax.eval_shape(lambda step: _packed(step)[0], example)
    arrays = [jnp.zeros((size, *x.shape[1:]), x.dtype) for x in row]
    return Storage(arrays, Priorities(sum_tree.empty(size), jnp.ones(())) if prioritized else None)


def end_episodes(storage: Storage, example: Transition, iteration: Int[Array, ""]) -> Storage:
    """Mark the row of `iteration` as truncated, so that no window goes on from it."""
    num_envs = len(example.reward)
    start = iteration % (len(storage.arrays[0]) // num_envs) * num_envs
    unpack = _packed(jax.tree.map(jnp.zeros_like, example))[1]
    step = unpack([jax.lax.dynamic_slice_in_dim(x, start, num_envs) for x in storage.arrays])
    written = Replay.add(storage, step._replace(truncated=~step.terminated), iteration)
    return storage._replace(arrays=written.storage.arrays)


def _packed(step: Transition) -> tuple[list[Array], Callable[[list[Array]], Transition]]:
    return pack(step.essentials())


class Replay(NamedTuple):
    """A buffer just after a write, ready to be sampled."""

    storage: Storage
    iteration: Int[Array, ""]
    num_envs: int
    unpack: Callable[[list[Array]], Transition]

    @staticmethod
    def add(storage: Storage, step: Transition, iteration: Int[Array, ""]) -> "Replay":
        row, unpack = _packed(step)
        num_envs = len(step.reward)
        start = iteration % (len(storage.arrays[0]) // num_envs) * num_envs
        arrays = [
            jax.lax.dynamic_update_slice_in_dim(array, new, start, 0)
            for array, new in zip(storage.arrays, spread(row, None), strict=True)
        ]
        priorities = storage.priorities
        if priorities is not None:
            weight = jnp.full(num_envs, priorities.largest)
            tree = sum_tree.update(priorities.tree, start + jnp.arange(num_envs), weight)
            priorities = priorities._replace(tree=tree)
        return Replay(Storage(arrays, priorities), iteration, num_envs, unpack)

    @property
    def rows(self) -> int:
        return len(self.storage.arrays[0]) // self.num_envs

    def draw_uniform(self, key: Key, count: int) -> Int[Array, "count"]:
        written = jnp.minimum(self.iteration + 1, self.rows) * self.num_envs
        return once(lambda key, below: random.integers(key, (count,), below), key, written)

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
        return self.unpack([x.at[index].get(mode="promise_in_bounds") for x in self.storage.arrays])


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
