"""The containers that pass between tasks, the rollout and agents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Key = Array
Tree = Any
Arrays = dict[str, np.ndarray]  # on the host, by name
Scalar = float | Float[Array, ""]

# Entries of a dictionary observation that the policy applies to its outputs.
ACTION_MASK = "action_mask"
REFERENCE_LOGITS = "reference_logits"
PLAIN_OBS = "plain_obs"  # an observation that is no dictionary, put in one with its mask

# Entries of the observation of a task with goals.
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"

# Entries of `TimeStep.info` that the engine reads.
COST = "cost"
UNSHAPED_REWARD = "unshaped_reward"
FROM_POLICY = "from_policy"

# The entries of `Transition.info` that a replay keeps, if an agent adds them.
BEHAVIOUR_LOG_PROB, STEP_IN_EPISODE = "behaviour_log_prob", "_step_in_episode"


def features(obs: Tree) -> Tree:
    """An observation, or its space, without the entries that the policy applies itself."""
    if not isinstance(obs, Mapping):
        return obs
    rest = {name: x for name, x in obs.items() if name not in (ACTION_MASK, REFERENCE_LOGITS)}
    return rest[PLAIN_OBS] if rest.keys() == {PLAIN_OBS} else rest


def with_applied(seen: Tree, entries: Mapping[str, Any]) -> Tree:
    """The observation that `features` and `applied` take apart."""
    if not entries:
        return seen
    return {**(seen if isinstance(seen, Mapping) else {PLAIN_OBS: seen}), **entries}


def applied(obs: Tree) -> dict[str, Any]:
    """The entries that `features` leaves out."""
    names = (ACTION_MASK, REFERENCE_LOGITS) if isinstance(obs, Mapping) else ()
    return {name: obs[name] for name in names if name in obs}


class TimeStep(NamedTuple):
    """What the agent sees of one step of a task.

    Args:
        obs: The next observation, before any reset.
        reward: The reward of the step.
        terminated: Whether nothing follows, so that no value is bootstrapped.
        truncated: Whether the episode is cut short. The engine applies the time limit, so set it
            only for another reason.
        info: Scalars by name. Each is summed over the episode, and reported as a metric.
    """

    obs: Tree
    reward: Any
    terminated: Any = False
    truncated: Any = False
    info: Mapping[str, Any] | None = None


class Transition(NamedTuple):
    """Steps of experience. A rollout's leading axes are (time, env), and then any agents."""

    obs: Tree
    action: Array  # [*batch] if discrete, else [*batch, size] with the bounds at -1 and 1
    reward: Float[Array, "*batch"]
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]  # never set together with `terminated`
    next_obs: Tree  # the true last observation where an episode ends
    output: Any = None  # [*batch, outputs]: what the acting network gave for `obs`
    carry: Tree = None  # [*batch, ...]: the acting network's memory before `obs`
    info: Any = None  # name -> [*batch]

    @property
    def done(self) -> Bool[Array, "*batch"]:
        return self.terminated | self.truncated

    def for_each_agent(self) -> "Transition":
        """With the ends of episodes, which several agents share, in the shape of the rewards."""
        if self.reward.ndim == self.terminated.ndim:
            return self
        ends = (self.terminated, self.truncated)
        terminated, truncated = (jnp.broadcast_to(x[..., None], self.reward.shape) for x in ends)
        return self._replace(terminated=terminated, truncated=truncated)

    def essentials(self) -> "Transition":
        """What a replay keeps."""
        names = BEHAVIOUR_LOG_PROB, STEP_IN_EPISODE
        kept = {name: x for name, x in (self.info or {}).items() if name in names}
        return self._replace(output=None, carry=None, info=kept or None)

    def discount(self, gamma: Scalar) -> Float[Array, "*batch"]:
        """The weight of the value of `next_obs`. A time limit leaves it at gamma."""
        return jnp.where(self.terminated, 0.0, gamma)


class Mean(NamedTuple):
    """A metric that is averaged over `count` events, and missing where there are none."""

    total: Scalar
    count: Scalar


Metrics = dict[str, Any]  # name -> a scalar or a Mean


def action_mask(obs: Tree) -> Array | None:
    return obs.get(ACTION_MASK) if isinstance(obs, Mapping) else None


def zero_at_dead_ends(value: Float[Array, "*batch"], obs: Tree) -> Float[Array, "*batch"]:
    """`value`, or 0 where the mask of one discrete action allows nothing."""
    mask = action_mask(obs)
    return value if mask is None else jnp.where(mask.any(-1), value, 0.0)
