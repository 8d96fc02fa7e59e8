"""Bit flipping, the task on which hindsight replay was introduced (Andrychowicz et al., 2017)."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.core.settings import Rule, checked, setting
from jaxrl_course.core.types import ACHIEVED_GOAL, DESIRED_GOAL, Key, TimeStep, Tree
from jaxrl_course.envs.spaces import Box, Discrete
from jaxrl_course.envs.success import AT_THE_END
from jaxrl_course.envs.task import Task

Bits = Float[Array, "*batch bits"]
_BITS = Rule(lambda n: 1 <= n <= 10_000, "between 1 and 10,000")


class BitFlip(Task):
    """Turn a random string of bits into another, by flipping one bit on each step.

    The step that reaches the goal pays 0 and ends the episode. Every other pays -1. With 15 bits,
    random actions reach it in about one episode of 2,000. The time limit is the number of bits.
    """

    bits: int = setting(15, "The length of the string.", _BITS)
    max_steps_in_episode: int = 0  # the number of bits

    name = "BitFlip-v0"  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        if self.max_steps_in_episode == 0:
            vars(self)["max_steps_in_episode"] = checked("bits", self.bits, "int", _BITS)
        super().__post_init__()

    def _replace(self, changes: Mapping[str, Any]) -> Self:
        follows = self.max_steps_in_episode == self.bits
        return super()._replace({"max_steps_in_episode": 0, **changes} if follows else changes)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.bits)

    @property
    def observation_space(self) -> Tree:
        return _observation(Box(0.0, 1.0, (self.bits,)), Box(0.0, 1.0, (self.bits,)))

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        bits_key, other_key = jax.random.split(key)
        string, goal = jax.random.bernoulli(bits_key, shape=(2, self.bits)).astype(float)
        other = _flipped(goal, jax.random.randint(other_key, (), 0, self.bits))
        goal = jnp.where(self.compute_terminated(string, goal), other, goal)
        return (string, goal), _observation(string, goal)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        string, goal = _flipped(state[0], action), state[1]
        reward, reached = self.compute_reward(string, goal), self.compute_terminated(string, goal)
        seen = TimeStep(_observation(string, goal), reward, reached, info={AT_THE_END: reached})
        return (string, goal), seen

    def compute_reward(self, achieved_goal: Bits, desired_goal: Bits) -> Float[Array, "*batch"]:
        return self.compute_terminated(achieved_goal, desired_goal) - 1.0

    def compute_terminated(self, achieved_goal: Bits, desired_goal: Bits) -> Bool[Array, "*batch"]:
        return (jnp.asarray(achieved_goal) == jnp.asarray(desired_goal)).all(-1)


def _flipped(string: Bits, place: Array) -> Bits:
    return jnp.where(jnp.arange(len(string)) == place, 1 - string, string)


def _observation(string: Any, goal: Any) -> dict[str, Any]:
    return {"observation": string, ACHIEVED_GOAL: string, DESIRED_GOAL: goal}
