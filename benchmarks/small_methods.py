"""The textbook experiments beside Python and NumPy, and a reward model on a million rows.

The two loops take one seed at a time, so a sample of seeds gives their rate. `lists` is the
fastest plain Python we could write. `arrays` calls NumPy on every step, as textbook code does.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import jaxrl_course as rl
from jaxrl_course.envs.gridworld import parse

PULLS, CLIFF_STEPS = 1000, 20_000
# name -> (epsilon, first estimate, constant step or None)
METHODS = {
    "greedy": (0.0, 0.0, None),
    "epsilon": (0.1, 0.0, None),
    "optimistic": (0.0, 5.0, 0.1),
    "ucb": (0.0, 0.0, None),
    "gradient": (0.0, 0.0, 0.1),
}


def bandit_lists(method: str) -> float:
    epsilon, first, rate = METHODS[method]
    arms, total = range(10), 0.0
    means, q, pulls = [random.gauss(0, 1) for _ in arms], [first] * 10, [0] * 10
    for t in range(1, PULLS + 1):
        if method == "gradient":
            weights = [math.exp(x) for x in q]
            (arm,) = random.choices(arms, weights)
        elif random.random() < epsilon:
            arm = random.choice(arms)
        else:
            scores = q
            if method == "ucb":
                scores = [
                    x + 2 * math.sqrt(math.log(t) / n) if n else 1e9
                    for x, n in zip(q, pulls, strict=True)
                ]
            best = max(scores)
            arm = random.choice([a for a in arms if scores[a] == best])
        reward = random.gauss(means[arm], 1)
        total, pulls[arm] = total + reward, pulls[arm] + 1
        if method == "gradient":
            step, norm = rate * (reward - total / t), sum(weights)
            q = [x + step * ((a == arm) - weights[a] / norm) for a, x in enumerate(q)]
        else:
            q[arm] += (rate or 1 / pulls[arm]) * (reward - q[arm])
    return total / PULLS


def greedy(q: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    among = (q == q.max(-1, keepdims=True)) | (rng.random((len(q), 1)) < epsilon)
    return (among * rng.random(q.shape)).argmax(-1)


def bandit_arrays(method: str, seeds: int) -> float:
    (epsilon, first, rate), rng, rows = METHODS[method], np.random.default_rng(), np.arange(seeds)
    means, q, pulls = (
        rng.normal(size=(seeds, 10)),
        np.full((seeds, 10), first),
        np.zeros((seeds, 10)),
    )
    total = np.zeros(seeds)
    for t in range(1, PULLS + 1):
        if method == "gradient":
            probs = np.exp(q) / np.exp(q).sum(1, keepdims=True)
            arm = (probs.cumsum(1) > rng.random((seeds, 1))).argmax(1)
        else:
            arm = greedy(
                q + 2 * np.sqrt(np.log(t) / (pulls + 1e-12)) if method == "ucb" else q, epsilon, rng
            )
        reward = means[rows, arm] + rng.normal(size=seeds)
        total += reward
        pulls[rows, arm] += 1
        if method == "gradient":
            q += rate * (reward - total / t)[:, None] * ((np.arange(10) == arm[:, None]) - probs)
        else:
            q[rows, arm] += (rate or 1 / pulls[rows, arm]) * (reward - q[rows, arm])
    return total.mean() / PULLS


CLIFF = parse(rl.make("CliffWalking-v0").layout)
FALLS, ENDS = CLIFF.cells[CLIFF.entered] == "C", CLIFF.terminal[CLIFF.entered]
NEXT, REWARD = np.where(FALLS | ENDS, CLIFF.starts[0], CLIFF.entered), np.where(FALLS, -100.0, -1.0)


def cliff_lists() -> float:
    after, reward, ends = NEXT.tolist(), REWARD.tolist(), ENDS.tolist()
    q, s, episodes = [[0.0] * 4 for _ in after], int(CLIFF.starts[0]), 0
    for _ in range(CLIFF_STEPS):
        best = max(q[s])
        a = random.choice(
            range(4) if random.random() < 0.1 else [a for a in range(4) if q[s][a] == best]
        )
        q[s][a] += 0.5 * (reward[s][a] + (0 if ends[s][a] else max(q[after[s][a]])) - q[s][a])
        s, episodes = after[s][a], episodes + ends[s][a]
    return episodes


def cliff_arrays(seeds: int) -> float:
    rng, rows, episodes = np.random.default_rng(), np.arange(seeds), 0
    q, s = np.zeros((seeds, *NEXT.shape)), np.full(seeds, CLIFF.starts[0])
    for _ in range(CLIFF_STEPS):
        a = greedy(q[rows, s], 0.1, rng)
        after, ends = NEXT[s, a], ENDS[s, a]
        q[rows, s, a] += 0.5 * (REWARD[s, a] + ~ends * q[rows, after].max(1) - q[rows, s, a])
        s, episodes = after, episodes + ends.sum()
    return episodes / seeds


def beside(
    agents: list[Any],
    task: str,
    steps: int,
    seeds: int,
    lists: Callable[[], Any],
    arrays: Callable[[int], Any],
) -> dict[str, Any]:
    def clocked(work: Callable[[], Any], times: int) -> tuple[float, float]:
        began = time.perf_counter()
        score = float(np.mean([work() for _ in range(times)]))
        return (time.perf_counter() - began) / times, score

    results = [
        rl.run(agent, task, steps, seeds, eval_episodes=0, progress=False) for agent in agents
    ]
    ours, (vectorised, score) = (
        sum(x.train_seconds for x in results),
        clocked(lambda: arrays(seeds), 1),
    )
    return {
        "seconds": ours,
        "compile_seconds": sum(x.compile_seconds for x in results),
        "loop_with_lists_over_ours": clocked(lists, 20)[0] * seeds / ours,
        "loop_with_arrays_over_ours": clocked(lambda: arrays(1), 3)[0] * seeds / ours,
        "numpy_over_seeds_over_ours": vectorised / ours,
        "mean_reward_or_episodes_in_numpy": score,
    }


def tabular() -> dict[str, Any]:
    bandits = [
        rl.EpsilonGreedy(epsilon=0.0),
        "epsilon-greedy",
        "optimistic",
        "ucb",
        "gradient-bandit",
    ]
    return {
        "testbed": beside(
            bandits,
            "Bandit-v0",
            PULLS,
            2000,
            lambda: [bandit_lists(x) for x in METHODS],
            lambda n: [bandit_arrays(x, n) for x in METHODS],
        ),
        "cliff": beside(
            ["q-learning"], "CliffWalking-v0", CLIFF_STEPS, 500, cliff_lists, cliff_arrays
        ),
    }


def reward_model() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        pd.concat([pd.read_csv(rl.preferences.sample_file())] * 500).to_csv(
            f"{folder}/a.csv", index=False
        )
        began = time.perf_counter()
        report = json.loads(
            subprocess.check_output(
                [sys.executable, "-m", "jaxrl_course", "reward-model", f"{folder}/a.csv", "--json"]
            )
        )
        return {
            "comparisons": report["train_count"] + report["held_out_count"],
            "seconds": time.perf_counter() - began,
        }
