"""The running size of the return, by which rewards are divided."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.agents.agent import State, with_extra
from jaxrl_course.core.types import Scalar
from jaxrl_course.ops.moments import Moments
from jaxrl_course.ops.returns import discounted_sum


class RewardScaler(NamedTuple):
    moments: Moments  # of the discounted sum of past rewards
    running: Float[Array, "B"]

    @staticmethod
    def start(*shape: int) -> "RewardScaler":
        return RewardScaler(Moments.empty(), jnp.zeros(shape))

    def update(
        self, reward: Float[Array, "T B"], done: Bool[Array, "T B"], gamma: Scalar
    ) -> "RewardScaler":
        keep = gamma * ~done
        past = discounted_sum(reward.at[0].add(self.running)[::-1], jnp.roll(keep, 1, 0)[::-1])
        return RewardScaler(self.moments.update(past), past[0] * keep[-1])


def without_running_returns(state: State) -> State:
    """For new episodes. Every scaler keeps its statistics, and begins its sums again."""

    def is_scaler(x: Any) -> bool:
        return isinstance(x, RewardScaler)

    def restarted(x: Any) -> Any:
        return x._replace(running=jnp.zeros_like(x.running)) if is_scaler(x) else x

    return jax.tree.map(restarted, state, is_leaf=is_scaler)


def scale_apart(
    agent: Any, state: State, name: str, signal: Float[Array, "T B"], done: Bool[Array, "T B"]
) -> tuple[State, Float[Array, "T B"]]:
    """Scale `signal` as `agent` scales rewards, but by its own statistics, `state.extra[name]`."""
    scaler = state.extra[name]
    if scaler is not None:
        scaler = scaler.update(signal, done, agent.gamma)
    scaled = agent.scaled(state._replace(reward_scaler=scaler), signal)
    return with_extra(state, **{name: scaler}), scaled
