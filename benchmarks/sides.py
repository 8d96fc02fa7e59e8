"""The sides of a comparison: processes that hold a compiled workload, and train it in turn."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

PEERS = Path(__file__).parent / "peers"
ROOT = PEERS.parent.parent
REJAX, SB3, BRAX = (ROOT / f".venv-{name}" / "bin" / "python" for name in ("rejax", "sb3", "brax"))
RELEASE = "50957f8"
SOLVED = 475  # a CartPole return


class Side:
    def __init__(
        self, python: Any, script: str, workload: str, *more: str, **variables: str
    ) -> None:
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(
            [python, PEERS / script, workload, *more],
            text=True,
            env=os.environ | variables,
            **pipes,
        )
        self.layout = more
        self.compile_seconds, self.times = self.answer(), []

    def answer(self) -> Any:
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.errors.seek(0)
        raise RuntimeError(self.errors.read())

    def ask(self, request: str) -> Any:
        print(request, file=self.process.stdin, flush=True)
        return self.answer()

    def finish(self) -> dict[str, Any]:
        score, seconds = self.ask("score"), statistics.median(self.times)
        self.process.communicate()
        if score["backend"] != jax.default_backend():
            raise RuntimeError(f"{self.process.args} ran on {score['backend']}, and we do not.")
        return {
            "layout": self.layout,
            "steps_per_second": len(score["returns"]) * score["steps"] / seconds,
            "solved_seeds_per_second": sum(x >= SOLVED for x in score["returns"]) / seconds,
            "compile_seconds": self.compile_seconds,
            "median_return": statistics.median(score["returns"]),
            "seconds": self.times,
            **({"each_seed": score["each"]} if "each" in score else {}),
        }


def ours(workload: str, **variables: str) -> Side:
    return Side(sys.executable, "with_ours.py", workload, **variables)


def take_turns(sides: list[Side], rounds: int) -> None:
    for turn in range(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            side.times.append(side.ask("train"))


@contextlib.contextmanager
def released() -> Iterator[dict[str, str]]:
    """The environment variables that make a process import the last release, with its kernel."""
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=old, check=True, capture_output=True)
        yield {"PYTHONPATH": old}
