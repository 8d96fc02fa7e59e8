"""What SAC and TD3 share: an actor, some critics of its actions, and their networks' settings."""

from typing import Any

import flax.linen as nn
import jax

from jaxrl_course.agents.agent import Clock
from jaxrl_course.agents.checks import check_hidden_entries
from jaxrl_course.agents.neural import MODULE
from jaxrl_course.agents.off_policy.replay_agent import OffPolicyAgent
from jaxrl_course.core.settings import COUNT, NAMES, NON_NEGATIVE, POSITIVE, setting
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.modules import Torso


class OffPolicyActorCritic(OffPolicyAgent):
    """An agent whose actor learns to please critics that are fitted to replayed steps."""

    critics: int = setting(2, "The target takes the smallest of this many.", COUNT)
    critic_hidden: tuple[int, ...] | None = setting(
        None, "The critics' sizes; None is `hidden`.", POSITIVE
    )
    critic_network: Any = setting(None, "Your own module of (obs, action).", MODULE, static=True)
    residual: bool = setting(False, "Make each hidden size a residual block, with layer norm.")
    weight_decay: float | None = setting(None, "Shrinks weights as AdamW does.", NON_NEGATIVE)
    privileged: tuple[str, ...] = setting((), "Entries of obs that only the critic sees.", NAMES)

    def torso(self) -> nn.Module:
        return Torso(self.hidden, self.activation, self._normalizes_layers, residual=self.residual)

    def _decayed(self, params: Tree, clock: Clock) -> Tree:
        """Only matrices shrink, and so no bias, layer norm or temperature."""
        if (decay := self.settings().get("weight_decay")) is None:
            return params
        kept = 1 - self.step_size(clock) * decay
        return jax.tree.map(lambda x: (x * kept).astype(x.dtype) if x.ndim > 1 else x, params)

    def check(self, task: Task) -> None:
        super().check(task)
        check_hidden_entries("privileged", self.privileged, "actor", task)
