"""Advantage actor-critic (Mnih et al., 2016)."""

from typing import ClassVar

import jax
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.on_policy.actor_critic import RolloutAgent, weighted_loss
from jaxrl_course.core.settings import NON_NEGATIVE, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.ops.returns import gae, standardize


class A2C(RolloutAgent):
    """Advantage actor-critic: collect a short rollout, and take one gradient step on it.

    It is the simplest deep actor-critic. PPO usually learns more from the same steps.

    References:
        Mnih et al. (2016), Asynchronous Methods for Deep Reinforcement Learning.
    """

    # With one step on each rollout, the critic lags, and a softmax soon saturates. So it trusts the
    # critic little within a rollout, and keeps more entropy than PPO does.
    rollout_length: int = 16
    layer_norm: bool = True
    learning_rate: float = 1e-3
    entropy_coef: float = 0.05
    trace_lambda: float = 1.0
    value_coef: float = setting(0.5, "Weight of the critic's loss.", NON_NEGATIVE)
    shared_torso: bool = setting(False, "One torso for the actor and the critic.")
    clip_separately: bool = setting(False, "Clip each network's gradient on its own.")

    _steady: ClassVar[bool] = True

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        before = self.networks(task, state.params, state.normalizer)
        state, steps, metrics = self._rollout(
            task, state, before.actor, key, self.rollout_length, clock
        )
        reward, discount = self._rewards(task, state, steps), steps.discount(self.gamma)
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
