"""gymnax environments as tasks. gymnax is slow to import, so it is imported on first use."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from jaxrl_course.envs.task import Task
from jaxrl_course.errors import InputError
from jaxrl_course.node import checked, setting
from jaxrl_course.spaces import Box, Discrete
from jaxrl_course.types import COST, Key, TimeStep, Tree

# Their horizon is part of the problem and is observed, yet gymnax reports it as a time limit.
_HORIZON_TERMINATES = ("DiscountingChain", "BernoulliBandit", "GaussianBandit")


class GymnaxTask(Task):
    """A gymnax environment with its parameters."""

    env: Any = setting(static=True)
    params: Tree
    spaces: tuple[Any, ...]  # observations (structure, leaves) and actions
    id: str | None = None  # None for a user's own object
    options: tuple[tuple[str, Any], ...] = ()  # the arguments of the environment's constructor

    @property
    def name(self) -> str:
        return self.id or type(self.env).__name__

    @property
    def observation_space(self) -> Tree:
        return jax.tree.unflatten(*self.spaces[:2])

    @property
    def action_space(self) -> Any:
        return self.spaces[2]

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        reset = self.env.reset_env if _is_plain(self.env) else self.env.reset
        obs, state = reset(key, self.params)
        return state, obs

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        if _is_plain(self.env):  # Skip the reset that `step` computes on every call.
            obs, state, reward, terminated, info = self.env.step_env(
                key, state, action, self.params
            )
            truncated = self.env.is_truncated(state, self.params)
        else:  # A wrapper's `step_env` would skip the wrapper.
            _, state, reward, terminated, truncated, info = self.env.step(
                key, state, action, self.params
            )
            obs = info["final_observation"]
        if self.env.name.split("-")[0] in _HORIZON_TERMINATES:
            terminated = terminated | truncated
        reward, terminated = jnp.squeeze(reward), jnp.squeeze(terminated)
        costs = {COST: info[COST]} if COST in info else None
        return state, TimeStep(obs, reward, terminated, truncated, costs)

    def settings(self) -> dict[str, Any]:
        return {f.name: getattr(self.params, f.name) for f in dataclasses.fields(self.params)}

    def _replace(self, changes: Mapping[str, Any]) -> Self:
        current = self.settings()
        values = {name: _like(name, value, current[name]) for name, value in changes.items()}
        changed = copy.copy(self)
        vars(changed)["params"] = dataclasses.replace(self.params, **values)
        if not any(isinstance(x, Tracer) for x in jax.tree.leaves(changed.params)):
            with jax.ensure_compile_time_eval():
                actions = _convert(self.env.action_space(changed.params))
            vars(changed).update(
                spaces=(*self.spaces[:2], actions),
                max_steps_in_episode=changed.params.max_steps_in_episode,
            )
            changed.__post_init__()
        return changed


def gymnax_ids() -> list[str]:
    import gymnax

    return list(gymnax.registered_envs)


def from_id(id: str, **settings: Any) -> GymnaxTask:
    """A registered environment. A setting goes to its parameters or else to its constructor."""
    env = _shared_env(id, ())
    parameters = {field.name for field in dataclasses.fields(env.default_params)}
    arguments = set(inspect.signature(type(env)).parameters) - parameters
    options = tuple(sorted((name, settings.pop(name)) for name in arguments & set(settings)))
    task = from_object(_shared_env(id, options), **settings)
    vars(task).update(id=id, options=options)
    return task


def from_object(env: Any, params: Any = None, **settings: Any) -> GymnaxTask:
    """A user's own environment, or a wrapped one."""
    with jax.ensure_compile_time_eval():
        task = _with_params(env, env.default_params if params is None else params)
        return _with_params(env, task.replace(**settings).params) if settings else task


def _with_params(env: Any, params: Any) -> GymnaxTask:
    try:
        observations, actions = env.observation_space(params), env.action_space(params)
    except NotImplementedError as error:
        name = type(env).__name__
        raise InputError(f"{name} needs both observation_space and action_space.") from error
    leaves, structure = jax.tree.flatten(_convert(observations))
    return GymnaxTask(
        env=env,
        params=params,
        spaces=(structure, tuple(leaves), _convert(actions)),
        max_steps_in_episode=params.max_steps_in_episode,
    )


@functools.cache
def _shared_env(id: str, options: tuple[tuple[str, Any], ...]) -> Any:
    """One object for each id: environments hash by identity, so a second would compile again."""
    import gymnax

    try:
        with jax.ensure_compile_time_eval():
            return gymnax.make(id, **dict(options))[0]
    except OSError as error:
        raise InputError(f"{id} must download its data, and could not: {error}") from error


def _is_plain(env: Any) -> bool:
    from gymnax.environments.environment import Environment

    return all(getattr(type(env), x, None) is getattr(Environment, x) for x in ("step", "reset"))


def _like(name: str, value: Any, current: Any) -> Any:
    if isinstance(current, bool | int | float):
        return checked(name, value, type(current).__name__)
    if isinstance(current, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        return np.asarray(value, current.dtype)
    return value


def _convert(space: Any) -> Tree:
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, Mapping):
            return {name: _convert(part) for name, part in space.spaces.items()}
        return tuple(_convert(part) for part in space.spaces)
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if hasattr(space, "low"):
        shape = tuple(np.atleast_1d(space.shape).astype(int))
        low, high = (np.squeeze(x) if np.size(x) == 1 else x for x in (space.low, space.high))
        return Box(low, high, shape)
    raise InputError(f"The space {space!r} is not a gymnax Discrete, Box, Dict or Tuple.")
