"""Fixed-length fragments with auto-reset: no lane ever waits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.backends.loops import scan
from jaxrl_course.backends.random import fan_out
from jaxrl_course.backends.sharding import spread
from jaxrl_course.core.trees import cast_like
from jaxrl_course.core.types import Key, Mean, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.rollout.lanes import Lanes, restart_lanes, step_lanes


def stream(
    task: Task, policy: Policy, lanes: Lanes, key: Key, length: int, explore: bool = True
) -> tuple[Lanes, Transition, dict[str, Mean]]:
    """Take `length` steps in every lane.

    Returns the lanes, the steps as (time, lane), and means over the episodes that ended.
    """
    shape = (length, len(lanes.time))
    # Random numbers and reset states cost far less in one call than inside the scan. Each step
    # has a reset state of its own, so every episode starts from an independent draw.
    noise_key, step_key, reset_key = fan_out(key, (3,))
    fresh = jax.vmap(jax.vmap(task.reset))(fan_out(reset_key, shape))
    fresh = cast_like(fresh, (lanes.state, lanes.obs))
    noise = policy._noise(noise_key, shape) if explore else None
    drawn = spread((noise, fan_out(step_key, shape), fresh), axis=1)

    def step(lanes: Lanes, drawn: Tree) -> tuple[Lanes, tuple[Transition, dict[str, Array]]]:
        noise, keys, (state, obs) = drawn
        lanes, transition = step_lanes(task, policy, lanes, noise, keys)
        state = jax.vmap(task.restart, axis_size=shape[1])(lanes.state, state)
        restarted = restart_lanes(policy, lanes, transition.done, state, obs)
        return restarted, (transition, lanes.summary())

    lanes, (steps, summaries) = scan(step, spread(lanes), drawn, length)
    ended = steps.done.sum()
    means = {name: Mean(jnp.where(steps.done, x, 0).sum(), ended) for name, x in summaries.items()}
    return lanes, steps, means
