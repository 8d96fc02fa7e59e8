"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.neural import check_recurrent
from jaxrl_course.agents.on_policy import cost_limit
from jaxrl_course.agents.on_policy.actor_critic import (
    ActorCritic,
    clip_range,
    entropy_coef,
    epochs,
    minibatches,
    value_coef,
)
from jaxrl_course.agents.reward_scaler import RewardScaler
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import NON_NEGATIVE, POSITIVE, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import COST, REFERENCE_LOGITS, Key, Mean, Metrics, Tree
from jaxrl_course.envs.task import Task, step_shapes
from jaxrl_course.networks.modules import Torso
from jaxrl_course.ops import losses
from jaxrl_course.ops.returns import explained_variance, standardize
from jaxrl_course.rollout.minibatches import check_minibatches, scan_minibatches


class Sample(NamedTuple):
    """Steps to learn from: (time, lane) for a recurrent network, else flat."""

    obs: Tree
    action: Array
    log_prob: Float[Array, "*batch"]
    advantage: Float[Array, "*batch"]
    target: Float[Array, "*batch values"]  # of the reward and, if constrained, the cost
    done: Bool[Array, "*batch"]
    carries: Tree  # of the actor and the critic; only the first step's are used


class PPO(ActorCritic):
    """Proximal policy optimisation, for discrete and continuous actions."""

    epochs: int = epochs(4)
    minibatches: int = minibatches(4)
    clip_range: float = clip_range()
    entropy_coef: float = entropy_coef(0.01)
    value_coef: float = value_coef()
    target_kl: float | None = setting(None, "End an iteration's updates past this KL.", POSITIVE)
    recurrent: bool = setting(False, "Give the actor and the critic a GRU.")
    cost_limit: float | None = setting(None, "Bound on the mean cost of an episode.", NON_NEGATIVE)
    multiplier_rate: float = setting(0.05, "Step size of the Lagrange multiplier.", POSITIVE)
    kl_coef: float | None = setting(None, "Penalty on KL to the task's reference.", NON_NEGATIVE)
    learning_rate: float = 2e-3

    supports_memory: ClassVar[bool] = True

    def validate(self) -> None:
        check_recurrent(self, self.recurrent)
        check_minibatches(self.num_envs, self.rollout_length, self.minibatches, self.has_memory)

    def check(self, task: Task) -> None:
        super().check(task)
        _, step = step_shapes(task)
        if self.cost_limit is not None and COST not in (step.info or {}):
            raise InputError(f"cost_limit is set, but {task.name} reports no info['cost'].")
        has_reference = isinstance(step.obs, dict) and REFERENCE_LOGITS in step.obs
        if self.kl_coef is not None and not has_reference:
            raise InputError(f"kl_coef is set, but {task.name} shows no obs['reference_logits'].")

    def torso(self) -> nn.Module:
        return Torso(self.hidden, self.activation, recurrent=self.recurrent)

    @property
    def value_outputs(self) -> int:
        return 1 if self.cost_limit is None else 2

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        extra = {"carry": self.critic(task, state.params, state).initial_carry(self.num_envs)}
        if self.cost_limit is not None:
            extra |= {
                "multiplier": cost_limit.Multiplier.start(),
                "cost_scaler": state.reward_scaler,
            }
        return state._replace(extra=extra)

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        policy, scaler = self.policy(task, state), state.reward_scaler
        state, steps, metrics = self.collect(task, state, policy, rollout_key, self.rollout_length)
        log_prob = policy.head.log_prob(steps.output, steps.action)

        reward = steps.reward
        if self.kl_coef is not None:
            reference = policy._constrain(jnp.zeros_like(steps.output), steps.obs)
            log_ratio = log_prob - policy.head.log_prob(reference, steps.action)
            reward -= self.kl_coef * log_ratio
            metrics["reference_kl"] = log_ratio.mean()
        reward, scaler = self.rescale(reward, steps.done, scaler)
        state = state._replace(reward_scaler=scaler)

        critic, first_carry = self.critic(task, state.params, state), state.extra["carry"]
        value, next_value, carry = critic.before_and_after(steps, first_carry)
        extra = {**state.extra, "carry": carry}
        advantage = self.advantages(steps, reward, value[..., 0], next_value[..., 0])
        target = value + advantage[..., None]
        if self.cost_limit is not None:
            cost, extra["cost_scaler"] = self.rescale(
                steps.info[COST], steps.done, extra["cost_scaler"]
            )
            cost_advantage = self.advantages(steps, cost, value[..., 1], next_value[..., 1])
            target = value + jnp.stack([advantage, cost_advantage], -1)
            multiplier = extra["multiplier"].update(
                metrics[COST], self.cost_limit, self.multiplier_rate
            )
            advantage -= multiplier.value * cost_advantage
            extra["multiplier"], metrics["multiplier"] = multiplier, multiplier.value

        critic_carry = jax.tree.map(lambda x: jnp.stack([x] * self.rollout_length), first_carry)
        carries = (steps.carry, critic_carry)
        data = Sample(steps.obs, steps.action, log_prob, advantage, target, steps.done, carries)
        state, learned = self.learn(task, state._replace(extra=extra), data, shuffle_key, clock)
        metrics["explained_variance"] = explained_variance(value[..., 0], target[..., 0])
        metrics["learning_rate"] = self.step_size(clock)
        return self.observe(state, steps), {**metrics, **learned}

    def rescale(
        self, signal: Float[Array, "T B"], done: Bool[Array, "T B"], scaler: RewardScaler | None
    ) -> tuple[Float[Array, "T B"], RewardScaler | None]:
        """A penalised reward or a cost in units of its own size, and the updated scaler."""
        if scaler is not None:
            scaler = scaler.update(signal, done, self.gamma)
        return self.scaled(State(None, reward_scaler=scaler), signal), scaler

    def learn(
        self, task: Task, state: State, data: Sample, key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        def update(carry: Tree, sample: Sample) -> tuple[Tree, tuple[Metrics, Any]]:
            before, going = carry
            params, moments, metrics = self.descend(
                lambda params: self.loss(task, state, params, sample), before[0], before[1], clock
            )
            if self.target_kl is None:
                return ((params, moments), going), (metrics, going)
            still = going & ~(metrics["approx_kl"] > self.target_kl)
            after = jax.lax.cond(still, lambda: (params, moments), lambda: before)
            return (after, still), (metrics, still)

        first = ((state.params, state.optimizer), jnp.array(True))
        ((params, moments), _), (metrics, applied) = scan_minibatches(
            update, first, data, key, self.epochs, self.minibatches, self.has_memory
        )
        means: Metrics = {
            name: Mean((x * applied).sum(), applied.sum()) for name, x in metrics.items()
        }
        if self.target_kl is not None:
            means["updates"] = applied.sum()
        return state._replace(params=params, optimizer=moments), means

    def loss(self, task: Task, state: State, params: Tree, sample: Sample) -> tuple[Array, Metrics]:
        actor, critic = self.actor(task, params, state), self.critic(task, params, state)
        actor_carry, critic_carry = take(sample.carries, 0)
        output = actor._constrain(
            actor.network.unroll(sample.obs, actor_carry, sample.done)[0], sample.obs
        )
        value, _ = critic.unroll(sample.obs, critic_carry, sample.done)

        log_ratio = actor.head.log_prob(output, sample.action) - sample.log_prob
        ratio, advantage = jnp.exp(log_ratio), standardize(sample.advantage)
        terms = {
            "policy_loss": -losses.clipped_objective(ratio, advantage, self.clip_range),
            "value_loss": 0.5 * ((value - sample.target) ** 2).sum(-1),
            "entropy": actor.head.entropy(output),
            "approx_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": jnp.abs(ratio - 1) > self.clip_range,
        }
        mean = jax.tree.map(jnp.mean, terms)
        total = mean["policy_loss"] + self.value_coef * mean["value_loss"]
        return total - self.entropy_coef * mean["entropy"], mean
