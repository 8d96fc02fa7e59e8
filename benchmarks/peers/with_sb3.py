"""One CartPole seed in Stable-Baselines3, with the tuned settings of its RL Zoo.

It prints the seconds from the interpreter's start until the policy is first seen to be solved. The
time taken by those checks is left out.
"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


class Watch(BaseCallback):
    """Checks the policy every 2,048 steps, and stops training once it is solved."""

    solved_at: float | None = None
    checking = 0.0

    def score(self) -> float:
        envs = make_vec_env("CartPole-v1", n_envs=16, seed=1)
        return float(evaluate_policy(self.model, envs, 16)[0])

    def elapsed(self) -> float:
        return time.time() - float(sys.argv[1]) - self.checking

    def _on_step(self) -> bool:
        if self.num_timesteps % 2048 == 0:
            began, elapsed = time.time(), self.elapsed()
            self.solved_at = elapsed if self.score() >= 475 else None
            self.checking += time.time() - began
        return self.solved_at is None


torch.set_num_threads(1)  # Networks this small gain nothing from more.
model = PPO(
    "MlpPolicy",
    make_vec_env("CartPole-v1", n_envs=8),
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=lambda left: 1e-3 * left,
    clip_range=lambda left: 0.2 * left,
    seed=1000,
    device="cpu",
)
watch = Watch()
model.learn(100_000, callback=watch)
print(json.dumps(watch.solved_at))
