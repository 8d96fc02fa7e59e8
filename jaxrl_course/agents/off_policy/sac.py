"""Soft actor-critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.agents.off_policy.critics import init_critics, q_values
from jaxrl_course.agents.off_policy.updates import OffPolicy, tau
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.settings import POSITIVE, UNIT, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops import distributions
from jaxrl_course.ops.losses import polyak, soft_value
from jaxrl_course.ops.returns import td_target
from jaxrl_course.rollout.replay import Batch


def soft_policy(agent: NeuralAgent, task: Task, params: Tree, normalizer: Tree) -> Any:
    """A squashed Gaussian whose spread depends on the state, or a softmax."""
    space = task.action_space
    continuous = isinstance(space, Box)
    outputs = 2 * space.size if continuous else space.n
    network = agent.build(task, params, normalizer, outputs=outputs, gain=0.01)
    head = distributions.SquashedGaussian() if continuous else distributions.Categorical()
    return Policy(network=network, head=head, action_space=space)


def soft_state_value(
    agent: NeuralAgent,
    task: Task,
    policy: Any,
    critics: list[Tree],
    obs: Tree,
    temperature: Any,
    key: Key,
) -> tuple[Float[Array, "N"], Float[Array, "N"]]:
    """The policy's soft value and entropy: exact if discrete, from one sample if continuous."""
    output, normalizer = policy.outputs(obs)[0], policy.network.normalizer
    if isinstance(task.action_space, Box):
        noise = policy._noise(key, output.shape[:-1])
        action, log_prob = policy.head.sample_and_log_prob(output, noise)
        q = q_values(agent, task, critics, normalizer, obs, action)
        return soft_value(q, log_prob, temperature), -log_prob
    log_probs, q = policy.head.log_probs(output), q_values(agent, task, critics, normalizer, obs)
    each = jnp.where(distributions.allowed(output), soft_value(q, log_probs, temperature), 0.0)
    return (jnp.exp(log_probs) * each).sum(-1), policy.head.entropy(output)


def taken_values(
    agent: NeuralAgent, task: Task, critics: list[Tree], normalizer: Tree, batch: Batch
) -> Float[Array, "critics N"]:
    """Each critic's value of the actions in `batch`."""
    if isinstance(task.action_space, Box):
        return q_values(agent, task, critics, normalizer, batch.obs, batch.action)
    return pick(q_values(agent, task, critics, normalizer, batch.obs), batch.action)


class SAC(OffPolicy):
    """Soft actor-critic with twin critics and a learned temperature."""

    tau: float = tau(0.01)
    initial_temperature: float = setting(0.2, "First weight of the entropy.", POSITIVE)
    target_entropy: float = setting(-1.0, "For each dimension of a continuous action.")
    target_entropy_share: float = setting(0.3, "Of the largest entropy, if discrete.", UNIT)
    updates_per_step: float = 4
    learning_rate: float = 2e-3

    def policy(self, task: Task, state: State) -> Policy:
        return soft_policy(self, task, state.params["actor"], state.normalizer)

    def init(self, task: Task, key: Key) -> State:
        actor_key, critic_key, lane_key = jax.random.split(key, 3)
        params = {
            "actor": soft_policy(self, task, None, None).network.init(actor_key),
            "critics": init_critics(self, task, critic_key),
            "log_temperature": jnp.log(self.initial_temperature),
        }
        return self.with_replay(task, self.start(task, params, lane_key, target=params["critics"]))

    def update(
        self, task: Task, state: State, batch: Batch, key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        next_key, actor_key = jax.random.split(key)
        policy, temperature = self.policy(task, state), jnp.exp(state.params["log_temperature"])
        next_value, _ = soft_state_value(
            self, task, policy, state.target, batch.next_obs, temperature, next_key
        )
        target = td_target(batch.reward, batch.discount, next_value)
        if isinstance(task.action_space, Box):
            wanted = self.target_entropy * task.action_space.size
        else:
            choices = distributions.allowed(policy.outputs(batch.obs)[0]).sum(-1)
            wanted = self.target_entropy_share * jnp.log(jnp.maximum(choices, 1))

        def loss(params: Tree) -> tuple[Array, Metrics]:
            """Three losses in one sum. Each reaches only its own parameters."""
            q = taken_values(self, task, params["critics"], state.normalizer, batch)
            actor = soft_policy(self, task, params["actor"], state.normalizer)
            value, entropy = soft_state_value(
                self, task, actor, state.params["critics"], batch.obs, temperature, actor_key
            )
            value_loss, policy_loss = 0.5 * ((q - target) ** 2).mean(), -value.mean()
            excess = jax.lax.stop_gradient(entropy - wanted).mean()
            return value_loss + policy_loss + params["log_temperature"] * excess, {
                "value_loss": value_loss,
                "policy_loss": policy_loss,
                "entropy": entropy.mean(),
                "q_value": q.mean(),
                "temperature": temperature,
            }

        params, moments, metrics = self.descend(loss, state.params, state.optimizer, clock)
        target = polyak(state.target, params["critics"], self.tau)
        return state._replace(params=params, optimizer=moments, target=target), metrics
