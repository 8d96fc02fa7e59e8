"""JaxMARL's environments as tasks. Its dictionaries become an axis, and `done` loses the limit."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import unknown
from jaxrl_course.core.types import ACTION_MASK, Key, TimeStep, Tree
from jaxrl_course.envs.adapters.library import (
    Held,
    LibraryTask,
    Picture,
    copy_with,
    keywords,
    outside_in,
    raw,
)
from jaxrl_course.envs.multi_agent import MultiAgentTask
from jaxrl_course.envs.spaces import Box, Discrete

_NEVER = 2**30
# The library's families whose ends are understood here -> how many steps an episode lasts beyond
# `max_steps`, or None where the end is part of the game.
_OVERRUN = {
    "mpe": 1,
    "smax": 1,
    "overcooked": 0,
    "overcooked_v2": 0,
    "hanabi": None,
    "switch_riddle": None,
}
_IDS = ("MPE_", "SMAX", "HeuristicEnemySMAX", "overcooked", "hanabi", "switch_riddle")


class JaxMARLTask(LibraryTask, MultiAgentTask):
    """Each agent sees its own `obs`, padded to the longest, and which `agent` it is."""

    library: ClassVar[str] = "jaxmarl"

    @classmethod
    def names(cls) -> Sequence[str]:
        return [name for name in cls.need("jaxmarl").registered_envs if name.startswith(_IDS)]

    @classmethod
    @functools.cache
    def defaults(cls, name: str) -> dict[str, Any]:
        """None leaves the choice to the library."""
        with jax.ensure_compile_time_eval():
            layers = outside_in(cls.build(name, {}))
        taken = [option for layer in layers for option in keywords(type(layer).__init__)]
        return dict.fromkeys(option for option in taken if option != "max_steps")

    @classmethod
    def build(cls, name: str, options: dict[str, Any]) -> Any:
        named = {}
        if name == "overcooked":
            named["layout"] = cls.need("jaxmarl.environments.overcooked").overcooked_layouts
        if "SMAX" in name:
            named["scenario"] = cls.need("jaxmarl.environments.smax.smax_env").MAP_NAME_TO_SCENARIO
        for option in named.keys() & options.keys():
            if options[option] not in named[option]:
                raise unknown(option, options[option], named[option])
            options[option] = named[option][options[option]]
        return cls.need("jaxmarl").make(name, **options)

    @classmethod
    def adapt(cls, env: Any) -> Self:
        if not isinstance(env, cls.need("jaxmarl.environments").MultiAgentEnv):
            raise InputError(f"{type(env).__name__} wraps an environment: pass that one instead.")
        overrun = _overrun(env)
        return cls.of(env, None if overrun is None else env.max_steps + overrun)

    @property
    def agents(self) -> int:
        return len(self.env.agents)

    @property
    def action_space(self) -> Discrete | Box:
        """The largest of the agents' spaces. A mask keeps each to its own."""
        spaces = [self.env.action_space(agent) for agent in self.env.agents]
        if all(hasattr(space, "n") for space in spaces):
            return Discrete(max(int(space.n) for space in spaces))
        boxes = {Box(x.low, x.high, x.shape) if hasattr(x, "low") else None for x in spaces}
        if len(boxes) > 1 or not (box := boxes.pop()):
            raise InputError("Its agents must each have one discrete action, or the same box.")
        return box

    @property
    def observation_space(self) -> Tree:
        return super().observation_space | {"agent": Discrete(self.agents)}

    @jax.jit
    def reset(self, key: Key) -> tuple[Tree, Tree]:
        obs, state = _with_limit(self.held, self.max_steps_in_episode).reset(raw(key))
        return state, self._observe(obs, state)

    @jax.jit
    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        given = raw(key), state, dict(zip(self.env.agents, action, strict=True))
        env = _with_limit(self.held, self.max_steps_in_episode)
        obs, state, rewards, dones, _ = env.step_env(*given)
        # Only this flag of the second step is used, and the compiler drops the rest of it.
        terminated = _with_limit(self.held, _NEVER).step_env(*given)[3]["__all__"]
        reward = jnp.stack([jnp.reshape(rewards[agent], ()) for agent in env.agents])
        truncated = dones["__all__"] & ~terminated
        return state, TimeStep(self._observe(obs, state), reward, terminated, truncated)

    def pictures(self, states: Sequence[Tree]) -> list[Picture]:
        raise InputError(f"{self.name} cannot be drawn here: JaxMARL has its own visualisers.")

    def _observe(self, obs: Mapping[str, Array], state: Tree) -> dict[str, Array]:
        agents = self.env.agents
        seen = {"obs": _stacked([obs[agent] for agent in agents]), "agent": jnp.arange(len(agents))}
        if not isinstance(self.action_space, Discrete):
            return seen
        sizes = [int(self.env.action_space(agent).n) for agent in agents]
        if _family(self.env) in ("smax", "hanabi"):
            smax = _family(self.env) == "smax"
            masks = (self.env.get_avail_actions if smax else self.env.get_legal_moves)(state)
            return seen | {ACTION_MASK: _stacked([masks[agent] for agent in agents]) > 0}
        if len(set(sizes)) > 1:
            return seen | {ACTION_MASK: jnp.arange(max(sizes)) < jnp.array(sizes)[:, None]}
        return seen


def _family(env: Any) -> str:
    """The folder of the library that holds its class, or the nearest base of a user's class."""
    for kind in type(env).__mro__:
        folder = kind.__module__.removeprefix("jaxmarl.environments.").partition(".")[0]
        if kind.__module__.startswith("jaxmarl.") and folder in _OVERRUN:
            return folder
    raise InputError(
        f"{type(env).__name__} is not of {', '.join(_OVERRUN)}, so its time limit cannot be told "
        "from a termination. Wrap it in an rl.MultiAgentTask."
    )


def _overrun(env: Any) -> int | None:
    return _OVERRUN[_family(env)]


@functools.lru_cache(maxsize=32)
def _with_limit(held: Held, steps: int) -> Any:
    """A copy whose episodes last `steps`. It is kept, since the library compiles for each copy."""
    overrun = _overrun(held.env)
    return held.env if overrun is None else copy_with(held.env, max_steps=steps - overrun)


def _stacked(arrays: list[Array]) -> Array:
    """One array, in which zeros lengthen the shorter ones."""
    shape = np.max([jnp.shape(x) for x in arrays], axis=0)
    return jnp.stack([jnp.pad(x, [(0, n) for n in shape - x.shape]).astype(float) for x in arrays])
