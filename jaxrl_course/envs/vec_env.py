"""How the engine steps many environments of one task together."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Bool

from jaxrl_course.backends.sharding import on_each_device
from jaxrl_course.core.types import Key, TimeStep, Tree
from jaxrl_course.envs.task import Task, reset_task, step_task


class VecEnv:
    """Steps a task that is written in JAX, under `vmap`. Get one from `vec_env(task)`.

    A task whose simulators are on the host has a subclass. Code that collects or evaluates goes
    through this interface, and so never asks which kind of task it has.
    """

    # The step that ends an episode also begins the next, and no start can be drawn ahead of time.
    auto_resets: ClassVar[bool] = False
    # An action that is NaN, or that a mask forbids, could crash the environment.
    needs_valid_actions: ClassVar[bool] = False
    # Its environments can be spread over several devices.
    can_be_sharded: ClassVar[bool] = True
    # A step of several runs costs less than their steps in turn, on any device.
    steps_runs_together: ClassVar[bool] = False

    def __init__(self, task: Any) -> None:
        self.task = task

    @property
    def needs_normalizer(self) -> bool:
        """Whether the task leaves it to the agent to normalise observations."""
        return False

    @property
    def has_workers(self) -> bool:
        """Whether its environments are in other processes."""
        return False

    def reset(self, keys: Key, once: bool) -> tuple[Tree, Tree]:
        """A state and an observation for each key. With `once`, no other episode will follow."""
        return jax.vmap(functools.partial(reset_task, self.task))(keys)

    def step(
        self, state: Tree, action: Tree, keys: Key, at_limit: Bool[Array, "B"]
    ) -> tuple[Tree, TimeStep]:
        """One step in every environment. `at_limit` marks those that reach the time limit by it."""

        def step_each(task: Task, keys: Key, state: Tree, action: Tree) -> tuple[Tree, TimeStep]:
            return jax.vmap(functools.partial(step_task, task))(state, action, keys)

        if self.task._cheap:
            return step_each(self.task, keys, state, action)
        # The compiler cannot split every operation of a physics engine among devices.
        return on_each_device(step_each, self.task, keys, state, action)

    def sample(self, play: Callable[[Key], Tree], keys: Key) -> Tree:
        """`play(key)` for as many of `keys` as is cheap, stacked."""
        return jax.vmap(play)(keys)

    def envs_to_play(self, training_envs: int = 1) -> int:
        """How many episodes to evaluate or record at once, where the user has not said."""
        return 64

    def call(self, function: Callable[[Task], Tree]) -> Tree:
        """`function(task)`, with whatever the task needs in order to be stepped."""
        return function(self.task)

    def tidied(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """Episodes' totals by name, as a user should see them."""
        return dict(totals)

    def require_jax(self, purpose: str) -> None:
        """Raise an InputError if the task is not pure JAX, which `purpose` needs."""


def vec_env(task: Task) -> VecEnv:
    return (task._vec_env_class or VecEnv)(task)
