"""Behaviour cloning, CQL and IQL. For all three, `steps` counts gradient updates."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.neural import NeuralAgent, gamma, normalize_observations, reward_scale
from jaxrl_course.agents.off_policy.critics import init_critics, q_values
from jaxrl_course.agents.off_policy.sac import soft_policy, soft_state_value, taken_values
from jaxrl_course.agents.off_policy.updates import batch_size, check_bounded, tau
from jaxrl_course.backends import random
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, POSITIVE, UNIT, Rule, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.inputs import Inputs, update_normalizer
from jaxrl_course.networks.policy import Policy, masked
from jaxrl_course.ops.losses import masked_mean, polyak
from jaxrl_course.ops.returns import td_target
from jaxrl_course.rollout.replay import Batch
from jaxrl_course.storage.dataset import Dataset, check_fits

_DATASET = Rule(lambda x: x is None or isinstance(x, Dataset), "an rl.Dataset")


class BC(NeuralAgent):
    """Behaviour cloning: make the logged actions likely. The task is used only to evaluate."""

    dataset: Any = setting(None, "The logged episodes.", _DATASET, kw_only=False)
    batch_size: int = batch_size(256)
    normalize_observations: bool = normalize_observations()
    activation: str = "relu"
    learning_rate: float = 2e-3

    def check(self, task: Task) -> None:
        super().check(task)
        check_bounded(self, task)
        if self.dataset is None:
            raise InputError(
                f"{type(self).__name__} needs a dataset. The command is `jaxrl offline`."
            )
        check_fits(self.dataset, Inputs.of(task.observation_space), task.action_space)

    def steps_per_iteration(self, task: Task) -> int:
        return 1

    def actor(self, task: Task, params: Tree, normalizer: Tree) -> Any:
        return self.stochastic(task, params, normalizer)

    def policy(self, task: Task, state: State) -> Policy:
        return self.actor(task, state.params["actor"], state.normalizer)

    def other_params(self, task: Task, key: Key) -> dict[str, Tree]:
        return {}

    def init(self, task: Task, key: Key) -> State:
        actor_key, other_key = jax.random.split(key)
        params = {"actor": self.actor(task, None, None).network.init(actor_key)}
        params |= self.other_params(task, other_key)
        normalizer = None
        if self.normalize_observations:
            empty = Inputs.of(task.observation_space).new_normalizer()
            normalizer = update_normalizer(empty, self.dataset.obs)
        return State(params, self.optimizer_state(params), normalizer=normalizer)

    def draw(self, task: Task, state: State, key: Key) -> tuple[Batch, Array]:
        """A batch, whose `weight` is the provenance mask, and its rows in the dataset."""
        index = random.integers(key, (self.batch_size,), len(self.dataset.reward))
        return self.read(task, index), index

    def read(self, task: Task, index: Int[Array, "N"]) -> Batch:
        data, space = self.dataset, task.action_space
        fields = (data.obs, data.action, data.reward, data.next_obs, data.from_policy)
        obs, action, reward, next_obs, own = jax.tree.map(lambda x: jnp.asarray(x)[index], fields)
        action = space.to_unit(action) if isinstance(space, Box) else action
        return Batch(obs, action, reward, jnp.ones_like(reward), next_obs, own)

    def log_prob(self, task: Task, state: State, params: Tree, batch: Batch) -> Array:
        actor = self.actor(task, params["actor"], state.normalizer)
        return actor.head.log_prob(actor.outputs(batch.obs)[0], batch.action)

    def loss(
        self, task: Task, state: State, params: Tree, drawn: tuple[Batch, Array], key: Key
    ) -> tuple[Array, Metrics]:
        batch, _ = drawn
        total = -masked_mean(self.log_prob(task, state, params, batch), batch.weight)
        return total, {"policy_loss": total}

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        draw_key, loss_key = jax.random.split(key)
        drawn = self.draw(task, state, draw_key)
        params, moments, metrics = self.descend(
            lambda params: self.loss(task, state, params, drawn, loss_key),
            state.params,
            state.optimizer,
            clock,
        )
        return state._replace(params=params, optimizer=moments), metrics


class WithCritics(BC):
    """Adds twin critics and their targets."""

    gamma: float = gamma()
    reward_scale: float = reward_scale()
    tau: float = tau(0.02)

    def other_params(self, task: Task, key: Key) -> dict[str, Tree]:
        return {"critics": init_critics(self, task, key)}

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        return state._replace(target=state.params["critics"], replay=self.dataset.terminated)

    def draw(self, task: Task, state: State, key: Key) -> tuple[Batch, Array]:
        batch, index = super().draw(task, state, key)
        discount = self.gamma * ~state.replay[index]
        return batch._replace(reward=self.reward_scale * batch.reward, discount=discount), index

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        state, metrics = super().step(task, state, key, clock)
        return state._replace(
            target=polyak(state.target, state.params["critics"], self.tau)
        ), metrics


class CQL(WithCritics):
    """Conservative Q-learning (Kumar et al., 2020): SAC that undervalues actions the logs lack."""

    conservatism: float = setting(0.1, "Weight of the penalty on unlogged actions.", NON_NEGATIVE)
    temperature: float = setting(
        0.02, "Weight of the entropy, and the penalty's softness.", POSITIVE
    )
    action_samples: int = setting(4, "Random continuous actions in the penalty.", COUNT)

    def actor(self, task: Task, params: Tree, normalizer: Tree) -> Any:
        return soft_policy(self, task, params, normalizer)

    def where_a_controller_acts_next(
        self, task: Task, state: State, index: Int[Array, "N"], next_value: Float[Array, "N"]
    ) -> Float[Array, "N"]:
        """`next_value`, but that of the logged action where the policy does not get to choose."""
        data = self.dataset

        def with_logged_values() -> Array:
            following = self.read(task, index + 1)
            ends = jnp.cumsum(data.length)
            goes_on = ends[jnp.searchsorted(ends, index + 1)] != index + 1
            logged = taken_values(self, task, state.target, state.normalizer, following).min(0)
            return jnp.where(goes_on & jnp.logical_not(following.weight), logged, next_value)

        all_own = jnp.asarray(data.from_policy)[index + 1].all()
        return jax.lax.cond(all_own, lambda: next_value, with_logged_values)

    def loss(
        self, task: Task, state: State, params: Tree, drawn: tuple[Batch, Array], key: Key
    ) -> tuple[Array, Metrics]:
        batch, index = drawn
        next_key, actor_key, sample_key = jax.random.split(key, 3)
        critics, normalizer, policy = params["critics"], state.normalizer, self.policy(task, state)
        next_value, _ = soft_state_value(
            self, task, policy, state.target, batch.next_obs, self.temperature, next_key
        )
        next_value = self.where_a_controller_acts_next(task, state, index, next_value)
        q = taken_values(self, task, critics, normalizer, batch)
        value_loss = 0.5 * ((q - td_target(batch.reward, batch.discount, next_value)) ** 2).mean()

        if isinstance(task.action_space, Box):
            tried = 2 * random.uniform(sample_key, (self.action_samples, *batch.action.shape)) - 1
            actions = jnp.concatenate([tried, policy.head.mode(policy.outputs(batch.obs)[0])[None]])
            obs = jax.tree.map(lambda x: jnp.stack([x] * len(actions)), batch.obs)
            rivals = jnp.concatenate(
                [q_values(self, task, critics, normalizer, obs, actions), q[:, None]], 1
            ).mT
        else:
            rivals = masked(q_values(self, task, critics, normalizer, batch.obs), batch.obs)
        penalty = (self.temperature * jax.nn.logsumexp(rivals / self.temperature, -1) - q).mean()

        actor = self.actor(task, params["actor"], normalizer)
        value, _ = soft_state_value(
            self, task, actor, state.params["critics"], batch.obs, self.temperature, actor_key
        )
        policy_loss = -masked_mean(value, batch.weight)
        metrics = {
            "value_loss": value_loss,
            "policy_loss": policy_loss,
            "penalty": penalty,
            "q_value": q.mean(),
        }
        return value_loss + self.conservatism * penalty + policy_loss, metrics


class IQL(WithCritics):
    """Implicit Q-learning (Kostrikov et al., 2021): it values only logged actions."""

    expectile: float = setting(0.8, "0.5 values the behaviour; near 1, its best actions.", UNIT)
    temperature: float = setting(0.05, "Of the cloning weights; lower is greedier.", POSITIVE)

    def other_params(self, task: Task, key: Key) -> dict[str, Tree]:
        critic_key, value_key = jax.random.split(key)
        value = self.build(task, outputs=1, gain=0.1).init(value_key)
        return super().other_params(task, critic_key) | {"value": value}

    def loss(
        self, task: Task, state: State, params: Tree, drawn: tuple[Batch, Array], key: Key
    ) -> tuple[Array, Metrics]:
        batch, _ = drawn

        def value(params: Tree, obs: Tree) -> Array:
            return self.build(task, params["value"], state.normalizer, outputs=1, gain=0.1)(obs)[0][
                :, 0
            ]

        advantage = taken_values(self, task, state.target, state.normalizer, batch).min(0) - value(
            params, batch.obs
        )
        # The policy cannot improve on a controller's steps, so there the value is the mean.
        expectile = jnp.where(batch.weight, self.expectile, 0.5)
        expectile_loss = (jnp.abs(expectile - (advantage < 0)) * advantage**2).mean()
        q = taken_values(self, task, params["critics"], state.normalizer, batch)
        target = td_target(batch.reward, batch.discount, value(state.params, batch.next_obs))
        value_loss = 0.5 * ((q - target) ** 2).mean()
        weight = jnp.minimum(jnp.exp(jax.lax.stop_gradient(advantage) / self.temperature), 100.0)
        policy_loss = -masked_mean(weight * self.log_prob(task, state, params, batch), batch.weight)
        metrics = {"value_loss": value_loss, "policy_loss": policy_loss, "q_value": q.mean()}
        return expectile_loss + value_loss + policy_loss, metrics
