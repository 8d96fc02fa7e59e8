"""Several action-value networks, trained side by side."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.network import Neural


def _critic(agent: NeuralAgent, task: Task, params: Tree, normalizer: Tree) -> Neural:
    space = task.action_space
    outputs = 1 if isinstance(space, Box) else space.n
    return agent.build(task, params, normalizer, outputs=outputs, gain=0.1)


def init_critics(agent: NeuralAgent, task: Task, key: Key, count: int = 2) -> list[Tree]:
    """Independent parameters for each. A list, since XLA's batched products are slow on CPU."""
    space, critic = task.action_space, _critic(agent, task, None, None)
    size = space.size if isinstance(space, Box) else None
    return [critic.init(key, size) for key in jax.random.split(key, count)]


def q_values(
    agent: NeuralAgent,
    task: Task,
    params: list[Tree],
    normalizer: Tree,
    obs: Tree,
    action: Float[Array, "*batch size"] | None = None,
) -> Float[Array, "critics ..."]:
    """Each critic's value of a continuous `action`, or its values of all discrete actions."""
    outputs = jnp.stack([_critic(agent, task, p, normalizer)(obs, (), action)[0] for p in params])
    return outputs if action is None else outputs[..., 0]
