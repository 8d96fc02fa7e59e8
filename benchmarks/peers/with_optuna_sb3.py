"""The search of `workloads.SEARCH`, by Optuna over Stable-Baselines3.

It has a process of one thread on each core, so that no core waits for another. Like ours
it scores a trial after each third of its steps, and stops those below the median.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from typing import Any

import numpy as np
import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from workloads import SEARCH

SETTINGS, EPISODES = SEARCH["ppo"], 32
ITERATION = SETTINGS["num_envs"] * SETTINGS["rollout_length"]


def objective(trial: optuna.Trial) -> float:
    drawn = {
        name: trial.suggest_float(name, low, high, log=bool(log))
        for name, (low, high, *log) in SEARCH["space"].items()
    }
    models = [
        PPO(
            "MlpPolicy",
            make_vec_env(SEARCH["env"], SETTINGS["num_envs"]),
            n_steps=SETTINGS["rollout_length"],
            batch_size=ITERATION // SETTINGS["minibatches"],
            n_epochs=SETTINGS["epochs"],
            seed=seed,
            device="cpu",
            **drawn,
        )
        for seed in range(SEARCH["seeds"])
    ]
    envs = make_vec_env(SEARCH["env"], EPISODES)
    for third in (1, 2, 3):
        for model in models:
            model.learn(SEARCH["steps"] // 3, reset_num_timesteps=False)
        returns = np.sort([evaluate_policy(model, envs, EPISODES)[0] for model in models])
        score = float(returns[len(returns) // 4 : len(returns) - len(returns) // 4].mean())
        trial.set_user_attr("steps", models[0].num_timesteps)
        trial.report(score, third)
        if third < 3 and trial.should_prune():
            raise optuna.TrialPruned
    return score


def study_in(journal: str) -> Any:
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend(journal)),
        study_name="search",
        direction="maximize",
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
        load_if_exists=True,
    )


def work(journal: str, trials: int) -> None:
    torch.set_num_threads(1)
    study_in(journal).optimize(objective, trials)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    cores = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        study, began = study_in(f"{folder}/journal"), time.perf_counter()
        shares = [len(range(core, SEARCH["trials"], cores)) for core in range(cores)]
        with multiprocessing.get_context("fork").Pool(cores) as pool:
            pool.starmap(work, [(f"{folder}/journal", share) for share in shares])
        seconds, steps = (
            time.perf_counter() - began,
            sum(x.user_attrs["steps"] for x in study.trials),
        )
        print(json.dumps({"seconds": seconds, "best": study.best_value, "steps": steps}))
