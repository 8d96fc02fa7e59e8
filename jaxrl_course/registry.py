"""Names to tasks and agents. Classes are imported when they are first asked for."""

import pkgutil
from typing import Any

from jaxrl_course.agent import Agent
from jaxrl_course.envs import gymnax_task
from jaxrl_course.envs.task import Task
from jaxrl_course.node import unknown

TASKS = {
    "GridWorld-v0": "envs.gridworld:GridWorld",
    "CliffWalking-v0": "envs.gridworld:CliffWalking",
    "RandomWalk-v0": "envs.finite:RandomWalk",
    "Bandit-v0": "envs.bandit:Bandit",
}

# name -> the class, and the settings that the name stands for
AGENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "ppo": ("agents.ppo:PPO", {}),
    "dqn": ("agents.dqn:DQN", {}),
    "sac": ("agents.sac:SAC", {}),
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
    if isinstance(task, str):
        if task in TASKS:
            return resolve(TASKS[task])().replace(**settings)
        if task not in gymnax_task.gymnax_ids():
            raise unknown("task", task, task_ids())
        return gymnax_task.from_id(task, **settings)
    if isinstance(task, Task):
        return task.replace(**settings) if settings else task
    if isinstance(task, type):
        raise ValueError(f"task must be an object, not a class: pass {task.__name__}().")
    env, params = task if isinstance(task, tuple) and len(task) == 2 else (task, None)
    if not hasattr(env, "default_params"):
        raise ValueError(f"task must be an id, an rl.Task or a gymnax environment, got {task!r}.")
    return gymnax_task.from_object(env, params, **settings)
