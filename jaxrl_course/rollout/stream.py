"""Fixed-length fragments with auto-reset: no lane ever waits."""

import jax
import jax.numpy as jnp

from jaxrl_course.backends.loops import scan
from jaxrl_course.backends.random import fan_out
from jaxrl_course.backends.sharding import spread
from jaxrl_course.core.types import Key, Mean, Transition, Tree
from jaxrl_course.envs.host.task import BUSY, CAPACITY, UTILIZATION
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.rollout.lanes import Lanes, restart_lanes, step_lanes
from jaxrl_course.rollout.resets import resets_for


def stream(
    task: Task, policy: Policy, lanes: Lanes, key: Key, length: int, explore: bool = True
) -> tuple[Lanes, Transition, dict[str, Mean]]:
    """Take `length` steps in every lane.

    Returns the lanes, the steps as (time, lane), and means over the episodes that ended, but for
    staggered ones.
    """
    shape = (length, len(lanes.time))
    # Random numbers cost far less in one call than inside the scan.
    noise_key, step_key, reset_key = fan_out(key, (3,))
    resets = resets_for(task, lanes, reset_key, length)
    noise = policy._noise(noise_key, (*shape, *task._agent_axis)) if explore else None
    drawn = spread((noise, fan_out(step_key, shape), resets.ahead), axis=1)

    def step(carry: tuple[Lanes, Tree], drawn: Tree) -> tuple[Tree, Tree]:
        (lanes, held), (noise, keys, ahead) = carry, drawn
        lanes, transition = step_lanes(task, policy, lanes, noise, keys)
        held, (state, obs) = resets.take(held, ahead, lanes, transition.done)
        state = jax.vmap(task.restart, axis_size=shape[1])(lanes.state, state)
        restarted = restart_lanes(policy, lanes, transition.done, state, obs, resets.overwrite)
        return (restarted, held), (transition, lanes.summary(), lanes.staggered)

    first = spread(lanes), resets.held
    (lanes, _), (steps, summaries, staggered) = scan(step, first, drawn, length)
    counts = steps.done if staggered is None else steps.done & ~staggered
    ended = counts.sum()
    means = {name: Mean(jnp.where(counts, x, 0).sum(), ended) for name, x in summaries.items()}
    if CAPACITY in steps.info:
        means[UTILIZATION] = Mean(steps.info[BUSY][:, 0].sum(), steps.info[CAPACITY][:, 0].sum())
    return lanes, steps, means
