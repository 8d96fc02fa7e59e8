"""Presets for Brax's tasks, and Brax's settings translated into ours."""

import math
from collections.abc import Mapping
from typing import Any

TUNED: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "brax/inverted_pendulum"): {"steps": 300_000, "num_envs": 64, "minibatches": 16},
    ("ppo", "brax/hopper"): {
        "steps": 600_000,
        "num_envs": 64,
        "minibatches": 16,
        "epochs": 8,
        "gamma": 0.995,
        "learning_rate": 1.5e-3,
        "entropy_coef": 0.0,
    },
}

_COMMON = {"activation": "swish", "anneal_learning_rate": False, "normalize_rewards": False}

# From Brax's training notebook, in the order of these names.
_PPO_NAMES = (
    *("num_timesteps", "reward_scaling", "unroll_length", "num_minibatches"),
    *("num_updates_per_batch", "discounting", "learning_rate", "entropy_cost"),
    *("num_envs", "batch_size"),
)
_PPO = {
    "inverted_pendulum": (2e6, 10, 5, 32, 4, 0.97, 3e-4, 1e-2, 2048, 1024),
    "inverted_double_pendulum": (20e6, 10, 5, 32, 4, 0.97, 3e-4, 1e-2, 2048, 1024),
    "ant": (50e6, 10, 5, 32, 4, 0.97, 3e-4, 1e-2, 4096, 2048),
    "humanoid": (50e6, 0.1, 10, 32, 8, 0.97, 3e-4, 1e-3, 2048, 1024),
    "humanoidstandup": (100e6, 0.1, 15, 32, 8, 0.97, 6e-4, 1e-2, 2048, 1024),
    "halfcheetah": (50e6, 1, 20, 32, 8, 0.95, 3e-4, 1e-3, 2048, 512),
    "pusher": (50e6, 5, 30, 16, 8, 0.95, 3e-4, 1e-2, 2048, 512),
}
_SAC_NAMES = ("num_timesteps", "reward_scaling", "batch_size", "grad_updates_per_step")
_SAC = {"hopper": (6_553_600, 30, 512, 64), "walker2d": (7_864_320, 5, 128, 32)}
_SAC_COMMON = {
    "discounting": 0.997,
    "learning_rate": 6e-4,
    "num_envs": 128,
    "max_replay_size": 2**20,
    "min_replay_size": 8192,
}


def advised(agent: str, name: str) -> dict[str, Any] | None:
    """The settings of Brax's training notebook."""
    if agent == "ppo" and name in _PPO:
        return from_ppo_config(dict(zip(_PPO_NAMES, _PPO[name], strict=True)))
    if agent == "sac" and name in _SAC:
        return from_sac_config(_SAC_COMMON | dict(zip(_SAC_NAMES, _SAC[name], strict=True)))
    return None


def from_ppo_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Brax gathers several short unrolls in each environment. Here they are one rollout."""
    unrolls = config["batch_size"] * config["num_minibatches"] // config["num_envs"]
    networks = config.get("network_factory", {})
    return _COMMON | {
        "steps": int(config["num_timesteps"]),
        "hidden": tuple(networks.get("policy_hidden_layer_sizes", (32,) * 4)),
        "critic_hidden": tuple(networks.get("value_hidden_layer_sizes", (256,) * 5)),
        "critic_gain": 0.0,  # A robot's first rewards are far smaller than a new critic's noise.
        "state_dependent_std": True,
        "initial_std": math.log(2),  # Brax's is the softplus of an output that begins near 0.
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


def from_sac_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return _COMMON | {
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
