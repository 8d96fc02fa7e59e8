"""Reinforcement learning in JAX, compiled end to end. The names in `__all__` are public."""

import importlib
import sys
from pathlib import Path
from typing import Any

_HOMES = {
    "agent": "Agent Clock State",
    "agents.dqn": "DQN",
    "agents.ppo": "PPO",
    "agents.sac": "SAC",
    "envs.task": "Task",
    "experiment.api": "load resume run train",
    "experiment.result": "Result",
    "policy": "Policy",
    "presets": "preset preset_steps",
    "registry": "make",
    "spaces": "Box Discrete",
    "types": "TimeStep",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)

from jaxrl_course.backend import use_every_core
use_every_core()
