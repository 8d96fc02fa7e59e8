"""Names to tasks and agents. Classes are imported when they are first asked for."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from jaxrl_course.agent import Agent
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import unknown
from jaxrl_course.envs.adapters import gymnax_task
from jaxrl_course.envs.task import Task

TASKS = {
    "GridWorld-v0": "envs.gridworld:GridWorld",
    "CliffWalking-v0": "envs.gridworld:CliffWalking",
    "RandomWalk-v0": "envs.finite:RandomWalk",
    "Bandit-v0": "envs.bandit:Bandit",
    "TMaze-v0": "envs.demonstrations:TMaze",
    "SpeedLimit-v0": "envs.demonstrations:SpeedLimit",
    "Warehouse-v0": "envs.warehouse:Warehouse",
    "Routing-v0": "envs.routing:Routing",
    "Tokens-v0": "envs.tokens:Tokens",
    "ToolUse-v0": "envs.tool_use:ToolUse",
}

# name -> the class, and the settings that the name stands for
AGENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "ppo": ("agents.ppo:PPO", {}),
    "dqn": ("agents.dqn:DQN", {}),
    "sac": ("agents.sac:SAC", {}),
    "rainbow": (
        "agents.dqn:DQN",
        {"dueling": True, "n_steps": 3, "prioritized": True, "distribution": "categorical"},
    ),
    "pqn": ("agents.pqn:PQN", {}),
    "td3": ("agents.td3:TD3", {}),
    "ddpg": ("agents.td3:TD3", {"critics": 1, "policy_delay": 1, "target_noise": 0.0}),
    "reinforce": ("agents.reinforce:REINFORCE", {}),
    "a2c": ("agents.a2c:A2C", {}),
    "impala": ("agents.a2c:IMPALA", {}),
    "trpo": ("agents.trpo:TRPO", {}),
    "grpo": ("agents.grpo:GRPO", {}),
    "dpo": ("preferences.dpo:DPO", {}),
    "bc": ("offline.learners:BC", {}),
    "cql": ("offline.learners:CQL", {}),
    "iql": ("offline.learners:IQL", {}),
    "epsilon-greedy": ("tabular.bandits:EpsilonGreedy", {}),
    "optimistic": (
        "tabular.bandits:EpsilonGreedy",
        {"epsilon": 0.0, "initial_value": 5.0, "learning_rate": 0.1},
    ),
    "ucb": ("tabular.bandits:UCB", {}),
    "gradient-bandit": ("tabular.bandits:GradientBandit", {}),
    "thompson": ("tabular.bandits:Thompson", {}),
    "monte-carlo": ("tabular.monte_carlo:MonteCarlo", {}),
    "td": ("tabular.sarsa:TD", {}),
    "td-lambda": ("tabular.sarsa:TD", {"trace_lambda": 0.8}),
    "sarsa": ("tabular.sarsa:SARSA", {}),
    "expected-sarsa": ("tabular.q_learning:ExpectedSARSA", {}),
    "q-learning": ("tabular.q_learning:QLearning", {}),
    "double-q-learning": ("tabular.q_learning:DoubleQLearning", {}),
    "dyna-q": ("tabular.q_learning:DynaQ", {}),
    "linear-sarsa": ("tabular.tiles:LinearSARSA", {}),
    "nearest-order": ("tabular.heuristics:NearestOrder", {}),
    "round-robin": ("tabular.heuristics:RoundRobin", {}),
    "shortest-queue": ("tabular.heuristics:ShortestQueue", {}),
}


def resolve(path: str) -> Any:
    return pkgutil.resolve_name(f"jaxrl_course.{path}")


def agent_class(name: str) -> type[Agent]:
    if name not in AGENTS:
        raise unknown("agent", name, AGENTS)
    return resolve(AGENTS[name][0])


def task_ids() -> list[str]:
    return [*TASKS, *gymnax_task.gymnax_ids()]


def make(task: Any, **settings: Any) -> Task:
    """A task from an id, a `Task`, a gymnax environment or an (environment, parameters) pair.

    Keywords set the task's own parameters, such as `max_steps_in_episode`.
    """
    return with_settings(task, settings)


def with_settings(task: Any, settings: Mapping[str, Any]) -> Task:
    """`make`, for settings whose names come from a user and so may be anything."""
    if isinstance(task, str):
        if task in TASKS:
            return resolve(TASKS[task])().replace(**settings)
        if task not in gymnax_task.gymnax_ids():
            raise unknown("task", task, task_ids())
        return gymnax_task.from_id(task, settings)
    if isinstance(task, Task):
        return task.replace(**settings) if settings else task
    if isinstance(task, type):
        raise InputError(f"task must be an object, not a class: pass {task.__name__}().")
    env, params = task if isinstance(task, tuple) and len(task) == 2 else (task, None)
    if not hasattr(env, "default_params"):
        raise InputError(f"task must be an id, an rl.Task or a gymnax environment, got {task!r}.")
    return gymnax_task.from_object(env, params, settings)
