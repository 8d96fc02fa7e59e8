"""Hindsight replay (Andrychowicz et al., 2017): learn as if what was reached had been the goal.

Steps are stored once, with their real goals, and relabelled as they are drawn.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl_course.backends import random
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import merge_axes, select
from jaxrl_course.core.types import (
    ACHIEVED_GOAL,
    DESIRED_GOAL,
    STEP_IN_EPISODE,
    Key,
    Transition,
    Tree,
)
from jaxrl_course.envs.task import Task, step_shapes
from jaxrl_course.rollout.replay import Replay


def check(task: Task) -> None:
    obs = step_shapes(task)[1].obs
    if not (isinstance(obs, Mapping) and {ACHIEVED_GOAL, DESIRED_GOAL} <= obs.keys()):
        raise InputError(
            f"hindsight needs an observation with the entries {ACHIEVED_GOAL} and {DESIRED_GOAL}, "
            f"and that of {task.name} is {task.observation_space}."
        )
    achieved, desired = (jax.tree.map(jnp.shape, obs[x]) for x in (ACHIEVED_GOAL, DESIRED_GOAL))
    if achieved != desired:
        raise InputError(f"{ACHIEVED_GOAL} has shape {achieved}, but {DESIRED_GOAL} {desired}.")
    if not task._computes_rewards:
        raise InputError(
            f"hindsight needs compute_reward(achieved_goal, desired_goal), which {task.name} lacks."
        )
    reward = jax.eval_shape(task.compute_reward, obs[ACHIEVED_GOAL], obs[DESIRED_GOAL])
    if reward.size != 1:
        raise InputError(f"compute_reward must give one number for one goal, not {reward.shape}.")


def steps_left(buffer: Replay, index: Int[Array, "N"], longest: int) -> Int[Array, "N"]:
    """How many stored steps follow each of `index` in its episode, by a binary search.

    The step k rows on is in the same episode if its number in its own episode is k greater.
    """

    def number(ahead: Int[Array, "N"] | int) -> Int[Array, "N"]:
        return buffer.at(buffer.later(index, ahead)).info[STEP_IN_EPISODE]

    stored = (buffer.iteration - index // buffer.num_envs) % buffer.rows
    first, found = number(0), jnp.zeros_like(index)
    for bit in reversed(range((min(longest, buffer.rows) - 1).bit_length())):
        ahead = jnp.minimum(found + 2**bit, stored)
        found = jnp.where(number(ahead) == first + ahead, ahead, found)
    return found


def relabel(
    task: Task, buffer: Replay, index: Int[Array, "N"], steps: Transition, key: Key, goals: int
) -> Transition:
    """Give `goals` of every `goals + 1` windows a goal that was reached later in their episode.

    `steps` are the windows that begin at `index`, shaped (n_steps, N).
    """
    choice_key, later_key = random.fan_out(key, (2,))
    chosen = random.integers(choice_key, index.shape, goals + 1) > 0
    chosen = jnp.broadcast_to(chosen, steps.reward.shape)
    longest = task.max_steps_in_episode if task._has_time_limit else buffer.rows
    ahead = random.integers(later_key, index.shape, steps_left(buffer, index, longest) + 1)
    reached = buffer.at(buffer.later(index, ahead)).next_obs[ACHIEVED_GOAL]
    goal = jax.tree.map(
        lambda new, old: jnp.broadcast_to(new, old.shape).astype(old.dtype),
        reached,
        steps.obs[DESIRED_GOAL],
    )
    reward, terminated = _outcomes(task, steps, goal, chosen)
    relabelled = steps._replace(
        obs=steps.obs | {DESIRED_GOAL: goal},
        next_obs=steps.next_obs | {DESIRED_GOAL: goal},
        reward=reward,
        terminated=terminated,
        truncated=steps.done & ~terminated,
    )
    return select(chosen, relabelled, steps)


def _outcomes(
    task: Task, steps: Transition, goal: Tree, chosen: Bool[Array, "n N"]
) -> tuple[Array, Bool[Array, "n N"]]:
    """Each step's reward, and whether it terminates, had `goal` been desired.

    An episode that ended by reaching its real goal does not end there for another goal. One that
    ended in any other way, such as a fall, still does.
    """
    achieved, real = steps.next_obs[ACHIEVED_GOAL], steps.obs[DESIRED_GOAL]
    ended = chosen & steps.terminated
    questions = (achieved, goal, chosen), (achieved, real, ended), (real, real, ended)
    answers = task._goal_outcomes(*merge_axes(jax.tree.map(lambda *x: jnp.stack(x), *questions), 3))
    (reward, real_reward, full_reward), (ends, really_ends, _) = (
        x.reshape(3, *chosen.shape) for x in answers
    )
    by_its_goal = really_ends | (real_reward >= full_reward)
    return reward, ends | steps.terminated & (~by_its_goal | (reward >= full_reward))


def with_achieved_goals(obs: Tree) -> Tree:
    """`obs` for the normaliser. Achieved goals become desired ones, so they must share a scale."""
    both = jax.tree.map(lambda *x: jnp.stack(x), obs[ACHIEVED_GOAL], obs[DESIRED_GOAL])
    return obs | {ACHIEVED_GOAL: both, DESIRED_GOAL: both}
