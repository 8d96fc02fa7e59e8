"""An agent by name, with the settings and step budget that suit a task."""

from typing import Any

from jaxrl_course.agents.agent import Agent
from jaxrl_course.agents.on_policy.actor_critic import SEPARATE_NETWORKS
from jaxrl_course.catalog import registry
from jaxrl_course.core.errors import InputError
from jaxrl_course.envs.adapters.playground_task import PRIVILEGED, PlaygroundTask
from jaxrl_course.envs.wrappers import unwrapped
from jaxrl_course.presets import (
    atari,
    brax,
    built_in,
    craftax,
    gymnasium,
    jaxmarl,
    jumanji,
    navix,
    playground,
)

_FILES = built_in, playground, brax, jumanji, craftax, navix, jaxmarl, gymnasium, atari
PRESETS = {pair: settings for file in _FILES for pair, settings in file.TUNED.items()}
_ADVISED = {
    "playground": playground.advised,
    "brax": brax.advised,
    "jumanji": jumanji.advised,
    "craftax": craftax.advised,
    "navix": navix.advised,
    "atari": atari.advised,
}
COVERED = (
    "ppo for playground/, craftax/, navix/ and most of brax/; sac for Playground's control suite, "
    "brax/hopper and brax/walker2d; a2c for jumanji/; ppo, pqn and dqn for atari/; "
    "simba for any task"
)


def advised(agent: str, id: str) -> dict[str, Any] | None:
    """The settings that a task's library advises for accelerators, or None if it has none."""
    if agent == "simba":
        return PRESETS.get((agent, id), {}) | built_in.LARGE_SIMBA
    library, _, name = id.partition("/")
    return _ADVISED[library](agent, name) if library in _ADVISED else None


def tuned_for(agent: str, id: str) -> dict[str, Any]:
    """The settings and the steps that were tuned for a task. It is empty if none were."""
    general = PRESETS.get((agent, atari.EVERY_GAME), {}) if id.startswith("atari/") else {}
    return PRESETS.get((agent, id), general)


def _lookup(agent: str, task: Any, accelerator: bool = False) -> dict[str, Any]:
    fields = registry.agent_class(agent).fields()
    task = None if task is None else registry.make(task)
    name = "" if task is None else task.name
    tuned = advised(agent, name) if accelerator else tuned_for(agent, name)
    if tuned is None:
        raise InputError(f"{agent} has no accelerator preset for {name}. There are: {COVERED}.")
    if agent == "simba" and task and isinstance(simulator := unwrapped(task), PlaygroundTask):
        tuned = playground.for_action_repeat(tuned, simulator.action_repeat, accelerator)
    if "privileged" in fields and task and isinstance(unwrapped(task), PlaygroundTask):
        entries = task.observation_space
        if isinstance(entries, dict) and PRIVILEGED in entries:
            tuned = {**tuned, "privileged": (PRIVILEGED,)}
            tuned |= playground.who_sees_what(agent, name, entries) if accelerator else {}
    return {
        "steps": built_in.DEFAULT_STEPS.get(agent, 50_000),
        **registry.AGENTS[agent][1],
        **tuned,
    }


def preset(agent: str, task: Any = None, *, accelerator: bool = False, **settings: Any) -> Agent:
    """Return an agent by name, with the settings that were tuned for a task.

    Args:
        agent: A name, such as `ppo` or `rainbow`. `jaxrl list` shows them all.
        task: Anything that `make` takes. Where nothing is tuned for it, the defaults are used.
        accelerator: Take the large-scale settings that the task's library advises, which are
            unscored here.
        **settings: Override any of the settings.
    """
    tuned = _lookup(agent, task, accelerator)
    del tuned["steps"]
    if any(settings.get(x) for x in SEPARATE_NETWORKS):
        tuned.pop("shared_torso", None)
    own = any(callable(settings.get(x)) for x in ("network", "critic_network"))
    if own or settings.get("shared_torso"):
        tuned.pop("critic_hidden", None)  # There is no default critic to size.
    return registry.agent_class(agent)().replace(**{**tuned, **settings})


def preset_steps(agent: str, task: Any = None, *, accelerator: bool = False) -> int:
    """Return the step budget of `preset`, for the same `agent`, `task` and `accelerator`."""
    return _lookup(agent, task, accelerator)["steps"]
