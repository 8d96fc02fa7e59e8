"""A Gymnasium workload in Stable-Baselines3. Each round trains the next seed.

The second argument is where its environments step, `dummy` or `subprocess`, and the third is
PyTorch's number of threads.
"""

import statistics
import sys
import time
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from workloads import WORKLOADS, serve


def main(work: dict[str, Any], where: str, threads: int) -> None:
    torch.set_num_threads(threads)
    id, models = work["env"].partition("/")[2], []
    kind = {"dummy": DummyVecEnv, "subprocess": SubprocVecEnv}[where]
    options = {"start_method": "fork"} if kind is SubprocVecEnv else {}

    def train() -> float:
        envs = make_vec_env(id, work["num_envs"], vec_env_cls=kind, vec_env_kwargs=options)
        model = PPO(
            "MlpPolicy",
            envs,
            n_steps=work["rollout_length"],
            batch_size=work["num_envs"] * work["rollout_length"] // work["minibatches"],
            n_epochs=work["epochs"],
            learning_rate=work["learning_rate"],
            gamma=work["gamma"],
            gae_lambda=work["trace_lambda"],
            ent_coef=work["entropy_coef"],
            seed=1000 + len(models),
            device="cpu",
        )
        began = time.perf_counter()
        models.append(model.learn(work["steps"]))
        seconds = time.perf_counter() - began
        envs.close()
        return seconds

    def score() -> dict[str, Any]:
        each = [float(evaluate_policy(x, make_vec_env(id, 16, seed=1), 16)[0]) for x in models]
        return {"returns": [statistics.median(each)], "steps": work["steps"], "each": each}

    serve(0.0, train, score)


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], sys.argv[2], int(sys.argv[3]))
