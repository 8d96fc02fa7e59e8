"""Presets for MuJoCo Playground's tasks."""

from collections.abc import Iterable
from typing import Any

from jaxrl_course.catalog import libraries
from jaxrl_course.presets.brax import from_ppo_config, from_sac_config

# A step is 10 ms. With the default horizon, some seeds balance the pole and let the cart drift.
_SWINGUP = {
    "steps": 2_000_000,
    "num_envs": 64,
    "rollout_length": 128,
    "minibatches": 16,
    "learning_rate": 1e-3,
    "gamma": 0.995,
    "trace_lambda": 0.98,
}
_BALANCE = {**_SWINGUP, "gamma": 0.997, "trace_lambda": 0.99, "entropy_coef": 0.025}
# These tasks never terminate, and there SimBa's paper finds that one critic is enough.
_SIMBA = {"steps": 100_000, "critics": 1}

TUNED: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "playground/CartpoleBalance"): _BALANCE,
    ("ppo", "playground/CartpoleSwingup"): _SWINGUP,
    **{("simba", f"playground/{name}"): _SIMBA for name in ("CheetahRun", "WalkerWalk")},
}


def for_action_repeat(tuned: dict[str, Any], repeat: int, accelerator: bool) -> dict[str, Any]:
    """SimBa's budget and horizon are in steps of the simulator, however long an action is held."""
    if accelerator or "steps" not in tuned:
        return tuned
    return tuned | {"steps": tuned["steps"] // repeat, "gamma": 1 - min(repeat, 10) / 100}


def advised(agent: str, name: str) -> dict[str, Any] | None:
    """From the installed `mujoco_playground.config`. Its README advises full precision."""
    if not (config := _recipe(agent, name)):
        return None
    convert = from_ppo_config if agent == "ppo" else from_sac_config
    return convert(config) | {"matmul_precision": "highest"}


def who_sees_what(agent: str, id: str, entries: Iterable[str]) -> dict[str, Any]:
    """The settings that give each network the one entry of a robot's observation in its recipe."""
    if not (recipe := _recipe(agent, id.partition("/")[2])):
        return {}
    actor, critic = (recipe["network_factory"][f"{x}_obs_key"] for x in ("policy", "value"))
    return {
        "privileged": tuple(x for x in entries if x != actor),
        "actor_only": tuple(x for x in entries if x != critic),
    }


def _recipe(agent: str, name: str) -> dict[str, Any] | None:
    need = libraries.adapter("playground").need
    for suite in ("dm_control_suite", "locomotion", "manipulation"):
        params = need(f"mujoco_playground.config.{suite}_params")
        config_of = getattr(params, f"brax_{agent}_config", None)
        if config_of and name in getattr(params, suite).ALL_ENVS:
            return config_of(name).to_dict()
    return None
