"""An episode of another library's task, as that library draws it."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.envs.adapters.brax_task import BraxTask
from jaxrl_course.envs.adapters.library import Picture
from jaxrl_course.envs.host.session import Session
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.wrappers import Wrapper, unwrapped
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import RETURN, Envs, start_envs
from jaxrl_course.rollout.episodes import episode_keys, step_episodes


def filmed(policy: Policy, task: Task, key: Key, most: int) -> tuple[list[Picture], int, float]:
    """The first `most` pictures, the milliseconds to show each, and the episode's return."""
    if isinstance(task, HostTask):
        return _filmed_on_host(policy, task, key, most)
    inner: Any = unwrapped(task)
    states, score = _play(policy, task, key, most, lambda envs: _own_state(task, envs))
    return inner.pictures(states), 30 if isinstance(inner, BraxTask) else 200, score


def _own_state(task: Task, envs: Envs) -> Tree:
    state = take(jax.device_get(envs.state), 0)
    while isinstance(task, Wrapper):
        task, state = task.task, state[0]
    return state


def _filmed_on_host(
    policy: Policy, task: HostTask, key: Key, most: int
) -> tuple[list[Picture], int, float]:
    task = task.for_filming()
    with Session(task.name) as session:

        def picture(envs: Envs) -> Picture:
            jax.block_until_ready(envs)
            drawn = session.attempt(lambda: session.envs.render())
            session.check()
            if getattr(drawn, "ndim", 0) != 3:
                raise InputError(f'{task.name} cannot be drawn without render_mode="rgb_array".')
            return drawn[..., :3].copy()

        pictures, score = _play(policy, task.numbered(*session.numbers), key, most, picture)
        session.check()
    return pictures, 30, score


def _play(
    policy: Policy, task: Task, key: Key, most: int, look: Callable[[Envs], Any]
) -> tuple[list[Any], float]:
    """The episode that `collect` plays from this key, one step at a time."""
    reset_keys, keys = episode_keys(key, 1)

    @jax.jit
    def step(task: Task, policy: Policy, envs: Envs) -> tuple[Envs, Any]:
        envs, transition = step_episodes(task, policy, envs, keys, False)
        return envs, transition.done[0]

    envs, done = jax.jit(start_envs, static_argnums=3)(task, policy, reset_keys, True), False
    seen = [look(envs)]
    while not done:
        envs, done = step(task, policy, envs)
        if len(seen) < most:
            seen.append(look(envs))
    return seen, float(envs.totals[RETURN][0])
