"""The doctor's steps, in the order of their worth, for as long as there is time."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from jaxrl_course.bench.doctor import checks, speeds
from jaxrl_course.bench.doctor.checks import Finding
from jaxrl_course.core.errors import one_line

FORMAT_VERSION = 1
_LEAST_STEP = 20.0  # seconds that a step is expected to take, before any has been timed


class Step(NamedTuple):
    name: str
    take: Callable[[], Finding]
    timed: tuple[str, int] | None = None  # the agent and the seeds, if its cost grows with them


def _steps() -> Iterator[Step]:
    """Memory is first, since an accelerator remembers only its highest use."""
    yield Step("Memory plan", checks.memory_holds)
    for agent in checks.LESSONS:
        yield Step(f"{agent.upper()} learns", partial(checks.learns, agent))
        yield Step(f"{agent.upper()} resumes", partial(checks.resumes, agent))
    # Each choice is tried with one agent before any is tried with the other.
    for agent, other, counts in (("ppo", "dqn", (8, 256, 4096)), ("dqn", "ppo", (8, 256, 2048))):
        for seeds in counts:
            timing = partial(speeds.throughput, agent, seeds)
            yield Step(f"{agent.upper()}, {seeds:,} seeds", timing, (agent, seeds))
        choices = speeds.alternatives().items()
        for (name, changes), tried in zip(choices, itertools.cycle((agent, other))):
            trial = partial(speeds.beside_the_default, tried, changes)
            yield Step(f"{tried.upper()}, {name}", trial)


def examine(seconds: float) -> Iterator[Finding]:
    """Each step's finding. One that might not end within `seconds` is skipped.

    A step is mostly compiling, so it is expected to take half as long again as the longest yet.
    """
    began, longest, rates = time.perf_counter(), _LEAST_STEP, {}
    for name, take, timed in _steps():
        started = time.perf_counter()
        training = (
            speeds.least_seconds(*timed, rates[timed[0]]) if timed and timed[0] in rates else 0
        )
        if started - began + 1.5 * (longest + training) > seconds:
            yield {"step": name, "found": "skipped, for lack of time", "skipped": True}
            continue
        try:
            finding = take()
        except Exception as error:  # On new hardware, the other steps are still worth having.
            finding = {"found": one_line(error)[:200], "passed": False, "error": str(error)}
        took = time.perf_counter() - started
        longest = max(longest, took - training)
        if timed and "steps_per_second" in finding:
            rates[timed[0]] = finding["steps_per_second"]
        yield {"step": name, **finding, "seconds": took}


def as_markdown(findings: list[Finding]) -> str:
    verdicts = {True: "passed", False: "**failed**", None: ""}
    rows = [(x["step"], x["found"].replace("|", "/"), verdicts[x.get("passed")]) for x in findings]
    header = [("Step", "Found", "Check"), ("---",) * 3]
    return "\n".join(f"| {' | '.join(row)} |" for row in header + rows)
