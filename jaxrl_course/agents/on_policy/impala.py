"""IMPALA's actor-critic, which corrects for a stale policy by V-trace (Espeholt et al., 2018)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State, with_extra
from jaxrl_course.agents.on_policy.actor_critic import RolloutAgent, weighted_loss
from jaxrl_course.core.settings import NON_NEGATIVE, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.ops.returns import vtrace
from jaxrl_course.policies.policy import Policy


class IMPALA(RolloutAgent):
    """An actor-critic whose actors use an old policy, as asynchronous workers do.

    V-trace corrects its targets for that lag.

    References:
        Espeholt et al. (2018), IMPALA: Scalable Distributed Deep-RL with Importance Weighted
            Actor-Learner Architectures.
    """

    policy_lag: int = setting(1, "Updates by which the acting policy is behind.", NON_NEGATIVE)
    vtrace: bool = setting(True, "Correct for the lag with V-trace.")
    value_coef: float = setting(0.5, "Weight of the critic's loss.", NON_NEGATIVE)
    shared_torso: bool = setting(False, "One torso for the actor and the critic.")
    clip_separately: bool = setting(False, "Clip each network's gradient on its own.")
    rollout_length: int = 16
    trace_lambda: float = 1.0
    layer_norm: bool = True
    learning_rate: float = 2e-3
    entropy_coef: float = 0.002  # Its advantages are not standardised, and are usually small.

    _steady: ClassVar[bool] = True
    _copies: ClassVar[dict[str, str]] = {
        "extra.actors.0": "params.actor",
        "extra.actors.1": "normalizer",
    }

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        state, behaviour = self.stale_policy(task, state, clock)
        state, steps, metrics = self._rollout(
            task, state, behaviour, key, self.rollout_length, clock
        )
        state, learned = self.learn(task, state, steps, clock)
        return self.observe(state, steps), metrics | learned

    def stale_policy(self, task: Task, state: State, clock: Clock) -> tuple[State, Policy]:
        """Add today's actor to the ring of past ones, and take the oldest from it."""
        size, today = self.policy_lag + 1, (state.params["actor"], state.normalizer)
        newest, oldest = clock.iteration % size, (clock.iteration + 1) % size
        ring = jax.tree.map(lambda x, y: x.at[newest].set(y), state.extra["actors"], today)
        params, normalizer = take(ring, oldest)
        behaviour = self.networks(task, state.params | {"actor": params}, normalizer).actor
        return with_extra(state, actors=ring), behaviour

    def learn(
        self, task: Task, state: State, steps: Transition, clock: Clock
    ) -> tuple[State, Metrics]:
        before = self.networks(task, state.params, state.normalizer)
        reward, discount = self._rewards(task, state, steps), steps.discount(self.gamma)
        next_value, head = before.value(steps.next_obs), before.actor.head
        behaviour_log_prob = head.log_prob(steps.output, steps.action)

        def loss(params: Tree) -> tuple[Array, Metrics]:
            output, values = self.networks(task, params, state.normalizer)(steps.obs)
            log_prob = head.log_prob(output, steps.action)
            value, log_ratio = jax.lax.stop_gradient(
                (values[..., 0], log_prob - behaviour_log_prob)
            )
            ratio = jnp.exp(log_ratio) if self.vtrace else jnp.ones_like(log_ratio)
            advantage = vtrace(
                reward, discount, steps.done, value, next_value, ratio, self.trace_lambda
            )
            # Not centred: off-policy, a constant with no importance ratio would bias the gradient.
            score = log_prob * advantage
            return weighted_loss(
                self, score, values[..., 0], value + advantage, head.entropy(output)
            )

        params, moments, metrics = self.descend(loss, state.params, state.optimizer, clock)
        return state._replace(params=params, optimizer=moments), metrics

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        today = (state.params["actor"], state.normalizer)
        ring = jax.tree.map(lambda x: jnp.stack([x] * (self.policy_lag + 1)), today)
        return with_extra(state, actors=ring)
