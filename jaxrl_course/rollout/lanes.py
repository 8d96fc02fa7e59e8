"""A batch of environments, one to a lane, and the step that every collector shares."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.core.trees import cast_like, select
from jaxrl_course.core.types import UNSHAPED_REWARD, Key, Transition, Tree, action_mask
from jaxrl_course.envs.task import Task, reset_task, step_shapes, step_task
from jaxrl_course.networks.policy import Policy

RETURN, LENGTH, NO_VALID_ACTION = "episode_return", "episode_length", "no_valid_action"


class Lanes(NamedTuple):
    """Episodes in progress. Every array has the lanes as its first axis."""

    state: Tree
    obs: Tree
    carry: Tree
    time: Int[Array, "B"]
    totals: dict[str, Float[Array, "B"]]  # the return and the task's measures so far

    def summary(self) -> dict[str, Float[Array, "B"]]:
        return {**self.totals, LENGTH: self.time.astype(float)}


def start_lanes(task: Task, policy: Policy, keys: Key) -> Lanes:
    """One new episode for each of `keys`."""
    state, obs = jax.vmap(functools.partial(reset_task, task))(keys)
    names = {RETURN, *(step_shapes(task)[1].info or ())} - {UNSHAPED_REWARD}
    if action_mask(obs) is not None:
        names.add(NO_VALID_ACTION)
    count = len(keys)
    totals = {name: jnp.zeros(count) for name in names}
    carry = policy.network.initial_carry(count)
    return Lanes(state, obs, carry, jnp.zeros(count, jnp.int32), totals)


def step_lanes(
    task: Task,
    policy: Policy,
    lanes: Lanes,
    noise: Array | None,
    keys: Key,
    action: Array | None = None,
) -> tuple[Lanes, Transition]:
    """Act and step in every lane, with no reset. Without noise the policy takes its mode."""
    output, carry = policy.outputs(lanes.obs, lanes.carry)
    if action is None:
        action = policy._choose(output, noise)
    step_all = jax.vmap(functools.partial(step_task, task))
    state, step = step_all(lanes.state, policy._to_task(action), keys)
    obs, info, time = cast_like(step.obs, lanes.obs), dict(step.info or {}), lanes.time + 1
    truncated = (step.truncated | (time >= task.max_steps_in_episode)) & ~step.terminated

    gains = {**info, RETURN: info.get(UNSHAPED_REWARD, step.reward)}
    if (mask := action_mask(lanes.obs)) is not None:
        gains[NO_VALID_ACTION] = policy.action_space.stuck(mask)
    totals = {name: total + gains[name] for name, total in lanes.totals.items()}
    transition = Transition(
        lanes.obs, action, step.reward, step.terminated, truncated, obs, output, lanes.carry, info
    )
    return Lanes(state, obs, carry, time, totals), transition


def restart_lanes(
    policy: Policy, lanes: Lanes, where: Bool[Array, "B"], state: Tree, obs: Tree
) -> Lanes:
    """Begin a new episode from `state` and `obs` in the chosen lanes."""
    zeros = jax.tree.map(jnp.zeros_like, (lanes.time, lanes.totals))
    return select(where, Lanes(state, obs, policy.initial_carry(), *zeros), lanes)
