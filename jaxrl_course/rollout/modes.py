"""The three ways to collect, behind one call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_course.backends import lapack
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import EPISODES, within
from jaxrl_course.core.settings import checked, one_of
from jaxrl_course.core.types import Key
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.policies.base import typed_key
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import start_envs
from jaxrl_course.rollout.episodes import play_new
from jaxrl_course.rollout.stream import OUTSIDE, named_apart, stream

MODES = ("barrier", "refill", "stream")


class Collection(NamedTuple):
    """What a collector gathered, and the environment steps that it counted on the device."""

    steps: Any  # if recorded, a Transition over (time, episode), or (time, env) for a stream
    # For each episode. A stream gives means, which are NaN until every env has ended an episode.
    totals: dict[str, Float[Array, "E"]]
    useful: Int[Array, "envs"]
    executed: Int[Array, "envs"]

    @property
    def utilization(self) -> float:
        """Useful environment steps over executed ones."""
        return float(
            np.asarray(self.useful, np.int64).sum() / np.asarray(self.executed, np.int64).sum()
        )


def collect(
    task: Task,
    policy: Policy,
    key: Key,
    mode: str = "refill",
    *,
    num_envs: int = 64,
    episodes: int = 128,
    rollout_length: int = 128,
    deterministic: bool = False,
    record: bool = False,
) -> Collection:
    """Run a policy in many environments. With a task in JAX, it can be jitted or vmapped.

    Args:
        task: A `Task`, such as `make` returns.
        policy: A `Policy`, such as `result.policy()` returns.
        key: Draws the episodes and the actions.
        mode: `barrier` plays `episodes` in batches that wait for their longest. `refill` plays the
            same episodes, and an environment that finishes takes the next. `stream` takes
            `rollout_length` steps in every environment, with auto-reset.
        num_envs: Environments that step together.
        episodes: How many to play, unless it streams.
        rollout_length: Steps in each environment, if it streams.
        deterministic: Take the likeliest actions, and do not sample.
        record: Keep the steps as well as the totals.

    Returns:
        A collection with the episodes' `totals`, the `steps` if recorded, and the `utilization`:
        the share of executed steps that were useful.
    """
    if not isinstance(task, Task):
        raise InputError(f"task must be a Task, such as rl.make(id) returns, got {task!r}.")
    mode = checked("mode", mode, "str", one_of(*MODES))
    sizes = {"num_envs": num_envs, "episodes": episodes, "rollout_length": rollout_length}
    sizes = tuple(within(name, size, EPISODES) for name, size in sizes.items())
    given = policy, typed_key(key), mode, sizes, not deterministic, record
    found = vec_env(task).call(lambda task: _collect(task, *given))
    return found._replace(totals=vec_env(task).tidied(found.totals))


@functools.partial(lapack.jit, static=(3, 4, 5, 6))
def _collect(
    task: Task,
    policy: Policy,
    key: Key,
    mode: str,
    sizes: tuple[int, ...],
    explore: bool,
    record: bool,
) -> Collection:
    envs, episodes, length = sizes
    if mode != "stream":
        options = {"barrier": mode == "barrier", "explore": explore, "record": record}
        played = play_new(task, policy, key, episodes, envs, **options)
        return Collection(
            played.steps, played.totals, played.busy, jnp.full_like(played.busy, played.ticks)
        )
    reset_key, key = jax.random.split(key)
    first = start_envs(task, policy, jax.random.split(reset_key, envs))
    last, steps, means = stream(task, policy, first, key, length, explore)
    useful = last.time + jnp.where(steps.done, jnp.arange(1, length + 1)[:, None], 0).max(0)
    totals = {k: x.total / x.count for k, x in named_apart(means).items() if k != OUTSIDE}
    return Collection(steps if record else None, totals, useful, jnp.full_like(useful, length))  # pyright: ignore[reportArgumentType]
