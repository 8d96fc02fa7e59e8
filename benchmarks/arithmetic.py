"""The floating-point operations that a workload needs: those of its networks' products alone."""

import itertools
import math
from typing import Any, NamedTuple

from peers.workloads import NATURE

import jaxrl_course as rl


class Network(NamedTuple):
    """Multiplications for one sample."""

    first: int  # in the first layer, whose input needs no gradient
    forward: int

    @property
    def trained(self) -> int:
        """Forward, back to the weights, and back to each layer's input."""
        return 3 * self.forward - self.first


def network(agent: Any, inputs: int, hidden: tuple[int, ...], outputs: int) -> Network:
    layers = [a * b for a, b in itertools.pairwise((inputs, *hidden, outputs))]
    if getattr(agent, "residual", False):
        leads_in = [a * b for a, b in itertools.pairwise((inputs, *hidden)) if a != b]
        layers = [*leads_in, *(8 * size**2 for size in hidden), layers[-1]]
    if getattr(agent, "recurrent", False):
        layers += [6 * hidden[-1] ** 2, layers[-1]]
    return Network(layers[0], sum(layers))


def flops_a_step(agent: Any, task: Any) -> float:
    """For one environment step of PPO, PQN, DQN, SAC or TD3, less the share of the warm-up."""
    obs, actions = math.prod(task.observation_space.shape), task.action_space
    outputs = actions.outputs + actions.dimensions * isinstance(agent, rl.SAC)
    actor = network(agent, obs, agent.hidden, outputs)
    if isinstance(agent, rl.PQN):
        return 2 * (actor.forward + agent.epochs * actor.trained)
    if isinstance(agent, rl.PPO):
        both = actor, network(agent, obs, agent.hidden, 1)
        return 2 * sum(x.forward + agent.epochs * x.trained for x in both)
    if isinstance(agent, rl.DQN):
        update = 2 * actor.forward + actor.trained
    else:
        critic = network(agent, obs + actions.dimensions, agent.critic_hidden or agent.hidden, 1)
        # SAC's actor is scored by every critic, but each sample's gradient comes from only one.
        scorers = agent.critics if isinstance(agent, rl.SAC) else 1
        of_actor = actor.trained + (scorers + 1) * critic.forward - critic.first
        update = actor.forward + agent.critics * (critic.forward + critic.trained)
        update += of_actor / getattr(agent, "policy_delay", 1)
    return 2 * (actor.forward + update * agent.updates_per_step * agent.batch_size / agent.num_envs)


def flops_of_nature() -> float:
    """For one image's share of the gradient."""
    (side, _, channels), layers = NATURE["image"], []
    for filters, size, stride in NATURE["convolutions"]:
        side = (side - size) // stride + 1
        layers.append(side**2 * size**2 * channels * (channels := filters))
    layers += [a * b for a, b in itertools.pairwise((side**2 * channels, *NATURE["dense"]))]
    return 2 * Network(layers[0], sum(layers)).trained
