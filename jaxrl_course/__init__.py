"""Reinforcement learning in JAX, compiled end to end.

The names in `__all__` are public. Each is imported when it is first used.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

_MODULES = ("course", "planning", "plotting", "preferences", "stats", "stragglers")
_HOMES = {
    "agents.agent": "Agent Clock State",
    "agents.on_policy.a2c": "A2C",
    "agents.on_policy.impala": "IMPALA",
    "agents.neural": "OnlineAgent",
    "agents.off_policy.dqn": "DQN",
    "agents.on_policy.grpo": "GRPO",
    "agents.on_policy.ppo": "PPO",
    "agents.off_policy.pqn": "PQN",
    "agents.on_policy.reinforce": "REINFORCE",
    "agents.off_policy.sac": "SAC",
    "agents.off_policy.td3": "TD3",
    "agents.on_policy.trpo": "TRPO",
    "agents.multi_agent.ippo": "IPPO",
    "agents.multi_agent.mappo": "MAPPO",
    "agents.model_based.mpc": "MPC",
    "agents.tabular.linucb": "LinUCB",
    "agents.tabular.options": "Options",
    "envs.multi_agent": "MultiAgentTask",
    "envs.finite": "TableTask",
    "envs.gridworld": "GridWorld",
    "envs.joint_spaces": "MultiDiscrete",
    "envs.shaping": "Bonus PotentialShaping",
    "envs.task": "Task",
    "envs.wrappers": "Randomize StackObservations",
    "experiment.running": "load resume run train",
    "experiment.loggers": "tensorboard wandb",
    "experiment.evaluation": "evaluate",
    "experiment.playback": "replay_records",
    "experiment.recording": "record",
    "experiment.result": "Result",
    "experiment.progress": "Progress",
    "study.compare": "compare",
    "study.suite": "suite",
    "study.tuned": "Study",
    "study.tuning": "tune",
    "storage.dataset": "Dataset",
    "analysis.off_policy_evaluation": "evaluate_offline",
    "agents.offline.bc": "BC",
    "agents.offline.cql": "CQL",
    "agents.offline.iql": "IQL",
    "storage.logs": "read_logs",
    "networks.policy": "Policy",
    "agents.offline.dpo": "DPO",
    "analysis.reward_model": "RewardModel",
    "catalog.presets": "preset preset_steps",
    "catalog.registry": "check_task make",
    "rollout.modes": "collect",
    "envs.spaces": "Box Discrete",
    "agents.tabular.bandits": "EpsilonGreedy GradientBandit Thompson UCB",
    "agents.heuristics": "Heuristic",
    "agents.tabular.monte_carlo": "MonteCarlo",
    "agents.tabular.q_learning": "DoubleQLearning ExpectedSARSA QLearning",
    "agents.tabular.dyna_q": "DynaQ",
    "agents.tabular.sarsa": "SARSA TD",
    "agents.tabular.tiles": "LinearSARSA",
    "core.types": "TimeStep",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = [*_HOME_OF, *_MODULES]  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOME_OF:
        return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


# CPU devices must be asked for before JAX starts, and a script's next import may start it. The
# `jaxrl` command asks for itself, so that its help does not wait for JAX.
if not (sys.argv and Path(sys.argv[0]).stem == "jaxrl") and sys.orig_argv[1:3] != ["-m", __name__]:
    importlib.import_module(f"{__name__}.backends.startup").use_every_core()
