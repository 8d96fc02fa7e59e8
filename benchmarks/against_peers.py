"""jaxrl-course beside rejax, Stable-Baselines3 and its own last release, taking turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from peers.workloads import WORKLOADS

PEERS = Path(__file__).parent / "peers"
REJAX, SB3 = (PEERS.parent.parent / f".venv-{name}" / "bin" / "python" for name in ("rejax", "sb3"))
ROUNDS = 3
RELEASE, RELEASE_ROUNDS = "baab95c", 15  # A small difference takes more rounds to see.


class Side:
    def __init__(self, python: Any, script: str, workload: str, **variables: str) -> None:
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(
            [python, PEERS / script, workload], text=True, env=os.environ | variables, **pipes
        )
        self.compile_seconds, self.times = self.answer(), []

    def answer(self) -> Any:
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.errors.seek(0)
        raise RuntimeError(self.errors.read())

    def ask(self, request: str) -> Any:
        print(request, file=self.process.stdin, flush=True)
        return self.answer()

    def finish(self, seeds: int) -> dict[str, Any]:
        score, seconds = self.ask("score"), statistics.median(self.times)
        self.process.communicate()
        return {
            "steps_per_second": seeds * score["steps"] / seconds,
            "solved_seeds_per_second": sum(x >= 475 for x in score["returns"]) / seconds,
            "spread": (max(self.times) - min(self.times)) / seconds,
            "compile_seconds": self.compile_seconds,
            "median_return": statistics.median(score["returns"]),
            "steps": score["steps"],
        }


def beside_rejax(name: str) -> dict[str, Any]:
    sides = {
        "ours": Side(sys.executable, "with_ours.py", name),
        "rejax": Side(REJAX, "with_rejax.py", name),
    }
    for _ in range(ROUNDS):
        for side in sides.values():
            side.times.append(side.ask("train"))
    found = {label: side.finish(WORKLOADS[name]["seeds"]) for label, side in sides.items()}
    measure = "solved_seeds_per_second" if name == "solved" else "steps_per_second"
    return {"ratio": found["ours"][measure] / found["rejax"][measure], **found}


def rejax() -> dict[str, Any]:
    return {name: beside_rejax(name) for name in WORKLOADS}


def release() -> dict[str, Any]:
    """Our speed over the last release's: the median of pairs, whose order alternates."""
    found = {}
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=PEERS.parent.parent)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for name in ("W1", "W2", "W3", "W4"):
            ours = Side(sys.executable, "with_ours.py", name)
            theirs = Side(sys.executable, "with_ours.py", name, PYTHONPATH=old)
            for turn in range(RELEASE_ROUNDS):
                for side in (ours, theirs) if turn % 2 else (theirs, ours):
                    side.times.append(side.ask("train"))
            ratios = [a / b for a, b in zip(theirs.times, ours.times, strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            found[name] = {
                "ratio": middle,
                "quartiles": [low, high],
                "ours": ours.finish(WORKLOADS[name]["seeds"]),
                "release": theirs.finish(WORKLOADS[name]["seeds"]),
            }
    return found


def cold_start() -> dict[str, Any]:
    """One solved seed, from the start of the process: with an empty cache, again, and in SB3."""
    command = [
        sys.executable,
        "-m",
        "jaxrl_course",
        "train",
        "ppo",
        "CartPole-v1",
        "--first-seed",
        "1000",
        "--json",
    ]
    found = {}
    with tempfile.TemporaryDirectory() as cache:
        for label in ("cold", "again"):
            began = time.perf_counter()
            output = subprocess.run(
                command, env=os.environ | {"XDG_CACHE_HOME": cache}, capture_output=True, check=True
            )
            report = json.loads(output.stdout)
            found[label] = {
                "seconds": time.perf_counter() - began,
                "compile_seconds": report["compile_seconds"],
                "return": report["returns"][0],
            }
    theirs = json.loads(subprocess.check_output([SB3, PEERS / "with_sb3.py", str(time.time())]))
    return found | {
        "sb3": theirs,
        "ratio": theirs["seconds"] / found["cold"]["seconds"],
        "compile_again_over_first": found["again"]["compile_seconds"]
        / found["cold"]["compile_seconds"],
    }
