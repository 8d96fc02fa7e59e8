"""Each library's own advice for training at scale, in our settings. None has been scored here."""

import importlib.resources
from collections.abc import Mapping
from typing import Any

from jaxrl_course.catalog import libraries

_PLAIN = {"normalize_observations": False, "normalize_rewards": False}
_BRAX = {"activation": "swish", "anneal_learning_rate": False, "normalize_rewards": False}

# From Brax's training notebook, in the order of these names.
_BRAX_PPO_NAMES = (
    *("num_timesteps", "reward_scaling", "unroll_length", "num_minibatches"),
    *("num_updates_per_batch", "discounting", "learning_rate", "entropy_cost"),
    *("num_envs", "batch_size"),
)
_BRAX_PPO = {
    "inverted_pendulum": (2e6, 10, 5, 32, 4, 0.97, 3e-4, 1e-2, 2048, 1024),
    "inverted_double_pendulum": (20e6, 10, 5, 32, 4, 0.97, 3e-4, 1e-2, 2048, 1024),
    "ant": (50e6, 10, 5, 32, 4, 0.97, 3e-4, 1e-2, 4096, 2048),
    "humanoid": (50e6, 0.1, 10, 32, 8, 0.97, 3e-4, 1e-3, 2048, 1024),
    "humanoidstandup": (100e6, 0.1, 15, 32, 8, 0.97, 6e-4, 1e-2, 2048, 1024),
    "halfcheetah": (50e6, 1, 20, 32, 8, 0.95, 3e-4, 1e-3, 2048, 512),
    "pusher": (50e6, 5, 30, 16, 8, 0.95, 3e-4, 1e-2, 2048, 512),
}
_BRAX_SAC_NAMES = ("num_timesteps", "reward_scaling", "batch_size", "grad_updates_per_step")
_BRAX_SAC = {"hopper": (6_553_600, 30, 512, 64), "walker2d": (7_864_320, 5, 128, 32)}
_BRAX_SAC_COMMON = {
    "discounting": 0.997,
    "learning_rate": 6e-4,
    "num_envs": 128,
    "max_replay_size": 2**20,
    "min_replay_size": 8192,
}

# The defaults of the PPO in Craftax_Baselines.
_CRAFTAX = {
    **_PLAIN,
    "steps": 1_000_000_000,
    "hidden": (512, 512, 512),
    "num_envs": 1024,
    "minibatches": 8,
    "trace_lambda": 0.8,
    "learning_rate": 2e-4,
    "max_grad_norm": 1.0,
}
# The defaults of Navix's own PPO.
_NAVIX = {
    **_PLAIN,
    "steps": 1_000_000,
    "rollout_length": 128,
    "epochs": 1,
    "minibatches": 8,
    "learning_rate": 2.5e-4,
}

COVERED = (
    "ppo for playground/, craftax/, navix/ and most of brax/; sac for Playground's control suite, "
    "brax/hopper and brax/walker2d; a2c for jumanji/"
)


def advised(agent: str, id: str) -> dict[str, Any] | None:
    """The settings, with the budget as `steps`, or None if the library gives none."""
    library, _, name = id.partition("/")
    match library, agent:
        case "playground", "ppo" | "sac":
            return _playground(agent, name)
        case "brax", "ppo" if name in _BRAX_PPO:
            return _brax_ppo(dict(zip(_BRAX_PPO_NAMES, _BRAX_PPO[name], strict=True)))
        case "brax", "sac" if name in _BRAX_SAC:
            own = dict(zip(_BRAX_SAC_NAMES, _BRAX_SAC[name], strict=True))
            return _brax_sac(_BRAX_SAC_COMMON | own)
        case "jumanji", "a2c":
            return _jumanji(name)
        case "craftax", "ppo":
            return dict(_CRAFTAX)
        case "navix", "ppo":
            return dict(_NAVIX)
    return None


def _brax_ppo(config: Mapping[str, Any]) -> dict[str, Any]:
    """Brax gathers several short unrolls in each lane. Here they are one rollout."""
    unrolls = config["batch_size"] * config["num_minibatches"] // config["num_envs"]
    networks = config.get("network_factory", {})
    return _BRAX | {
        "steps": int(config["num_timesteps"]),
        "hidden": tuple(networks.get("policy_hidden_layer_sizes", (32,) * 4)),
        "num_envs": config["num_envs"],
        "rollout_length": config["unroll_length"] * unrolls,
        "epochs": config["num_updates_per_batch"],
        "minibatches": config["num_minibatches"],
        "gamma": config["discounting"],
        "learning_rate": config["learning_rate"],
        "entropy_coef": config["entropy_cost"],
        "reward_scale": config["reward_scaling"],
        "clip_range": config.get("clipping_epsilon", 0.3),
        "max_grad_norm": config.get("max_grad_norm"),
        "squash_actions": True,
    }


def _brax_sac(config: Mapping[str, Any]) -> dict[str, Any]:
    return _BRAX | {
        "steps": int(config["num_timesteps"]),
        "hidden": (256, 256),
        "activation": "relu",
        "num_envs": config["num_envs"],
        "batch_size": config["batch_size"],
        "updates_per_step": config["grad_updates_per_step"],
        "buffer_size": config["max_replay_size"],
        "warmup_steps": config["min_replay_size"],
        "gamma": config["discounting"],
        "learning_rate": config["learning_rate"],
        "reward_scale": config["reward_scaling"],
        "tau": 0.005,
        "initial_temperature": 1.0,
        "target_entropy": -0.5,
    }


def _playground(agent: str, name: str) -> dict[str, Any] | None:
    """From the installed `mujoco_playground.config`. Its README advises full precision."""
    need = libraries.adapter("playground").need
    for suite in ("dm_control_suite", "locomotion", "manipulation"):
        params = need(f"mujoco_playground.config.{suite}_params")
        config_of = getattr(params, f"brax_{agent}_config", None)
        if config_of and name in getattr(params, suite).ALL_ENVS:
            convert = _brax_ppo if agent == "ppo" else _brax_sac
            return convert(config_of(name).to_dict()) | {"matmul_precision": "highest"}
    return None


def _jumanji(name: str) -> dict[str, Any] | None:
    """From the installed configurations of its A2C. Its networks, one for each task, are not."""
    import yaml  # Flax needs it too.

    for path in importlib.resources.files("jumanji").joinpath("training/configs/env").iterdir():
        config = yaml.safe_load(path.read_text())
        if config["registered_version"] == name:
            sizes, a2c = config["training"], config["a2c"]
            updates = sizes["num_epochs"] * sizes["num_learner_steps_per_epoch"]
            return {
                "steps": updates * sizes["n_steps"] * sizes["total_batch_size"],
                "num_envs": sizes["total_batch_size"],
                "rollout_length": sizes["n_steps"],
                "gamma": a2c["discount_factor"],
                "trace_lambda": a2c["bootstrapping_factor"],
                "entropy_coef": float(a2c["l_en"]),
                "learning_rate": float(a2c["learning_rate"]),
                "anneal_learning_rate": False,
            }
    return None
