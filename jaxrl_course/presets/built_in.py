"""Presets for our own tasks and gymnax's, and the step budgets of tasks with no preset."""

from typing import Any

# The budget where no preset is tuned: 50,000 steps, but for these.
DEFAULT_STEPS = {
    **dict.fromkeys(("ppo", "ippo", "mappo", "pqn", "trpo", "reinforce", "grpo"), 200_000),
    **dict.fromkeys(("a2c", "impala"), 500_000),
    **dict.fromkeys(("dpo", "bc", "cql", "iql"), 4_000),
    **dict.fromkeys(("epsilon-greedy", "optimistic", "ucb", "gradient-bandit", "thompson"), 1_000),
    **dict.fromkeys(("nearest-order", "round-robin", "shortest-queue"), 1_000),
    **dict.fromkeys(("mpc", "linucb"), 5_000),
}

# The size of SimBa's paper, for any task.
LARGE_SIMBA = {
    "steps": 500_000,
    "hidden": (128,),
    "critic_hidden": (512, 512),
    "learning_rate": 1e-4,
    "anneal_learning_rate": False,
    "batch_size": 256,
    "num_envs": 1,
    "updates_per_step": 2,
    "buffer_size": 1_000_000,
    "warmup_steps": 5_000,
    "tau": 0.005,
}

