"""Advantage actor-critic (Mnih et al., 2016), and IMPALA's V-trace form (Espeholt et al., 2018)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.on_policy.actor_critic import ActorCritic, entropy_coef, value_coef
from jaxrl_course.core.settings import NON_NEGATIVE, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.ops import returns
from jaxrl_course.ops.returns import explained_variance, standardize

PerStep = Float[Array, "T B"]


class A2C(ActorCritic):
    """One policy-gradient step for each rollout."""

    entropy_coef: float = entropy_coef(0.01)
    value_coef: float = value_coef()
    rollout_length: int = 16
    learning_rate: float = 3e-3

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        return self.learn_from(self.policy(task, state), task, state, key, clock)

    def learn_from(
        self, behaviour: Tree, task: Task, state: State, key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        state, steps, metrics = self.collect(task, state, behaviour, key, self.rollout_length)
        reward = self.scaled(state, steps.reward)
        next_value = self.critic(task, state.params, state)(steps.next_obs)[0][..., 0]
        behaviour_log_prob = behaviour.head.log_prob(steps.output, steps.action)

        def loss(params: Tree) -> tuple[Array, Metrics]:
            actor = self.actor(task, params, state)
            output, _ = actor.outputs(steps.obs)
            log_prob = actor.head.log_prob(output, steps.action)
            value = self.critic(task, params, state)(steps.obs)[0][..., 0]
            old_value, log_ratio = jax.lax.stop_gradient((value, log_prob - behaviour_log_prob))
            advantage = self.weigh(steps, reward, old_value, next_value, jnp.exp(log_ratio))
            terms = {
                "policy_loss": -(log_prob * self.policy_weight(advantage)).mean(),
                "value_loss": 0.5 * ((value - old_value - advantage) ** 2).mean(),
                "entropy": actor.head.entropy(output).mean(),
                "explained_variance": explained_variance(old_value, old_value + advantage),
            }
            total = terms["policy_loss"] + self.value_coef * terms["value_loss"]
            return total - self.entropy_coef * terms["entropy"], terms

        params, moments, terms = self.descend(loss, state.params, state.optimizer, clock)
        return self.observe(
            state._replace(params=params, optimizer=moments), steps
        ), metrics | terms

    def weigh(
        self,
        steps: Transition,
        reward: PerStep,
        value: PerStep,
        next_value: PerStep,
        ratio: PerStep,
    ) -> PerStep:
        """The advantages, given each action's probability now over its probability when taken."""
        return self.advantages(steps, reward, value, next_value)

    def policy_weight(self, advantage: PerStep) -> PerStep:
        return standardize(advantage)


class IMPALA(A2C):
    """A2C whose actors use an old policy, as asynchronous workers do."""

    policy_lag: int = setting(1, "Updates by which the acting policy is behind.", NON_NEGATIVE)
    vtrace: bool = setting(True, "Correct for the lag with V-trace.")
    trace_lambda: float = 1.0

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        actor = (state.params["actor"], state.normalizer)
        return state._replace(
            extra=jax.tree.map(lambda x: jnp.stack([x] * (self.policy_lag + 1)), actor)
        )

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        size, actor = self.policy_lag + 1, (state.params["actor"], state.normalizer)
        ring = jax.tree.map(
            lambda old, x: old.at[clock.iteration % size].set(x), state.extra, actor
        )
        params, normalizer = take(ring, (clock.iteration + 1) % size)
        behaviour = self.actor(task, {"actor": params}, state._replace(normalizer=normalizer))
        return self.learn_from(behaviour, task, state._replace(extra=ring), key, clock)

    def weigh(
        self,
        steps: Transition,
        reward: PerStep,
        value: PerStep,
        next_value: PerStep,
        ratio: PerStep,
    ) -> PerStep:
        discount, ratio = steps.discount(self.gamma), ratio if self.vtrace else jnp.ones_like(ratio)
        return returns.vtrace(
            reward, discount, steps.done, value, next_value, ratio, self.trace_lambda
        )

    def policy_weight(self, advantage: PerStep) -> PerStep:
        """Not centred: off-policy, a constant with no importance ratio would bias the gradient."""
        return advantage
