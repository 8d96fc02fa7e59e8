"""Several action-value networks, trained side by side, and the soft policy that they score."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.backends.kernels import ensemble, pick
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.types import Key, Tree, zero_at_dead_ends
from jaxrl_course.envs.task import Task, actions_of
from jaxrl_course.networks.network import Neural
from jaxrl_course.ops.distributions import SquashedGaussian, allowed
from jaxrl_course.policies.policy import Policy


class Critics(Node):
    """Each gives a value for every discrete action."""

    network: Neural  # without parameters
    members: list[Tree]  # the parameters of each critic

    def init(self, key: Key, count: int = 2) -> list[Tree]:
        return [self.network.init(key) for key in jax.random.split(key, count)]

    def outputs(
        self, obs: Tree, action: Array | None = None
    ) -> Float[Array, "critics *batch outputs"]:
        return ensemble(lambda x: self.network.replace(params=x)(obs, (), action)[0], self.members)

    def of_action(self, obs: Tree, action: Array) -> Float[Array, "critics *batch"]:
        return pick(self.outputs(obs), action)

    def of_policy(
        self, policy: Any, output: Array, obs: Tree, key: Key
    ) -> tuple[Float[Array, "N"], Float[Array, "N"]]:
        """The smallest critic's value of the policy that gave `output`, and its entropy. Exact."""
        q = jnp.where(allowed(output), self.outputs(obs).min(0), 0.0)
        value = (jnp.exp(policy.head.log_probs(output)) * q).sum(-1)
        return zero_at_dead_ends(value, obs), zero_at_dead_ends(policy.head.entropy(output), obs)


class ContinuousCritics(Critics):
    """Each takes the action as an input, and gives its value."""

    size: int

    def init(self, key: Key, count: int = 2) -> list[Tree]:
        return [self.network.init(key, self.size) for key in jax.random.split(key, count)]

    def of_action(self, obs: Tree, action: Array) -> Float[Array, "critics *batch"]:
        return self.outputs(obs, action)[..., 0]

    def of_policy(
        self, policy: Any, output: Array, obs: Tree, key: Key
    ) -> tuple[Float[Array, "N"], Float[Array, "N"]]:
        """Both from one sampled action, through which the gradient reaches the policy."""
        noise = policy._noise(key, output.shape[:-1])
        action, log_prob = policy.head.sample_and_log_prob(output, noise)
        return self.of_action(obs, action).min(0), -log_prob


def critics_of(agent: NeuralAgent, task: Task, members: Any, normalizer: Tree) -> Critics:
    """`members` is None before there are parameters."""
    space = actions_of(task)
    outputs = 1 if space.dimensions else space.outputs
    network = agent._build_critic(task, None, normalizer, outputs=outputs, gain=0.1)
    if space.dimensions:
        return ContinuousCritics(network=network, members=members, size=space.dimensions)
    return Critics(network=network, members=members)


def soft_policy(
    agent: NeuralAgent, task: Task, params: Tree, normalizer: Tree, blind_to: tuple[str, ...] = ()
) -> Any:
    """A squashed Gaussian whose spread depends on the state, or a softmax."""
    space = actions_of(task)
    network = agent.build(
        task, params, normalizer, outputs=space.outputs + space.dimensions, gain=0.01
    )
    head = space.distribution(SquashedGaussian())
    return Policy(network=network.without(blind_to), head=head, action_space=space)
