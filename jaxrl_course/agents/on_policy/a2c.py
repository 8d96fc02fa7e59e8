"""Advantage actor-critic (Mnih et al., 2016)."""

from typing import ClassVar

import jax
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.checks import check_privileged, check_shared_torso
from jaxrl_course.agents.neural import OnlineAgent
from jaxrl_course.agents.on_policy.actor_critic import ActorCritic, first_state, weighted_loss
from jaxrl_course.core.settings import NAMES, NON_NEGATIVE, POSITIVE, UNIT, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.joint_spaces import EVERY_SPACE
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops.returns import gae, standardize


class A2C(OnlineAgent):
    """One policy-gradient step for each rollout."""

    rollout_length: int = setting(16, "Steps in each environment for one iteration.", POSITIVE)
    trace_lambda: float = setting(
        0.95, "0 bootstraps after one step; 1 sums the whole rollout.", UNIT
    )
    entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", NON_NEGATIVE)
    value_coef: float = setting(0.5, "Weight of the critic's loss.", NON_NEGATIVE)
    shared_torso: bool = setting(False, "One torso for the actor and the critic.")
    clip_separately: bool = setting(False, "Clip each network's gradient on its own.")
    privileged: tuple[str, ...] = setting((), "Entries of obs that only the critic sees.", NAMES)
    learning_rate: float = 3e-3
    max_grad_norm: float | None = 0.5
    normalize_rewards: bool = True

    action_spaces: ClassVar[tuple[type, ...]] = EVERY_SPACE
    _steady: ClassVar[bool] = True

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        before = self.networks(task, state.params, state.normalizer)
        state, steps, metrics = self._rollout(task, state, before.actor, key, self.rollout_length)
        reward, discount = self.scaled(state, steps.reward), steps.discount(self.gamma)
        next_value, head = before.value(steps.next_obs), before.actor.head

        def loss(params: Tree) -> tuple[Array, Metrics]:
            output, values = self.networks(task, params, state.normalizer)(steps.obs)
            value = jax.lax.stop_gradient(values[..., 0])
            advantage = gae(reward, discount, steps.done, value, next_value, self.trace_lambda)
            score = head.log_prob(output, steps.action) * standardize(advantage)
            return weighted_loss(
                self, score, values[..., 0], value + advantage, head.entropy(output)
            )

        params, moments, learned = self.descend(loss, state.params, state.optimizer, clock)
        state = state._replace(params=params, optimizer=moments)
        return self.observe(state, steps), metrics | learned

    def networks(self, task: Task, params: Tree, normalizer: Tree) -> ActorCritic:
        return ActorCritic.of(self, task, params, normalizer, shared=self.shared_torso)

    def policy(self, task: Task, state: State) -> Policy:
        return self.networks(task, state.params, state.normalizer).actor

    def init(self, task: Task, key: Key) -> State:
        return first_state(self, task, key)

    def steps_per_iteration(self, task: Task) -> int:
        return self.num_envs * self.rollout_length

    def validate(self) -> None:
        check_shared_torso(self)

    def check(self, task: Task) -> None:
        super().check(task)
        check_privileged(self.privileged, task)
