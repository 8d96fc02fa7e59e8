"""gymnax environments as tasks. gymnax is slow to import, so it is imported on first use."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Mapping, Set
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import INT32, checked, numbers, setting
from jaxrl_course.core.types import COST, Key, TimeStep, Tree
from jaxrl_course.envs.adapters import gymnax_step
from jaxrl_course.envs.adapters.gymnax_spaces import spaces_of
from jaxrl_course.envs.adapters.library import hashable
from jaxrl_course.envs.task import Task

# Their horizon is part of the problem and is observed, yet gymnax reports it as a time limit.
_HORIZON_TERMINATES = ("DiscountingChain", "BernoulliBandit", "GaussianBandit")
# CartPole's parameters that follow from two others, which gymnax does not work out.
_DERIVED = {
    "total_mass": (operator.add, "masscart", "masspole"),
    "polemass_length": (operator.mul, "masspole", "length"),
}
_NEVER_READ = {
    "Acrobot-v1": ("link_length_2",),
    "Asterix-MinAtar": ("shot_cool_down",),
    "Seaquest-MinAtar": ("ramp_interval", "enemy_move_interval"),
}


class GymnaxTask(Task):
    """A gymnax environment with its parameters."""

    env: Any = setting(static=True)
    params: Tree
    spaces: tuple[Any, ...]  # observations (structure, leaves) and actions
    id: str | None = None  # None for a user's own object
    options: tuple[tuple[str, Any], ...] = ()  # the arguments of the environment's constructor

    @property
    def name(self) -> str:
        inner = gymnax_step.layers(self.env)[-1]
        return self.id or (
            inner.name if gymnax_step.is_from_gymnax(inner) else type(inner).__name__
        )

    @property
    def observation_space(self) -> Tree:
        return jax.tree.unflatten(*self.spaces[:2])

    @property
    def action_space(self) -> Any:
        return self.spaces[2]

    @property
    def _cheap(self) -> bool:
        return gymnax_step.is_from_gymnax(gymnax_step.layers(self.env)[-1])

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        reset = self.env.reset_env if gymnax_step.is_plain(self.env) else self.env.reset
        obs, state = reset(key, self.params)
        return state, obs

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        obs, state, reward, terminated, truncated, info = gymnax_step.step(
            self.env, key, state, action, self.params
        )
        if getattr(self.env, "name", "").split("-")[0] in _HORIZON_TERMINATES:
            terminated = terminated | truncated
        costs = {COST: info[COST]} if COST in info else None
        return state, TimeStep(obs, jnp.squeeze(reward), terminated, truncated, costs)

    def settings(self) -> dict[str, Any]:
        return {f.name: getattr(self.params, f.name) for f in dataclasses.fields(self.params)}

    def _replace(self, changes: Mapping[str, Any]) -> Self:
        current = self.settings()
        values = {name: _like(name, value, current[name]) for name, value in changes.items()}
        now = current | values
        for name, (combine, *parts) in _DERIVED.items():
            if {name, *parts} <= now.keys() and name not in values and values.keys() & parts:
                values[name] = combine(*map(now.get, parts))
        changed = copy.copy(self)
        vars(changed)["params"] = dataclasses.replace(self.params, **values)
        if not any(isinstance(x, Tracer) for x in jax.tree.leaves(changed.params)):
            with jax.ensure_compile_time_eval():
                limit = changed.params.max_steps_in_episode
                vars(changed)["max_steps_in_episode"] = limit
                changed.__post_init__()  # first, since spaces may be built from the limit
                vars(changed)["spaces"] = spaces_of(self.env, changed.params)
        return changed

    def check_parameters(self, drawn: Set[str]) -> None:
        """Refuse a change, or a draw for each episode, that gymnax would ignore."""
        for name in _NEVER_READ.get(self.name, ()):
            usual = getattr(self.env.default_params, name)
            if name in drawn or getattr(self.params, name) != usual:
                raise InputError(f"gymnax's {self.name} never reads {name}, so leave it as it is.")

    def check_wrappers(self) -> None:
        """A wrapper's state begins again with each episode, which would undo running statistics."""
        for layer in gymnax_step.layers(self.env)[:-1]:
            state = jax.eval_shape(lambda x=layer: x.reset(jax.random.key(0), self.params)[1])
            if {"mean", "count"} <= {*getattr(state, "_fields", getattr(state, "__dict__", ()))}:
                raise InputError(
                    f"{type(layer).__name__} would lose its running statistics with each episode. "
                    "Leave it out, and use normalize_observations or normalize_rewards."
                )


def gymnax_ids() -> list[str]:
    return list(gymnax_step.gymnax().registered_envs)


def from_id(id: str, settings: Mapping[str, Any]) -> GymnaxTask:
    """A registered environment. A setting goes to its parameters or else to its constructor."""
    env = _shared_env(id, ())
    parameters = {field.name for field in dataclasses.fields(env.default_params)}
    arguments = set(inspect.signature(type(env)).parameters) - parameters
    options = tuple(
        (name, hashable(name, settings[name])) for name in sorted(arguments & {*settings})
    )
    rest = {name: value for name, value in settings.items() if name not in arguments}
    task = from_object(_shared_env(id, options), None, rest)
    vars(task).update(id=id, options=options)
    return task


def from_object(env: Any, params: Any, settings: Mapping[str, Any]) -> GymnaxTask:
    """A user's own environment, or a wrapped one."""
    params = env.default_params if params is None else params
    if not hasattr(params, "max_steps_in_episode"):
        raise InputError(f"The parameters of {type(env).__name__} need a max_steps_in_episode.")
    with jax.ensure_compile_time_eval():
        spaces, limit = spaces_of(env, params), params.max_steps_in_episode
        task = GymnaxTask(env=env, params=params, spaces=spaces, max_steps_in_episode=limit)
        usual, own = getattr(env.default_params, "__dict__", {}), task.settings()
        for name, (_, *parts) in _DERIVED.items():  # `params` may have a mass changed by hand.
            if name in usual and name not in settings and own.get(name) == usual[name]:
                settings = {k: own[k] for k in parts if own.get(k) != usual.get(k)} | dict(settings)
        return task.replace(**settings) if settings else task


@functools.cache
def _shared_env(id: str, options: tuple[tuple[str, Any], ...]) -> Any:
    """One object for each id: environments hash by identity, so a second would compile again."""
    try:
        with jax.ensure_compile_time_eval():
            return gymnax_step.gymnax().make(id, **dict(options))[0]
    except OSError as error:
        raise InputError(f"{id} must download its data, and could not: {error}") from error
    except (ValueError, TypeError, KeyError, AssertionError) as error:
        if not options:
            raise
        raise InputError(f"{id} does not take {dict(options)}: {error}") from error


def _like(name: str, value: Any, current: Any) -> Any:
    if isinstance(current, bool | int | float):
        return checked(name, value, type(current).__name__, INT32 if type(current) is int else None)
    if isinstance(current, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        return numbers(name, value, current.dtype)
    return value
