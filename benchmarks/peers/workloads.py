"""The reference workloads, and the protocol of the processes that run them.

Both sides get separate 64x64 float32 networks, the same steps, batch sizes and number of gradient
updates, and no normalisation or evaluation while they are timed. This file imports neither side.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

_PPO = {"agent": "ppo", "env": "CartPole-v1", "epochs": 4, "minibatches": 4, "activation": "tanh"}
_REPLAY = {"num_envs": 8, "batch_size": 128, "warmup_steps": 128, "activation": "relu", "seeds": 16}
_DQN = {**_REPLAY, "agent": "dqn", "env": "CartPole-v1", "updates_per_step": 2, "steps": 12_288}
_PENDULUM = {
    **_REPLAY,
    "env": "Pendulum-v1",
    "updates_per_step": 4,
    "buffer_size": 51_200,
    "steps": 5120,
}

WORKLOADS: dict[str, dict[str, Any]] = {
    "W1": {
        **_PPO,
        "seeds": 64,
        "num_envs": 4,
        "rollout_length": 128,
        "steps": 24_576,
        "learning_rate": 2.5e-4,
    },
    "W2": {
        **_PPO,
        "seeds": 1,
        "num_envs": 2048,
        "rollout_length": 16,
        "steps": 1_048_576,
        "learning_rate": 1e-3,
    },
    "W3": {**_DQN, "buffer_size": 51_200, "learning_rate": 1e-3},
    "W3-small": {**_DQN, "buffer_size": 1024, "learning_rate": 1e-3},
    "W4": {**_PENDULUM, "agent": "sac", "learning_rate": 3e-3},
    "PQN": {
        **_PPO,
        "agent": "pqn",
        "activation": "relu",
        "seeds": 16,
        "num_envs": 32,
        "rollout_length": 32,
        "steps": 49_152,
        "learning_rate": 1e-3,
    },
    "TD3": {**_PENDULUM, "agent": "td3", "learning_rate": 3e-3},
    # Not equal work: each side with the CartPole settings that it ships.
    "solved": {"agent": "ppo", "env": "CartPole-v1", "seeds": 32, "shipped": True},
}


def serve(compile_seconds: float, train: Callable[[], float], score: Callable[[], Any]) -> None:
    """Answer one line of JSON for each request, so that the two sides can take turns."""
    print(json.dumps(compile_seconds), flush=True)
    for request in sys.stdin:
        print(json.dumps({"train": train, "score": score}[request.strip()]()), flush=True)
