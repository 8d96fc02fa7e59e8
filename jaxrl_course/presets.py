"""Tuned settings and step budgets. They were tuned on seeds below 1,000."""

from typing import Any

from jaxrl_course import registry
from jaxrl_course.agent import Agent

DEFAULT_STEPS: dict[str, int] = {"ppo": 200_000}

# (agent, task) -> settings, with the budget as `steps`
PRESETS: dict[tuple[str, str], dict[str, Any]] = {}


def _lookup(agent: str, task: Any) -> dict[str, Any]:
    registry.agent_class(agent)
    name = "" if task is None else registry.make(task).name
    tuned = PRESETS.get((agent, name), {})
    return {"steps": DEFAULT_STEPS.get(agent, 50_000), **registry.AGENTS[agent][1], **tuned}


def preset(agent: str, task: Any = None, **settings: Any) -> Agent:
    """The agent of this name, with the settings tuned for `task` or else its defaults.

    Keywords override either.
    """
    tuned = _lookup(agent, task)
    del tuned["steps"]
    return registry.agent_class(agent)().replace(**{**tuned, **settings})


def preset_steps(agent: str, task: Any = None) -> int:
    """The step budget that goes with `preset(agent, task)`."""
    return _lookup(agent, task)["steps"]
