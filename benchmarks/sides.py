"""The sides of a comparison: processes that hold a compiled workload, and train it in turn."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import processor
from arithmetic import flops_a_step
from peers.agents import agent_for
from peers.workloads import WORKLOADS

import jaxrl_course as rl

PEERS = Path(__file__).parent / "peers"
ROOT = PEERS.parent.parent
REJAX, SB3, BRAX, TRL = (
    ROOT / f".venv-{name}" / "bin" / "python" for name in ("rejax", "sb3", "brax", "trl")
)
RELEASE = "50957f8"
ROUNDS = 5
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
            "steps": len(score["returns"]) * score["steps"],
            "steps_per_second": len(score["returns"]) * score["steps"] / seconds,
            "solved_seeds_per_second": sum(x >= SOLVED for x in score["returns"]) / seconds,
            "compile_seconds": self.compile_seconds,
            "median_return": statistics.median(score["returns"]),
            "seconds": self.times,
            **({"each_seed": score["each"]} if "each" in score else {}),
        }


def ours(workload: str, *variant: str, **variables: str) -> Side:
    return Side(sys.executable, "with_ours.py", workload, *variant, **variables)


def take_turns(sides: list[Side], rounds: int) -> None:
    for turn in range(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            side.times.append(side.ask("train"))


def compared(
    sides: dict[str, Side], baselines: list[str], instructions: str, flops: float | None
) -> dict[str, Any]:
    """Five rounds, in which the processor's peak takes its turn too. `flops` are a step's.

    A ratio or a share is the median of the rounds' own.
    """
    peaks = []
    for turn in range(ROUNDS):
        take_turns(list(sides.values())[:: -1 if turn % 2 else 1], 1)
        peaks.append(processor.peak(instructions))
    found = {label: side.finish() for label, side in sides.items()}
    rates = {k: x["steps"] / np.array(x["seconds"]) for k, x in found.items()}
    for label, x in found.items():
        for base in set(baselines) - {label}:
            x[f"over {base}"] = np.median(rates[label] / rates[base])
        if flops and peaks[0]:
            x["share_of_peak"] = np.median(flops * rates[label] / peaks)
    return found | {"flops_a_step": flops, "peak_flops": peaks[0] and np.median(peaks)}


def flops_of(workload: str) -> float | None:
    work = WORKLOADS[workload]
    if work.get("preset"):
        return None
    agent = agent_for(work)
    # Updates begin with the step that ends the warm-up.
    learning = 1 - max(0, getattr(agent, "warmup_steps", 0) - agent.num_envs) / work["steps"]
    return learning * flops_a_step(agent, rl.make(work["env"]))


def on_each_instruction_set(part: Callable[..., dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    """`part(instructions, **variables)` for each, where the variables hold a side to them."""
    return lambda: {
        f"{name}, {instructions}": figures
        for instructions, variables in processor.instruction_sets().items()
        for name, figures in part(instructions, **variables).items()
    }


@contextlib.contextmanager
def released() -> Iterator[dict[str, str]]:
    """The environment variables that make a process import the last release, with its kernel."""
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=old, check=True, capture_output=True)
        yield {"PYTHONPATH": old}
