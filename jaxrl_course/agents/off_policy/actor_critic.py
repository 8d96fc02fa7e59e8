"""What SAC and TD3 share: an actor, some critics of its actions, and their networks' settings."""

from typing import Any

import flax.linen as nn
import jax

from jaxrl_course.agents.agent import Clock
from jaxrl_course.agents.checks import check_privileged
from jaxrl_course.agents.neural import MODULE
from jaxrl_course.agents.off_policy.replay_agent import OffPolicyAgent
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, NAMES, NON_NEGATIVE, POSITIVE, setting
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.modules import Torso
from jaxrl_course.networks.network import Neural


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

    def _build_critic(self, task: Task, params: Tree, normalizer: Tree, **output: Any) -> Neural:
        critic = super()._build_critic(task, params, normalizer, **output)
        if self.critic_hidden is None:
            return critic
        torso = self.torso().clone(hidden=self.critic_hidden)
        return critic.replace(model=critic.model.clone(torso=torso))

    def _decayed(self, params: Tree, clock: Clock) -> Tree:
        """Only matrices shrink, and so no bias, layer norm or temperature."""
        if (decay := self.settings().get("weight_decay")) is None:
            return params
        kept = 1 - self.step_size(clock) * decay
        return jax.tree.map(lambda x: (x * kept).astype(x.dtype) if x.ndim > 1 else x, params)

    def validate(self) -> None:
        super().validate()
        if self.critic_hidden is not None and self._own_networks():
            raise InputError("critic_hidden sizes the default critic, and your module replaces it.")

    def check(self, task: Task) -> None:
        super().check(task)
        check_privileged(self.privileged, task)
