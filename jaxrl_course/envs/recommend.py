"""A contextual bandit: which item to show each visitor."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from jaxrl_course.backends import kernels, random
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, numbers, setting
from jaxrl_course.core.types import Key, TimeStep
from jaxrl_course.envs.spaces import Box, Discrete
from jaxrl_course.envs.task import Task


class Visit(NamedTuple):
    taste: Float[Array, "topics"]
    chances: Float[Array, "items"]  # of a click; hidden


class Recommend(Task):
    """One synthetic visitor is one episode. The agent sees their taste, and a click pays 1.

    A taste is a vector of length 1. The chance of a click is linear in it: an item's row of
    `appeal` has a weight for each topic, and then its chance with the average visitor. Each run
    draws its own, unless it is given. A step reports its `regret`, and if it chose the `best_arm`.
    """

    items: int = setting(10, "Number of items; `appeal` overrides it.", COUNT)
    topics: int = setting(5, "Length of a taste; `appeal` overrides it.", COUNT)
    appeal: Any = None
    max_steps_in_episode: int = 1

    def validate(self) -> None:
        if self.appeal is None or isinstance(self.appeal, Tracer):
            return
        appeal = numbers("appeal", self.appeal, np.float32)
        if appeal.ndim != 2 or appeal.shape[1] < 2 or not np.isfinite(appeal).all():
            raise InputError(
                f"appeal must be finite, of shape (items, topics + 1), got shape {appeal.shape}."
            )
        vars(self).update(appeal=appeal, items=len(appeal), topics=appeal.shape[1] - 1)

    @property
    def name(self) -> str:
        return "Recommend-v0"

    @property
    def observation_space(self) -> Box:
        return Box(-1.0, 1.0, (self.topics,))

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.items)

    def for_run(self, key: Key) -> Self:
        return self.replace(appeal=self._appeal(key))

    def reset(self, key: Key) -> tuple[Visit, Float[Array, "topics"]]:
        taste_key, appeal_key = random.fan_out(key, (2,))
        taste, appeal = _directions(taste_key, (self.topics,)), self._appeal(appeal_key)
        chances = (appeal * jnp.append(taste, 1.0)).sum(-1)
        return Visit(taste, jnp.clip(chances, 0.0, 1.0)), taste

    def step(self, state: Visit, action: Array, key: Key) -> tuple[Visit, TimeStep]:
        chance, best = kernels.pick(state.chances, action), kernels.maximum(state.chances)
        info = {"regret": best - chance, "best_arm": chance == best}
        return state, TimeStep(state.taste, random.uniform(key, ()) < chance, True, info=info)

    def _appeal(self, key: Key) -> Float[Array, "items topics+1"]:
        if self.appeal is not None:
            return self.appeal
        topic_key, average_key = jax.random.split(key)
        average = jax.random.uniform(average_key, (self.items, 1), minval=0.35, maxval=0.65)
        return jnp.hstack([0.35 * _directions(topic_key, (self.items, self.topics)), average])


def _directions(key: Key, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    x = random.normal(key, shape)
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
