"""Presets for Navix's tasks."""

from typing import Any

TUNED: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "navix/Navix-DoorKey-5x5-v0"): {
        "hidden": (64,),
        "activation": "relu",
        "shared_torso": True,
        "layer_norm": True,
        "gamma": 0.95,
        "steps": 600_000,
        "num_envs": 32,
    },
}
_PPO = {
    "normalize_observations": False,
    "normalize_rewards": False,
    "steps": 1_000_000,
    "rollout_length": 128,
    "epochs": 1,
    "minibatches": 8,
    "learning_rate": 2.5e-4,
}


def advised(agent: str, name: str) -> dict[str, Any] | None:
    """The defaults of Navix's own PPO."""
    return dict(_PPO) if agent == "ppo" else None
