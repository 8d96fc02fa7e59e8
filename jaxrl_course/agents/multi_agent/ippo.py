"""Independent PPO (de Witt et al., 2020)."""

from typing import ClassVar

from jaxrl_course.agents.on_policy.ppo import PPO


class IPPO(PPO):
    """PPO for each agent of a `MultiAgentTask`, as if the others were part of the task.

    The agents share one actor and one critic. Each acts on its own observation, and learns from
    its own reward. `step` and `loss` are PPO's, on arrays that have one more axis, for the agents.
    """

    _several_agents: ClassVar[bool] = True

    @property
    def cost_limit(self) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Not a setting here: a task's cost belongs to no one agent."""

    @property
    def multiplier_rate(self) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Not a setting here, since there is no `cost_limit`."""

    @property
    def kl_coef(self) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Not a setting here: a task's reference policy is one agent's."""