_SMALL = {"hidden": (32, 32)}
_LONG_TRACE = {
    "hidden": (32, 32),
    "rollout_length": 32,
    "trace_lambda": 0.98,
    "learning_rate": 4e-3,
    "gamma": 0.995,  # With a shorter horizon, some seeds let the cart drift off the track.
}
_SCALED = {"normalize_rewards": False, "reward_scale": 0.1}
_PENDULUM = {"steps": 16_000, "gamma": 0.98}
_MEMORY = {
    "hidden": (16,),
    "recurrent": True,
    "num_envs": 32,
    "rollout_length": 32,
    "minibatches": 4,
}
_CLIFF = {"steps": 20_000, "gamma": 1.0, "learning_rate": 0.5}
_ROOMS = {"steps": 30_000, "gamma": 0.9, "learning_rate": 0.125}
_GAME = {"steps": 20_000, "hidden": (16,), "rollout_length": 16, "learning_rate": 3e-3}
_BUSINESS = {"num_envs": 64, "minibatches": 8, "learning_rate": 3e-3}
_MINATAR_GAMES = [f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")]
_MINATAR = {"hidden": (128,), "activation": "relu", "num_envs": 64, "minibatches": 16}

TUNED: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "GridWorld-v0"): {
        **_SMALL,
        "steps": 100_000,
        "learning_rate": 4e-3,
        "entropy_coef": 0.05,
    },
    ("ppo", "Bandit-v0"): {"steps": 30_000, "hidden": (16,), "learning_rate": 3e-3},
    ("ppo", "CartPole-v1"): {
        "steps": 49_152,
        "hidden": (32,),
        "epochs": 2,
        "learning_rate": 2e-2,
        "trace_lambda": 0.98,
        "gamma": 0.995,
        "normalize_observations": False,
    },
    ("ppo", "Acrobot-v1"): {
        **_SMALL,
        "steps": 300_000,
        "learning_rate": 5e-3,
        "entropy_coef": 0.005,
    },
    ("ppo", "Pendulum-v1"): {
        **_SMALL,
        "steps": 400_000,
        "epochs": 6,
        "rollout_length": 128,
        "gamma": 0.98,
    },
    ("ppo", "MountainCarContinuous-v0"): {
        **_SMALL,
        "steps": 200_000,
        "rollout_length": 256,
        "minibatches": 8,
        "gamma": 0.999,
        "entropy_coef": 0.0,
    },
    ("ppo", "TMaze-v0"): {**_MEMORY, "steps": 60_000, "learning_rate": 1e-2},
    ("ppo", "SpeedLimit-v0"): {
        "steps": 300_000,
        "hidden": (16,),
        "rollout_length": 50,
        "entropy_coef": 0.0,
        "cost_limit": 12.0,
    },
    # With a smaller network or less entropy, some seeds work until the battery is flat, and never
    # learn to charge.
    ("ppo", "Warehouse-v0"): {
        **_BUSINESS,
        "steps": 1_500_000,
        "hidden": (64, 64),
        "activation": "relu",
        "gamma": 0.985,
        "trace_lambda": 0.8,
        "learning_rate": 6e-3,
        "entropy_coef": 0.17,
    },
    ("ppo", "Routing-v0"): {**_BUSINESS, "steps": 600_000, "gamma": 0.97},
    ("ppo", "Tokens-v0"): {
        "steps": 150_000,
        "hidden": (32,),
        "num_envs": 128,
        "rollout_length": 8,
        "epochs": 2,
        "gamma": 1.0,
        "trace_lambda": 0.8,
        "learning_rate": 1e-2,
        "entropy_coef": 0.0,
        "kl_coef": 0.5,
        "normalize_observations": False,
        "normalize_rewards": False,
    },
    **{
        ("ppo", game): {
            **_MINATAR,
            "steps": 5_000_000,
            "epochs": 2,
            "minibatches": 8,
            "learning_rate": 3e-3,
            "shared_torso": True,
        }
        for game in _MINATAR_GAMES
        if game != "Breakout-MinAtar"
    },
    # The game has two starts and no chance, so a policy soon repeats two paths to their ends. Many
    # environments and much entropy keep it trying others.
    ("ppo", "Breakout-MinAtar"): {
        "steps": 10_000_000,
        "flatten_images": True,
        "normalize_observations": False,
        "hidden": (128, 128),
        "activation": "relu",
        "shared_torso": True,
        "num_envs": 512,
        "rollout_length": 32,
        "epochs": 2,
        "minibatches": 16,
        "learning_rate": 3e-3,
        "entropy_coef": 0.05,
    },
    ("dqn", "GridWorld-v0"): {"steps": 20_000, "gamma": 0.95, "normalize_rewards": False},
    ("dqn", "Bandit-v0"): {
        "steps": 16_000,
        "hidden": (16,),
        "updates_per_step": 1,
        "exploration_fraction": 0.5,
    },
    ("dqn", "CartPole-v1"): {
        **_SCALED,
        "steps": 50_000,
        "n_steps": 8,
        "gamma": 0.995,
        "reward_scale": 0.05,
        "epsilon_end": 0.2,
        "learning_rate": 3e-3,
    },
    ("dqn", "Acrobot-v1"): {
        **_SCALED,
        "steps": 200_000,
        "n_steps": 4,
        "gamma": 0.99,
        "updates_per_step": 1,
        "learning_rate": 3e-3,
        "epsilon_end": 0.02,
    },
    ("dqn", "MountainCar-v0"): {
        **_SCALED,
        "steps": 80_000,
        "n_steps": 4,
        "gamma": 0.99,
        "reward_scale": 0.05,
        "updates_per_step": 1,
        "target_period": 128,
        "epsilon_end": 0.01,
        "exploration_hold": 20,
        "warmup_steps": 4096,
    },
    ("dqn", "BitFlip-v0"): {"steps": 100_000, "hindsight": 4},
    ("rainbow", "CartPole-v1"): {
        **_SCALED,
        "steps": 40_000,
        "n_steps": 6,
        "gamma": 0.995,
        "reward_scale": 0.05,
        "epsilon_end": 0.2,
        "value_min": 0.0,
        "learning_rate": 1e-3,
    },
    ("sac", "GridWorld-v0"): {
        "steps": 20_000,
        "updates_per_step": 1,
        "warmup_steps": 4096,
        "gamma": 0.95,
        "target_entropy_share": 0.7,
        "layer_norm": True,
    },
    ("sac", "Pendulum-v1"): {**_PENDULUM, "learning_rate": 3e-3},
    ("td3", "Pendulum-v1"): _PENDULUM,
    ("ddpg", "Pendulum-v1"): _PENDULUM,
    ("mpc", "Pendulum-v1"): {"steps": 3_000},
    # A policy that never falls leaves no falls to learn from, so it keeps on exploring.
    ("pqn", "CartPole-v1"): {
        **_SMALL,
        "steps": 300_000,
        "activation": "tanh",
        "trace_lambda": 0.95,
        "gamma": 0.995,
        "epsilon_end": 0.3,
        "normalize_observations": False,
    },
    ("pqn", "TMaze-v0"): {**_MEMORY, "steps": 100_000, "learning_rate": 1e-2, "gamma": 0.9},
    **{
        ("pqn", game): {
            **_MINATAR,
            "steps": 9_900_000,
            "epochs": 1,
            "trace_lambda": 0.9,
            "learning_rate": 3e-3,
            "exploration_fraction": 0.1,
            "epsilon_end": 0.01,
            "normalize_rewards": False,
        }
        for game in _MINATAR_GAMES
    },
    ("reinforce", "GridWorld-v0"): {**_SMALL, "steps": 60_000, "learning_rate": 1e-2},
    ("a2c", "CartPole-v1"): {**_LONG_TRACE, "steps": 800_000},
    ("a2c", "Pendulum-v1"): {"steps": 1_000_000, "gamma": 0.98},
    ("impala", "CartPole-v1"): {**_LONG_TRACE, "steps": 800_000},
    ("trpo", "CartPole-v1"): {
        **_SMALL,
        "steps": 160_000,
        "gamma": 0.995,
        "trace_lambda": 0.98,
        "entropy_coef": 0.05,
    },
    # Guessing a door pays at once and inspecting only later, so the policy must stay random long.
    ("grpo", "ToolUse-v0"): {
        "steps": 400_000,
        "hidden": (32,),
        "groups": 16,
        "entropy_coef": 0.3,
        "learning_rate": 1e-2,
    },
    **{(name, "CliffWalking-v0"): _CLIFF for name in ("q-learning", "sarsa", "expected-sarsa")},
    **{(name, "FourRooms-v0"): _ROOMS for name in ("options", "q-learning")},
    **{(name, "MatrixGame-v0"): _GAME for name in ("ippo", "mappo")},
    ("linear-sarsa", "MountainCar-v0"): {
        "steps": 100_000,
        "gamma": 1.0,
        "epsilon": 0.0,
        "trace_lambda": 0.9,
        "learning_rate": 0.4,
        "anneal_learning_rate": True,
    },
    **{
        (name, "GridWorld-v0"): {"steps": 2_000, "gamma": 0.95, "reward_scale": 0.1}
        for name in ("cql", "iql")
    },
    **{
        (name, "Pendulum-v1"): {"steps": 6_000, "gamma": 0.98, "reward_scale": 0.1}
        for name in ("cql", "iql")
    },
}
