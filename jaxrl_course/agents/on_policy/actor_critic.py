"""A stochastic policy and its state values: two networks, or two layers on one torso."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import State
from jaxrl_course.agents.checks import check_hidden_entries
from jaxrl_course.agents.neural import MODULE
from jaxrl_course.agents.online import OnlineAgent
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.settings import NAMES, NON_NEGATIVE, POSITIVE, UNIT, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.joint_spaces import EVERY_SPACE
from jaxrl_course.envs.task import Task, actions_of
from jaxrl_course.networks.modules import OUTPUT_LAYER
from jaxrl_course.networks.network import Neural
from jaxrl_course.ops.distributions import LateSquashedGaussian
from jaxrl_course.ops.returns import explained_variance
from jaxrl_course.policies.policy import Policy

# The settings that need the actor and the critic to be apart.
SEPARATE_NETWORKS = "privileged", "actor_only", "clip_separately", "critic_hidden", "critic_network"


class ActorCritic(Node):
    """Both networks, with their parameters: `params["actor"]` and `params["critic"]`."""

    actor: Policy
    critic: Neural  # The value is its first output.
    shared: bool  # The critic's parameters are then only its output layer.

    @staticmethod
    def of(
        agent: Any,
        task: Task,
        params: Tree,
        normalizer: Tree,
        *,
        shared: bool,
        values: int = 1,
        squash: bool = False,
    ) -> "ActorCritic":
        """`params` is None before there are any."""
        ours, theirs = (None, None) if params is None else (params["actor"], params["critic"])
        actor = agent.stochastic(task, ours, normalizer)
        network = actor.network.without(agent.privileged)
        if agent.settings().get("state_dependent_std"):
            outputs = actor.action_space.outputs + actor.action_space.dimensions
            network = network.replace(model=network.model.clone(outputs=outputs, log_std=0))
        actor = actor.replace(network=network)
        if squash:
            actor = actor.replace(head=actor.action_space.distribution(LateSquashedGaussian()))
        if shared and params is not None:
            theirs = params["actor"] | params["critic"]
        critic = agent._build_critic(task, theirs, normalizer, outputs=values)
        critic = critic.without(agent.settings().get("actor_only", ()))
        return ActorCritic(actor=actor, critic=critic, shared=shared)

    def init(self, actor_key: Key, critic_key: Key) -> Tree:
        actor: Any = self.actor.network
        critic = self.critic.init(critic_key)
        if self.shared:
            critic = {OUTPUT_LAYER: critic[OUTPUT_LAYER]}
        return {"actor": actor.init(actor_key), "critic": critic}

    def value(self, obs: Tree) -> Float[Array, "*batch"]:
        return self.critic(obs)[0][..., 0]

    def __call__(
        self, obs: Tree, carries: Tree = ((), ()), done: Any = None
    ) -> tuple[Float[Array, "*batch outputs"], Float[Array, "*batch values"]]:
        """The actor's and the critic's outputs.

        Networks with memory take (time, env), from their first `carries`, forgetting at `done`.
        """
        actor: Any = self.actor.network
        if self.shared:
            (output, features), _ = actor.with_features().unroll(obs, carries[0], done)
            layer = self.critic.params[OUTPUT_LAYER]
            values = jnp.matmul(features, layer["kernel"], precision=actor.precision)
            values += layer["bias"]
        else:
            output, _ = actor.unroll(obs, carries[0], done)
            values, _ = self.critic.unroll(obs, carries[1], done)
        return self.actor._constrain(output, obs), values


class ActorCriticAgent(OnlineAgent):
    """An on-policy agent with an actor and a critic."""

    entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", NON_NEGATIVE)
    initial_std: float = setting(1.0, "Of continuous actions, whose bounds are at ±1.", POSITIVE)
    state_dependent_std: bool = setting(False, "Make that deviation an output of the actor.")
    privileged: tuple[str, ...] = setting((), "Entries of obs that only the critic sees.", NAMES)
    actor_only: tuple[str, ...] = setting((), "Entries of obs that only the actor sees.", NAMES)
    critic_hidden: tuple[int, ...] | None = setting(
        None, "The critic's sizes; None is `hidden`.", POSITIVE
    )
    critic_gain: float = setting(
        1.0, "Scales its first values; 0 suits tiny rewards.", NON_NEGATIVE
    )
    critic_network: Any = setting(None, "Your own module, for the critic.", MODULE, static=True)
    learning_rate: float = 3e-3
    normalize_rewards: bool = True

    action_spaces: ClassVar[tuple[type, ...]] = EVERY_SPACE

    def networks(self, task: Task, params: Tree, normalizer: Tree) -> ActorCritic:
        shared = self.settings().get("shared_torso", False)
        return ActorCritic.of(self, task, params, normalizer, shared=shared)

    def policy(self, task: Task, state: State) -> Policy:
        return self.networks(task, state.params, state.normalizer).actor

    def init(self, task: Task, key: Key) -> State:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        params = self.networks(task, None, None).init(actor_key, critic_key)
        actor, log_std = params["actor"], jnp.log(self.settings().get("initial_std", 1.0))
        if "log_std" in actor:
            actor["log_std"] += log_std
        elif self.settings().get("state_dependent_std"):
            bias = actor[OUTPUT_LAYER]["bias"]
            actor[OUTPUT_LAYER]["bias"] = bias.at[actions_of(task).outputs :].add(log_std)
        if OUTPUT_LAYER in params["critic"]:  # A user's critic may give the value itself.
            params["critic"][OUTPUT_LAYER]["kernel"] *= self.settings().get("critic_gain", 1.0)
        return self.start(task, params, env_key)

    def validate(self) -> None:
        for other in SEPARATE_NETWORKS:
            if self.settings().get("shared_torso") and self.settings().get(other):
                raise InputError(f"{other} needs separate networks, so it excludes shared_torso.")

    def check(self, task: Task) -> None:
        super().check(task)
        check_hidden_entries("privileged", self.privileged, "actor", task)
        check_hidden_entries("actor_only", self.settings().get("actor_only", ()), "critic", task)


class RolloutAgent(ActorCriticAgent):
    """An actor-critic that learns from rollouts of a fixed length."""

    rollout_length: int = setting(64, "Steps in each environment for one iteration.", POSITIVE)
    trace_lambda: float = setting(0.95, "0 bootstraps after one step; 1 sums the rollout.", UNIT)
    max_grad_norm: float | None = 0.5
    stagger_episodes: bool = True

    _adds_bonus: ClassVar[bool] = True

    def steps_per_iteration(self, task: Task) -> int:
        return self.num_envs * self.rollout_length


def weighted_loss(
    agent: Any,
    score: Float[Array, "*batch"],
    value: Float[Array, "*batch"],
    target: Float[Array, "*batch"],
    entropy: Float[Array, "*batch"],
) -> tuple[Array, Metrics]:
    """Raise the `score`, fit the value and keep some entropy, by the agent's two coefficients."""
    terms = {
        "policy_loss": -score.mean(),
        "value_loss": 0.5 * ((value - target) ** 2).mean(),
        "entropy": entropy.mean(),
        "explained_variance": explained_variance(value, target),
    }
    total = terms["policy_loss"] + agent.value_coef * terms["value_loss"]
    return total - agent.entropy_coef * terms["entropy"], terms
