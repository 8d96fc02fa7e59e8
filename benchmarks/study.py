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
from jaxrl_course.experiment import program
from jaxrl_course.experiment.judge import Judge


def wall(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], float]:
    def timed() -> float:
        began = time.perf_counter()
        function(*args, progress=False, **options)
        return time.perf_counter() - began

    return timed


def evaluations() -> dict[str, Any]:
    """A whole call with ten evaluations over one with none, each less its episodes' time."""
    scores, playing = Judge._scores, []

    def timed_scores(*args: Any) -> Any:
        began, found = time.perf_counter(), scores(*args)
        playing.append(time.perf_counter() - began)
        return found

    def less_episodes(call: Callable[[], float]) -> Callable[[], float]:
        return lambda: playing.clear() or call() - sum(playing)

    found = {}
    for agent, task, seeds in (
        ("ppo", "CartPole-v1", 64),
        ("sac", "Pendulum-v1", 8),
        ("ppo", "Pendulum-v1", 1),
    ):
        plain, watched = (wall(rl.run, agent, task, seeds=seeds, evaluations=n) for n in (0, 10))
        plain()
        compiled = program._compile.cache_info().misses
        with mock.patch.object(Judge, "_scores", timed_scores):
            row = ratio(less_episodes(watched), less_episodes(plain), 21)
            less_episodes(watched)()
        found[f"{agent}, {task}, {seeds} seeds"] = row | {
            "episodes_seconds": sum(playing),
            "programs_compiled": program._compile.cache_info().misses - compiled,
        }
    return found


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
    """A search with its confirmation, over one sweep of as many settings, seeds and steps."""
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
    """The confirmed winner beside the defaults, on tasks for which the agent has no preset."""
    found = {}
    for agent, task, steps in (("a2c", "Acrobot-v1", 50_000), ("ppo", "Reacher-misc", 50_000)):
        assert rl.preset(agent, task) == rl.preset(agent)
        study = rl.tune(agent, task, SEARCH["space"], steps, 64, 4, progress=False)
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
