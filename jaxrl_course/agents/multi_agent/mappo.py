"""Multi-agent PPO (Yu et al., 2022): centralised training, and decentralised acting."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.multi_agent.ippo import IPPO
from jaxrl_course.agents.on_policy.actor_critic import ActorCritic
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.images import is_image
from jaxrl_course.networks.network import Neural


class CentralCritic(Neural):
    """Values each agent's prospects from what all of them see. The last batch axis is agents."""

    agents: int

    def example(self) -> Tree:
        one = self.inputs.example()
        return jax.tree.map(lambda x: jnp.repeat(x[:, None], self.agents, axis=1), one)

    def encode(self, obs: Tree) -> Tree:
        """For each agent, its own features and then the others', so that one network serves all."""
        axis = len(self.inputs.batch_shape(obs)) - 1

        def join(x: Float[Array, "*batch_and_shape"]) -> Float[Array, "*batch_and_joined"]:
            if not is_image(x.shape[axis + 1 :]):  # Images are joined as channels.
                x = x.reshape(*x.shape[: axis + 1], -1)
            return jnp.concatenate([jnp.roll(x, -i, axis) for i in range(self.agents)], axis=-1)

        return jax.tree.map(join, super().encode(obs))


class MAPPO(IPPO):
    """Multi-agent PPO: IPPO with a central critic, which sees every agent's observation.

    The actor still sees only its own, so the agents act apart.

    References:
        Yu et al. (2022), The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games.
    """

    @property
    def shared_torso(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Not a setting here: the two networks have different inputs."""
        return False

    def networks(self, task: Task, params: Tree, normalizer: Tree) -> ActorCritic:
        networks = super().networks(task, params, normalizer)
        critic = CentralCritic(**networks.critic.settings(), agents=task._agent_axis[0])
        return networks.replace(critic=critic)
