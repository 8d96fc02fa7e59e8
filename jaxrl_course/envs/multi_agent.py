"""Tasks for several agents, and the smallest of them: a game of one move."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Int

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, checked, numbers, setting
from jaxrl_course.core.types import Key, TimeStep
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.envs.task import Task

STAG_HUNT = ((4.0, 0.0), (3.0, 3.0))


class MultiAgentTask(Task):
    """A `Task` in which `agents` agents act at once. Give that number too.

    Observations, actions and the reward have the agents as their first axis, and the spaces
    describe one agent's. An episode ends for all at once. `episode_return` is the mean over the
    agents, and `agent_0_return` is the first one's own.

    `IPPO` and `MAPPO` give every agent the same policy. If agents must act unlike each other, show
    each its number.
    """

    @property
    def agents(self) -> int:
        """How many agents there are. Override it with a number, a setting or a property."""
        raise InputError(f"{type(self).__name__} must say how many agents it has, as `agents`.")

    @property
    def _agent_axis(self) -> tuple[int, ...]:
        return (checked("agents", self.agents, "int", COUNT),)


class MatrixGame(MultiAgentTask):
    """Two agents each choose once, and see only which of the two they are.

    The default is a stag hunt: both get 4 if both choose 0, and choosing 1 is worth a sure 3.
    """

    payoffs: Any = setting(
        STAG_HUNT,
        "[agent, 0's action, 1's action]; or, in a symmetric game, [own action, the other's].",
    )
    max_steps_in_episode: int = 1

    def validate(self) -> None:
        if isinstance(self.payoffs, Tracer):
            return
        payoffs = numbers("payoffs", self.payoffs, np.float32)
        n = payoffs.shape[-1] if payoffs.ndim else 0
        if not n or payoffs.shape not in ((n, n), (2, n, n)) or not np.isfinite(payoffs).all():
            raise InputError(
                "payoffs must be finite numbers of shape (2, actions, actions), or (actions, "
                f"actions) for a symmetric game, got shape {payoffs.shape}."
            )
        vars(self)["payoffs"] = payoffs if payoffs.ndim == 3 else np.stack([payoffs, payoffs.T])

    @property
    def name(self) -> str:
        return "MatrixGame-v0"

    @property
    def agents(self) -> int:
        return 2

    @property
    def observation_space(self) -> Discrete:
        return Discrete(2)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.payoffs.shape[-1])

    def reset(self, key: Key) -> tuple[Array, Int[Array, "2"]]:
        return jnp.zeros(()), jnp.arange(2)

    def step(self, state: Array, action: Int[Array, "2"], key: Key) -> tuple[Array, TimeStep]:
        reward = jnp.asarray(self.payoffs)[:, action[0], action[1]]
        info = {f"agent_{i}_chose_0": action[i] == 0 for i in range(2)}
        return state, TimeStep(jnp.arange(2), reward, True, info=info)
