"""Navix's environments as tasks. Its timestep is the state, and tells the two ends apart."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_course.core.settings import unknown
from jaxrl_course.core.types import Key, TimeStep, Tree
from jaxrl_course.envs.adapters.library import Held, LibraryTask, Picture, keywords, raw
from jaxrl_course.envs.spaces import Box, Discrete


class NavixTask(LibraryTask):
    library: ClassVar[str] = "navix"
    _bytes_are_colours: ClassVar[bool] = False

    @classmethod
    def names(cls) -> Sequence[str]:
        return list(cls.need("navix").registry())

    @classmethod
    def defaults(cls, name: str) -> dict[str, Any]:
        """None leaves the choice to the id."""
        taken = keywords(cls.need("navix").Environment.create)
        return dict.fromkeys(name for name in taken if not name.endswith("_space"))

    @classmethod
    def build(cls, name: str, options: dict[str, Any]) -> Any:
        if isinstance(view := options.get("observation_fn"), str):
            module = cls.need("navix.observations")
            views = {k: x for k, x in vars(module).items() if _takes_a_state(x, module)}
            if view not in views:
                raise unknown("observation_fn", view, views)
            options["observation_fn"] = views[view]
        return cls.need("navix").make(name, **options)

    @classmethod
    def adapt(cls, env: Any) -> Self:
        return cls(held=Held(env), max_steps_in_episode=env.max_steps)

    @property
    def action_space(self) -> Discrete:
        return Discrete(len(self.env.action_set))

    @property
    def observation_space(self) -> Box:
        """Only colours are bytes to be scaled. The other views hold small codes."""
        colours = getattr(self.env.observation_fn, "__name__", "").startswith("rgb")
        space = super().observation_space
        return Box(0, 255, space.shape) if colours else space

    @jax.jit
    def reset(self, key: Key) -> tuple[Tree, Tree]:
        timestep = self.env.reset(raw(key))
        return timestep, timestep.observation

    @jax.jit
    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        env = self.env.replace(max_steps=self.max_steps_in_episode)
        # Its `step` resets an episode that has ended. A constant lets the compiler drop that.
        going = state.replace(step_type=jnp.zeros((), jnp.int32))
        after = env.step(going, jnp.asarray(action, state.action.dtype))
        ends = after.is_termination(), after.is_truncation()
        return after, TimeStep(after.observation, after.reward, *ends)

    def pictures(self, states: Sequence[Tree]) -> list[Picture]:
        draw = jax.jit(self.need("navix.observations").rgb)
        return [np.asarray(draw(timestep.state)) for timestep in states]


def _takes_a_state(value: Any, module: Any) -> bool:
    is_its_own = inspect.isfunction(value) and value.__module__ == module.__name__
    return is_its_own and list(inspect.signature(value).parameters) == ["state"]
