"""The running size of the return, by which rewards are divided."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.core.types import Scalar
from jaxrl_course.ops.moments import Moments
from jaxrl_course.ops.returns import discounted_sum


class RewardScaler(NamedTuple):
    moments: Moments  # of the discounted sum of past rewards
    running: Float[Array, "B"]

    @staticmethod
    def start(lanes: int) -> "RewardScaler":
        return RewardScaler(Moments.empty(), jnp.zeros(lanes))

    def update(
        self, reward: Float[Array, "T B"], done: Bool[Array, "T B"], gamma: Scalar
    ) -> "RewardScaler":
        keep = gamma * ~done
        past = discounted_sum(reward.at[0].add(self.running)[::-1], jnp.roll(keep, 1, 0)[::-1])
        return RewardScaler(self.moments.update(past), past[0] * keep[-1])
