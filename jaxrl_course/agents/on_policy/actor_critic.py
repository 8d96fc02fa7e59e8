"""What the on-policy actor-critic methods share."""

from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import State
from jaxrl_course.agents.neural import OnlineAgent
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, POSITIVE, UNIT, setting
from jaxrl_course.core.types import Key, Transition, Tree
from jaxrl_course.envs.joint_spaces import EVERY_SPACE
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.network import Neural
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops.returns import gae


def entropy_coef(default: float) -> Any:
    return setting(default, "Weight of the entropy bonus.", NON_NEGATIVE)


def value_coef() -> Any:
    return setting(0.5, "Weight of the critic's loss.", NON_NEGATIVE)


def clip_range() -> Any:
    return setting(0.2, "How far the probability ratio may leave 1.", POSITIVE)


def rollout_length(default: int) -> Any:
    return setting(default, "Steps in each environment for one iteration.", POSITIVE)


def trace_lambda(default: float) -> Any:
    return setting(default, "0 bootstraps after one step; 1 sums the whole rollout.", UNIT)


def epochs(default: int) -> Any:
    return setting(default, "Passes over each rollout.", COUNT)


def minibatches(default: int) -> Any:
    return setting(default, "Gradient steps in each pass.", POSITIVE)


class TwoNetworks(OnlineAgent):
    """Separate networks for a stochastic policy and its state values."""

    normalize_rewards: bool = True

    action_spaces: ClassVar[tuple[type, ...]] = EVERY_SPACE

    def actor(self, task: Task, params: Tree, state: State) -> Any:
        return self.stochastic(task, params["actor"], state.normalizer)

    def critic(self, task: Task, params: Tree, state: State) -> Neural:
        return self.build(task, params["critic"], state.normalizer, outputs=self.value_outputs)

    @property
    def value_outputs(self) -> int:
        return 1

    def policy(self, task: Task, state: State) -> Policy:
        return self.actor(task, state.params, state)

    def init(self, task: Task, key: Key) -> State:
        actor_key, critic_key, lane_key = jax.random.split(key, 3)
        blank = State({"actor": None, "critic": None})
        params = {
            "actor": self.actor(task, blank.params, blank).network.init(actor_key),
            "critic": self.critic(task, blank.params, blank).init(critic_key),
        }
        return self.start(task, params, lane_key)


class ActorCritic(TwoNetworks):
    """Learns from fixed-length rollouts, with generalised advantage estimates."""

    rollout_length: int = rollout_length(64)
    trace_lambda: float = trace_lambda(0.95)
    max_grad_norm: float | None = 0.5

    def steps_per_iteration(self, task: Task) -> int:
        return self.num_envs * self.rollout_length

    def advantages(
        self, steps: Transition, reward: Array, value: Array, next_value: Array
    ) -> Float[Array, "T B"]:
        discount = steps.discount(self.gamma)
        return gae(reward, discount, steps.done, value, next_value, self.trace_lambda)
