"""PPO on an Atari game in Stable-Baselines3, which is given ale-py's vector environment too.

Its own wrappers preprocess in Python, and are slower. The second argument is PyTorch's memory
format: `channels_last` or `contiguous_format`.
"""

import sys
import time
from typing import Any

import numpy as np
import torch
from ale_py import AtariVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv
from workloads import WORKLOADS, serve


class Games(VecEnv):
    def __init__(self, game: str, count: int) -> None:
        protocol = {"repeat_action_probability": 0.25, "noop_max": 0, "use_fire_reset": False}
        self.games = AtariVectorEnv(game, count, autoreset_mode="SameStep", **protocol)
        super().__init__(count, self.games.single_observation_space, self.games.single_action_space)

    def reset(self) -> np.ndarray:
        return self.games.reset(seed=0)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.games.send(actions)

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self.games.recv()
        return obs, reward.astype(np.float32), terminated | truncated, [{} for _ in obs]

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def main(work: dict[str, Any], memory_format: str) -> None:
    game, layout = work["env"].partition("/")[2][:-3].lower(), getattr(torch, memory_format)

    def train() -> float:
        envs = Games(game, work["num_envs"])
        model = PPO(
            "CnnPolicy",
            envs,
            n_steps=work["rollout_length"],
            batch_size=work["num_envs"] * work["rollout_length"] // work["minibatches"],
            n_epochs=work["epochs"],
            learning_rate=2.5e-4,
            clip_range=0.1,
            ent_coef=0.01,
            device="cpu",
        )
        convolutions = model.policy.features_extractor.cnn.to(memory_format=layout)
        convolutions.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=layout))
        model.learn(1)  # As on our side, the iteration that opens the games is not timed.
        began = time.perf_counter()
        model.learn(work["steps"], reset_num_timesteps=False)
        return time.perf_counter() - began

    serve(0.0, train, lambda: {"returns": [float("nan")], "steps": work["steps"]})


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], sys.argv[2])
