"""Presets for other libraries' tasks, tuned for two CPU cores."""

from typing import Any

_CARTPOLE = {
    "num_envs": 256,
    "rollout_length": 32,
    "minibatches": 8,
    "learning_rate": 1e-3,
    "entropy_coef": 0.003,
    "clip_range": 0.3,
    "max_grad_norm": 1.0,
    "normalize_rewards": False,
    "reward_scale": 0.1,
    "squash_actions": True,
}
_SPREAD = {"steps": 1_000_000, "num_envs": 32, "gamma": 0.9, "learning_rate": 2e-3}
_GRID = {"hidden": (64,), "activation": "relu", "shared_torso": True}

# (agent, task) -> settings, with the budget as `steps`
LIBRARY_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "playground/CartpoleBalance"): {**_CARTPOLE, "steps": 2_000_000},
    # With twice these steps, some seeds lose what they have learned.
    ("ppo", "playground/CartpoleSwingup"): {
        **_CARTPOLE,
        "steps": 2_500_000,
        "stagger_episodes": True,
    },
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
    ("ppo", "jumanji/Snake-v1"): {
        **_GRID,
        "steps": 300_000,
        "num_envs": 64,
        "rollout_length": 32,
        "epochs": 2,
        "minibatches": 8,
        "gamma": 0.97,
    },
    # PPO earns more while it samples, but scored less than this with its likeliest actions.
    ("pqn", "craftax/Craftax-Classic-Symbolic-v1"): {
        "steps": 1_800_000,
        "hidden": (128, 64),
        "num_envs": 64,
        "rollout_length": 16,
        "epochs": 2,
        "minibatches": 4,
        "gamma": 0.9,
        "trace_lambda": 0.5,
        "exploration_fraction": 0.15,
    },
    ("ppo", "navix/Navix-DoorKey-5x5-v0"): {**_GRID, "steps": 400_000, "num_envs": 32},
    **{(name, "jaxmarl/MPE_simple_spread_v3"): _SPREAD for name in ("ippo", "mappo")},
    ("ppo", "gymnasium/CartPole-v1"): {"steps": 50_000},
    ("ppo", "gymnasium/LunarLander-v3"): {
        "steps": 600_000,
        "rollout_length": 256,
        "minibatches": 16,
        "gamma": 0.999,
        "trace_lambda": 0.98,
        "learning_rate": 1.5e-3,
    },
}
