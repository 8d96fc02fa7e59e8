"""A workload as one of our agents. The last release runs this file too."""

from typing import Any

import flax.linen as nn
import jax

import jaxrl_course as rl

PLAIN = dict.fromkeys(
    ("normalize_observations", "normalize_rewards", "anneal_learning_rate", "stagger_episodes"),
    False,
)


class Own(nn.Module):
    """The default network's hidden layers, as a user would write them."""

    hidden: tuple[int, ...]
    activation: str

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array | None = None) -> jax.Array:
        x = obs if action is None else jax.numpy.concatenate([obs, action], -1)
        for size in self.hidden:
            x = getattr(nn, self.activation)(nn.Dense(size)(x))
        return x


def own_in_nnx(agent: Any) -> Any:
    from flax import nnx

    def make(rngs: Any, obs: jax.Array) -> Any:
        layers, before = [], obs.shape[-1]
        for size in agent.hidden:
            layers += [
                nnx.Linear(before, before := size, rngs=rngs),
                getattr(nnx, agent.activation),
            ]
        return nnx.Sequential(*layers)

    return make


def agent_for(work: dict[str, Any], variant: str | None = None) -> Any:
    """A `variant` is another activation; or the same layers in an `own` module, or in `nnx`."""
    if work.get("preset"):
        return rl.preset(work["agent"], work["env"])
    settings = {k: x for k, x in work.items() if k not in ("agent", "env", "seeds", "steps")}
    more = {"dqn": {"target_period": 256, "reward_scale": 0.1}}.get(work["agent"], {})
    agent = rl.preset(
        work["agent"], **{"hidden": (64, 64), "gamma": 0.99} | PLAIN | settings | more
    )
    if variant == "nnx":
        return agent.replace(network=own_in_nnx(agent))
    if variant == "own":
        own = Own(agent.hidden, agent.activation)
        return agent.replace(network=own, critic_network=own)
    return agent.replace(activation=variant) if variant else agent
