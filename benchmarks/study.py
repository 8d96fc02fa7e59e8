"""What the parts of a study cost: evaluations, a search, and acting on one observation."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from engine import ratio
from peers.workloads import SEARCH
from sides import PEERS, SB3, Side, released, take_turns

import jaxrl_course as rl
from jaxrl_course.compiled import program
from jaxrl_course.experiment.batch import RunBatch


def wall(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], float]:
    def timed() -> float:
        began = time.perf_counter()
        function(*args, progress=False, **options)
        return time.perf_counter() - began

    return timed


def evaluations() -> dict[str, Any]:
    """A whole call with ten evaluations over one with none, each less its episodes' time.

    The cost is smaller than this machine's drift, so it takes the median of many pairs, in both
    orders. The host's own part, outside training and episodes, drifts far less.
    """
    found = {}
    for agent, task, seeds in (
        ("ppo", "CartPole-v1", 64),
        ("sac", "Pendulum-v1", 2),
        ("ppo", "Pendulum-v1", 1),
    ):
        calls = {n: wall(rl.run, agent, task, seeds=seeds, evaluations=n) for n in (0, 10)}
        calls[0]()
        compiled, times = program._compile.cache_info().misses, {0: [], 10: []}
        for turn in range(41):
            for count in (0, 10)[:: -1 if turn % 2 else 1]:
                times[count].append(_in_parts(calls[count]))
        plain, watched = (np.array(times[count]).T for count in (0, 10))
        ratios = (watched[0] + watched[1]) / (plain[0] + plain[1])
        found[f"{agent}, {task}, {seeds} seeds"] = {
            "ratio": np.median(ratios),
            "interval_of_ratio": np.sort(ratios)[[13, 27]].tolist(),  # 97%, by the sign test
            "plain_seconds": np.median(plain.sum(0)),
            "more_on_the_host": np.median(watched[0] - plain[0]),
            "more_in_episodes": np.median(watched[2] - plain[2]),
            "programs_compiled": program._compile.cache_info().misses - compiled,
        }
    return found


def _in_parts(call: Callable[[], float]) -> tuple[float, float, float]:
    """Its seconds on the host, in training, and in evaluation episodes."""
    spent = {"advance": 0.0, "evaluate": 0.0}

    def timing(cls: type, name: str) -> Any:
        method = getattr(cls, name)

        def timed(*args: Any, **options: Any) -> Any:
            began, result = time.perf_counter(), method(*args, **options)
            spent[name] += time.perf_counter() - began
            return result

        return mock.patch.object(cls, name, timed)

    with timing(RunBatch, "advance"), timing(RunBatch, "evaluate"):
        whole = call()
    return whole - sum(spent.values()), spent["advance"], spent["evaluate"]


def _search(**options: Any) -> Any:
    sizes = (SEARCH[name] for name in ("steps", "trials", "seeds"))
    agent = rl.PPO(**SEARCH["ppo"])
    return rl.tune(agent, SEARCH["env"], SEARCH["space"], *sizes, eval_episodes=32, **options)


def _grid(**options: Any) -> Any:
    (low, high, _), gammas = SEARCH["space"].values()
    sweep = {"learning_rate": np.geomspace(low, high, 8), "gamma": np.linspace(*gammas, 8)}
    agent, sizes = rl.PPO(**SEARCH["ppo"]), (SEARCH["steps"], SEARCH["seeds"])
    return rl.run(agent, SEARCH["env"], *sizes, sweep=sweep, eval_episodes=32, **options)


def _in_a_new_process(name: str) -> Callable[[], float]:
    def timed() -> float:
        began, code = time.perf_counter(), f"import study; study.{name}(progress=False)"
        subprocess.run([sys.executable, "-c", code], cwd=PEERS.parent, check=True)
        return time.perf_counter() - began

    return timed


def tune() -> dict[str, Any]:
    """A whole search, over one sweep of as many settings, seeds and steps."""
    cold = ratio(_in_a_new_process("_search"), _in_a_new_process("_grid"), 5)
    before = program._compile.cache_info().misses
    _search(progress=False)
    compiled = program._compile.cache_info().misses - before
    _grid(progress=False)
    return {
        "in a new process": cold,
        "compiled already": ratio(wall(_search), wall(_grid), 5),
        "programs compiled by the search": compiled,
    }


def tune_beside_sb3() -> dict[str, Any]:
    """Ours counts its start, its compiling and its confirmation. The peer's counts none."""
    before = _in_a_new_process("_search")()
    command = [SB3, PEERS / "with_optuna_sb3.py", str(len(os.sched_getaffinity(0)))]
    peer = json.loads(subprocess.check_output(command))
    seconds, table = (before + _in_a_new_process("_search")()) / 2, _search(progress=False).trials
    ours = {"seconds": seconds, "best": table["score"].max(), "steps": int(table["steps"].sum())}
    sides = {"ours": ours, "Optuna over Stable-Baselines3": peer}
    found = {
        k: x | {"trials_a_minute": 60 * SEARCH["trials"] / x["seconds"]} for k, x in sides.items()
    }
    return found | {"ratio": peer["seconds"] / seconds}


def tune_gain() -> dict[str, Any]:
    """The confirmed winner beside untuned settings, on tasks with no preset."""
    a2c = {"layer_norm": False, "learning_rate": 3e-3, "entropy_coef": 0.01, "trace_lambda": 0.95}
    found = {}
    for case in ("a2c Acrobot-v1", "ppo Reacher-misc", "a2c Pendulum-v1", "pqn Acrobot-v1"):
        agent, task = case.split()
        untuned = rl.preset(agent, stagger_episodes=False, **a2c if agent == "a2c" else {})
        study = rl.tune(untuned, task, SEARCH["space"], 50_000, 64, 4, progress=False)
        rows = study.summary().drop(columns="task").to_dict("records")
        found[f"{agent}, {task}"] = [study.best, *rows]
    return found


def act() -> dict[str, Any]:
    """Microseconds from one NumPy observation to a NumPy action, beside the last release."""
    found = {}
    with released() as old:
        for case in (
            "ppo CartPole-v1",
            "dqn CartPole-v1",
            "sac Pendulum-v1",
            "ppo Breakout-MinAtar",
        ):
            sides = [Side(sys.executable, "acting.py", *case.split(), **x) for x in ({}, old)]
            take_turns(sides, 41)
            now, then = (statistics.median(side.times) for side in sides)
            found[case] = {"ratio": now / then, "microseconds": now, "release_microseconds": then}
            for side in sides:
                side.process.communicate()
    return found
