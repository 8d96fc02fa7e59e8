"""One seed of a SAC workload in SBX, which steps Gymnasium's environments from Python.

The second argument is how many steps it takes between calls of its compiled updates. Their number
is the same either way, and fewer calls may be faster.
"""

import sys
import time
from typing import Any

from sbx import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from workloads import WORKLOADS, serve


def main(work: dict[str, Any], period: int) -> None:
    latest = {}
    # A new model compiles again, so its first two calls of the updates are left out of its time.
    untimed = work["warmup_steps"] + 2 * period * work["num_envs"]

    def start() -> float:
        began = time.perf_counter()
        latest["model"] = SAC(
            "MlpPolicy",
            make_vec_env(work["env"], work["num_envs"], seed=1000),
            **{name: work[name] for name in ("learning_rate", "buffer_size", "batch_size")},
            learning_starts=work["warmup_steps"],
            train_freq=period,
            gradient_steps=period * work["updates_per_step"],
            tau=0.01,
            policy_kwargs={"net_arch": list(work.get("hidden", (64, 64)))},
            seed=1000,
        ).learn(untimed)
        return time.perf_counter() - began

    def train() -> float:
        start()
        began = time.perf_counter()
        latest["model"].learn(work["steps"] - untimed, reset_num_timesteps=False)
        return time.perf_counter() - began

    def score() -> dict[str, Any]:
        mean, _ = evaluate_policy(latest["model"], make_vec_env(work["env"], 32, seed=1), 32)
        return {"returns": [float(mean)], "steps": latest["model"].num_timesteps}

    serve(start(), train, score)


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], int(sys.argv[2]))
