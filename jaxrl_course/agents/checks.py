"""What several methods require of their settings and their task."""

from collections.abc import Mapping
from typing import Any

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import unknown
from jaxrl_course.core.types import features
from jaxrl_course.envs.task import Task, actions_of


def check_recurrent(agent: Any) -> None:
    if agent.recurrent and ("network" in agent._own_networks() or not agent.hidden):
        raise InputError("recurrent needs the default network, with at least one hidden layer.")


def check_bounded(name: str, task: Task) -> None:
    if not actions_of(task).bounded:
        raise InputError(f"{name} needs finite action bounds, but got {task.action_space}.")


def check_hidden_entries(setting: str, names: tuple[str, ...], network: str, task: Task) -> None:
    """`setting` hides the entries `names` of the observation from one `network`."""
    if not names:
        return
    entries = features(task.observation_space)
    if not isinstance(entries, Mapping):
        raise InputError(f"{setting} needs a dictionary observation; {task.name} has {entries}.")
    for name in names:
        if name not in entries:
            raise unknown(f"{setting} entry", name, entries)
    if entries.keys() <= set(names):
        raise InputError(f"{setting} names every entry, and leaves the {network} nothing to see.")
