"""Presets for Atari."""

from typing import Any

EVERY_GAME = "atari/*"

# Rewards are clipped already, and a game is far shorter than its time limit.
_COMMON = {"normalize_rewards": False, "steps": 10_000_000}
_ON_POLICY = _COMMON | {"stagger_episodes": False, "learning_rate": 2.5e-4}
# Schulman et al. (2017), with the four epochs of Baselines and CleanRL
_PPO = _ON_POLICY | {
    "shared_torso": True,
    "num_envs": 8,
    "rollout_length": 128,
    "clip_range": 0.1,
}
# Gallici et al. (2024)
_PQN = _ON_POLICY | {
    "num_envs": 128,
    "rollout_length": 32,
    "epochs": 2,
    "minibatches": 32,
    "trace_lambda": 0.65,
    "epsilon_end": 0.001,
    "exploration_fraction": 0.1,
    "anneal_learning_rate": False,
}
# Mnih et al. (2015), with Adam as in Stable-Baselines3's RL Zoo: an update for every four steps
_DQN = _COMMON | {
    "num_envs": 8,
    "updates_per_step": 2,
    "batch_size": 32,
    "buffer_size": 1_000_000,
    "warmup_steps": 80_000,
    "target_period": 8_000,
    "learning_rate": 1e-4,
    "anneal_learning_rate": False,
    "epsilon_end": 0.01,
    "exploration_fraction": 0.1,
    "max_grad_norm": 10.0,
}

PUBLISHED: dict[str, dict[str, Any]] = {"ppo": _PPO, "pqn": _PQN, "dqn": _DQN}

# For a laptop: a buffer of 0.8 GB, and as many environments as a few cores can use.
_ON_A_CPU = PUBLISHED | {
    "dqn": _DQN | {"buffer_size": 100_000},
    "pqn": _PQN | {"num_envs": 32, "minibatches": 8},
}
_PONG = _ON_A_CPU["pqn"] | {
    "steps": 2_000_000,
    "learning_rate": 4e-4,
    "anneal_learning_rate": True,
    "trace_lambda": 0.8,
    "epsilon_end": 0.01,
}

TUNED: dict[tuple[str, str], dict[str, Any]] = {
    **{(agent, EVERY_GAME): settings for agent, settings in _ON_A_CPU.items()},
    ("pqn", "atari/Pong-v5"): _PONG,
}


def advised(agent: str, name: str) -> dict[str, Any] | None:
    return PUBLISHED.get(agent)
