"""Proximal policy optimisation (Schulman et al., 2017)."""

import functools
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.agents.agent import Clock, State, with_extra
from jaxrl_course.agents.checks import check_bounded, check_recurrent
from jaxrl_course.agents.neural import loss_and_metrics
from jaxrl_course.agents.on_policy import cost_limit, kl_penalty
from jaxrl_course.agents.on_policy.actor_critic import ActorCritic, RolloutAgent
from jaxrl_course.backends.loops import branch
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, POSITIVE, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Mean, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.modules import Torso
from jaxrl_course.ops.returns import explained_variance, gae, standardize
from jaxrl_course.rollout.minibatches import check_minibatches, scan_minibatches

PerStep = Float[Array, "*batch"]
_OWN_METRICS = ("approx_kl", "explained_variance", "learning_rate", "updates", "multiplier")


class Batch(NamedTuple):
    """Steps to learn from, and what the networks gave when they were taken.

    The leading axes are (time, environment) for a recurrent network, and else one flat axis.
    """

    obs: Tree
    action: Tree
    log_prob: PerStep  # of `action`
    advantage: PerStep
    target: PerStep  # for the value
    value: PerStep
    policy: Float[Array, "*batch outputs"]  # logits, or means and then log standard deviations
    reward: PerStep  # scaled, as the critic learns it
    next_obs: Tree
    terminated: Bool[Array, "*batch"]
    done: Bool[Array, "*batch"]  # terminated or truncated
    info: dict[str, PerStep]
    carries: Tree  # of the actor and the critic; only the first step's are used
    cost_target: PerStep | None = None


class Outputs(NamedTuple):
    """What the networks give for a batch now. Gradients flow through these."""

    log_prob: PerStep
    entropy: PerStep
    value: PerStep
    policy: Float[Array, "*batch outputs"]
    auxiliary: Float[Array, "*batch auxiliary_outputs"]
    params: Tree


