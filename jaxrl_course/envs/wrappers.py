"""Tasks made from other tasks."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, Rule, checked, setting, unknown
from jaxrl_course.core.trees import cast_like
from jaxrl_course.core.types import Key, TimeStep, Tree, applied, features, with_applied
from jaxrl_course.envs.adapters.gymnax_task import GymnaxTask
from jaxrl_course.envs.spaces import Box, Indices
from jaxrl_course.envs.task import FrameStack, Task, reset_task, step_task
from jaxrl_course.envs.vec_env import vec_env

_TASK = Rule(lambda task: isinstance(task, Task), "a Task, such as rl.make(id) returns")


class Wrapper(Task):
    """Its state is (the inner task's state, its own). Settings it lacks go to the inner task."""

    task: Task = setting(help="The task to wrap.", rule=_TASK, kw_only=False)
    max_steps_in_episode: int = 0  # the inner task's

    def __post_init__(self) -> None:
        inner = checked("task", self.task, "Task", _TASK)
        vec_env(inner).require_jax(
            "be part of another task. Use Gymnasium's wrappers, in the function that builds it."
        )
        if self.max_steps_in_episode not in (0, inner.max_steps_in_episode):
            inner = inner.replace(max_steps_in_episode=self.max_steps_in_episode)
        vars(self).update(task=inner, max_steps_in_episode=inner.max_steps_in_episode)
        super().__post_init__()

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def action_space(self) -> Any:
        return self.task.action_space

    @property
    def observation_space(self) -> Tree:
        return self.task.observation_space

    @property
    def _agent_axis(self) -> tuple[int, ...]:
        return self.task._agent_axis

    @property
    def _has_time_limit(self) -> bool:
        return self.task._has_time_limit

    def for_run(self, key: Key) -> Self:
        return self.replace(task=self.task.for_run(key))

    def restart(self, last: Tree, fresh: Tree) -> Tree:
        return self.task.restart(last[0], fresh[0]), fresh[1]

    def settings(self) -> dict[str, Any]:
        return self.task.settings() | super().settings()

    def _replace(self, changes: Mapping[str, Any]) -> Self:
        own = {name: value for name, value in changes.items() if name in self.fields()}
        if "task" in own:  # A new inner task brings its own limit.
            own.setdefault("max_steps_in_episode", 0)
        if inner := {name: value for name, value in changes.items() if name not in own}:
            own["task"] = own.get("task", self.task).replace(**inner)
        return super()._replace(own)


def unwrapped(task: Task) -> Task:
    return unwrapped(task.task) if isinstance(task, Wrapper) else task


class StackObservations(Wrapper):
    """Wraps a task, and joins its latest observations along their last axis, oldest first.

    An episode starts with copies of its first. An index is made one-hot, and an action mask is the
    newest one.

    Args:
        task: The task to wrap.
        frames: How many observations are shown.
    """

    frames: int = setting(4, "Observations shown together.", COUNT, kw_only=False)

    @property
    def observation_space(self) -> Tree:
        def stacked(space: Any) -> Box:
            if isinstance(space, Indices):
                return Box(0.0, 1.0, (self.frames * space.outputs,))
            return Box(np.tile(space.low, self.frames), np.tile(space.high, self.frames))

        space = self.task.observation_space
        return _with_features(space, jax.tree.map(stacked, features(space)))

    @property
    def _frame_stack(self) -> FrameStack:
        return FrameStack(self.frames, axis=-1)

    def _frame(self, obs: Tree) -> Tree:
        def encode(space: Any, x: Array) -> Array:
            if isinstance(space, Indices):
                return space.one_hot(x)
            return jnp.reshape(x, (*self._agent_axis, *(space.shape or (1,))))

        return jax.tree.map(encode, features(self.task.observation_space), features(obs))

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        state, obs = reset_task(self.task, key)
        stack = jax.tree.map(lambda x: jnp.tile(x, self.frames), self._frame(obs))
        return (state, stack), _with_features(obs, stack)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        def push(stack: Array, x: Array) -> Array:
            return jnp.concatenate([stack[..., x.shape[-1] :], x], -1)

        inner, step = step_task(self.task, state[0], action, key)
        stack = cast_like(jax.tree.map(push, state[1], self._frame(step.obs)), state[1])
        return (inner, stack), step._replace(obs=_with_features(step.obs, stack))


def _with_features(obs: Tree, new: Tree) -> Tree:
    return with_applied(new, applied(obs))


def _form(task: Task) -> Tree:
    """What may not change between episodes. The bounds of observations may."""
    spaces = task.observation_space
    sizes = jax.tree.map(lambda x: x.shape if type(x) is Box else x, spaces)
    static = None if isinstance(unwrapped(task), GymnaxTask) else jax.tree.structure(task)
    return task.action_space, sizes, task.max_steps_in_episode, static


class Randomize(Wrapper):
    """Wraps a task, and draws some of its float parameters anew for each episode.

    Args:
        task: The task to wrap.
        ranges: The bounds of each parameter's uniform draw, such as `{"gravity": (5.0, 15.0)}`.
    """

    ranges: Any = setting(kw_only=False)

    def validate(self) -> None:
        if not isinstance(self.ranges, Mapping) or not self.ranges:
            raise InputError(f"ranges must map parameters to (low, high), got {self.ranges!r}.")
        if any(isinstance(x, jax.Array) and x.ndim == 0 for x in jax.tree.leaves(self.ranges)):
            return  # Traced, and checked when they were given.
        known, ranges = self.task.settings(), {}
        for name, bounds in self.ranges.items():
            if name not in known:
                raise unknown("parameter", name, known)
            if np.shape(bounds) != (2,) or not bounds[0] <= bounds[1]:
                raise InputError(f"ranges needs (low, high) for {name}, got {bounds!r}.")
            ranges[name] = (float(bounds[0]), float(bounds[1]))
            ends = [self.task.replace(**{name: x}) for x in ranges[name]]
            if _form(ends[0]) != _form(ends[1]) or isinstance(known[name], int):
                raise InputError(
                    f"{name} cannot be drawn for each episode: it decides shapes or bounds."
                )
        vars(self)["ranges"] = ranges

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        key, *keys = jax.random.split(key, 1 + len(self.ranges))
        drawn = {
            name: jax.random.uniform(key, (), float, *self.ranges[name])
            for name, key in zip(sorted(self.ranges), keys, strict=True)
        }
        state, obs = self.task.replace(**drawn).reset(key)
        return (state, drawn), obs

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        inner, step = self.task.replace(**state[1]).step(state[0], action, key)
        return (inner, state[1]), step