class PPO(RolloutAgent):
    """Proximal policy optimisation, for every kind of action. Try it first when steps are cheap.

    Each iteration collects `rollout_length` steps in `num_envs` environments, estimates their
    advantages, and makes `epochs` passes over them with a clipped objective.

    References:
        Schulman et al. (2017), Proximal Policy Optimization Algorithms.
        Schulman et al. (2016), High-Dimensional Continuous Control Using Generalized Advantage
            Estimation.
    """

    epochs: int = setting(4, "Passes over each rollout.", COUNT)
    minibatches: int = setting(4, "Gradient steps in each pass.", POSITIVE)
    clip_range: float = setting(0.2, "How far the probability ratio may leave 1.", POSITIVE)
    value_coef: float = setting(0.5, "Weight of the critic's loss.", NON_NEGATIVE)
    target_kl: float | None = setting(None, "End an iteration's updates past this KL.", POSITIVE)
    recurrent: bool = setting(False, "Give the actor and the critic a GRU.")
    shared_torso: bool = setting(False, "One torso for the actor and the critic.")
    clip_separately: bool = setting(False, "Clip each network's gradient on its own.")
    squash_actions: bool = setting(False, "Bound continuous actions by tanh, not by clipping.")
    auxiliary_outputs: int = setting(0, "More critic outputs, for your own loss.", NON_NEGATIVE)
    cost_limit: float | None = setting(None, "Bound on the mean cost of an episode.", NON_NEGATIVE)
    multiplier_rate: float = setting(0.05, "Step size of the Lagrange multiplier.", POSITIVE)
    kl_coef: float | None = setting(None, "Penalty on KL to the task's reference.", NON_NEGATIVE)
    learning_rate: float = 2e-3

    supports_memory: ClassVar[bool] = True
    _steady: ClassVar[bool] = True

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        policy = self.policy(task, state)
        state, steps, metrics = self._rollout(
            task, state, policy, rollout_key, self.rollout_length, clock
        )
        state, batch, metrics = self.prepare(task, state, steps, metrics)
        state, learned = self.learn(task, state, batch, shuffle_key, clock)
        return self.observe(state, steps), metrics | learned

    def prepare(
        self, task: Task, state: State, steps: Transition, metrics: Metrics
    ) -> tuple[State, Batch, Metrics]:
        """Value the rollout, and estimate each action's advantage."""
        networks, carry = self.networks(task, state.params, state.normalizer), state.extra["carry"]
        values, next_values, next_carry = networks.critic.before_and_after(steps, carry)
        value, next_value = values[..., 0], next_values[..., 0]

        reward = self._rewards(task, state, steps)
        if self.kl_coef is not None:
            state, reward, metrics = kl_penalty.penalize(self, task, state, steps, metrics)
            reward = self._with_bonus(task, state, steps, reward)
        discount = steps.discount(self.gamma)
        advantage = gae(reward, discount, steps.done, value, next_value, self.trace_lambda)

        critic_carry = jax.tree.map(lambda x: jnp.stack([x] * self.rollout_length), carry)
        batch = Batch(
            obs=steps.obs,
            action=steps.action,
            log_prob=networks.actor.head.log_prob(steps.output, steps.action),
            advantage=advantage,
            target=value + advantage,
            value=value,
            policy=steps.output,
            reward=reward,
            next_obs=steps.next_obs,
            terminated=steps.terminated,
            done=steps.done,
            info=steps.info,
            carries=(steps.carry, critic_carry),
        )
        if self.cost_limit is not None:
            state, batch, metrics = cost_limit.charge(
                self, state, batch, values, next_values, metrics
            )
        metrics = metrics | {"explained_variance": explained_variance(value, batch.target)}
        return with_extra(state, carry=next_carry), batch, metrics

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Array, Metrics]:
        """Compute the loss of one minibatch. Override it to change PPO.

        Args:
            outputs: What the networks give for the minibatch now. Gradients flow through these.
            batch: The steps, their advantages and targets, and what the networks gave when they
                acted.

        Returns:
            The number to minimise, and a dictionary of metrics.
        """
        ratio = jnp.exp(outputs.log_prob - batch.log_prob)
        clipped = jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range)
        advantage = standardize(batch.advantage)
        policy_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
        value_loss = 0.5 * ((outputs.value - batch.target) ** 2).mean()
        entropy = outputs.entropy.mean()
        total = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return total, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "clip_fraction": (jnp.abs(ratio - 1) > self.clip_range).mean(),
        }

    def objective(
        self, task: Task, state: State, params: Tree, batch: Batch
    ) -> tuple[Array, Metrics]:
        """`loss` as a function of the parameters."""
        networks = self.networks(task, params, state.normalizer)
        policy, values = networks(batch.obs, take(batch.carries, 0), batch.done)
        head = networks.actor.head
        log_prob, entropy = head.log_prob(policy, batch.action), head.entropy(policy)
        auxiliary = values[..., values.shape[-1] - self.auxiliary_outputs :]
        outputs = Outputs(log_prob, entropy, values[..., 0], policy, auxiliary, params)
        total, metrics = loss_and_metrics(self.loss(outputs, batch), _OWN_METRICS)
        if self.cost_limit is not None:
            total, metrics = cost_limit.add_value_loss(self, values, batch, total, metrics)
        log_ratio = log_prob - batch.log_prob
        return total, metrics | {"approx_kl": (jnp.exp(log_ratio) - 1 - log_ratio).mean()}

    def learn(
        self, task: Task, state: State, batch: Batch, key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        """Descend on shuffled minibatches for some epochs, or until the KL passes its target."""

        def update(carry: Tree, minibatch: Batch) -> tuple[Tree, tuple[Metrics, Array]]:
            (params, moments), going = carry
            objective = functools.partial(self.objective, task, state, batch=minibatch)
            *after, metrics = self.descend(objective, params, moments, clock)
            if self.target_kl is not None:
                going &= ~(metrics["approx_kl"] > self.target_kl)
                after = branch(going, lambda: after, lambda: [params, moments])
            return (after, going), (metrics, going)

        first = ([state.params, state.optimizer], jnp.array(True))
        shuffle = (key, self.epochs, self.minibatches, self.has_memory)
        ((params, moments), _), (metrics, applied) = scan_minibatches(
            update, first, batch, *shuffle, ("obs", "action", "log_prob", "advantage", "target")
        )
        means: Metrics = {k: Mean((x * applied).sum(), applied.sum()) for k, x in metrics.items()}
        if self.target_kl is not None:
            means["updates"] = applied.sum()
        if self.sets_step_size:
            means["learning_rate"] = self.step_size(clock)
        return state._replace(params=params, optimizer=moments), means

    def torso(self) -> nn.Module:
        return Torso(self.hidden, self.activation, self._normalizes_layers, self.recurrent)

    def networks(self, task: Task, params: Tree, normalizer: Tree) -> ActorCritic:
        """The critic gives the value, then the cost's value if limited, then auxiliary outputs."""
        values = 1 + (self.cost_limit is not None) + self.auxiliary_outputs
        kind = {"shared": self.shared_torso, "values": values, "squash": self.squash_actions}
        return ActorCritic.of(self, task, params, normalizer, **kind)

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        critic = self.networks(task, None, None).critic
        carry = critic.initial_carry(self.num_envs, *task._agent_axis)
        if self.kl_coef is not None:
            state = kl_penalty.start(state)
        if self.cost_limit is not None:
            state = cost_limit.start(state)
        return with_extra(state, carry=carry)

    def validate(self) -> None:
        check_recurrent(self)
        super().validate()
        check_minibatches(self.num_envs, self.rollout_length, self.minibatches, self.has_memory)

    def check(self, task: Task) -> None:
        super().check(task)
        if self.squash_actions:
            check_bounded("squash_actions", task)
        if self.kl_coef is not None:
            kl_penalty.check(task)
        if self.cost_limit is not None:
            cost_limit.check(task)
