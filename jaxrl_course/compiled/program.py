"""Compile the loop for a batch of runs.

A CPU gets one function that trains between any two iterations. A GPU would wait for the host on
every trip of such a loop, so an accelerator gets a few loops of fixed length: see `LoopPlan`.
"""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import register_backend_cache

from jaxrl_course.agents.agent import Agent, without_bulk
from jaxrl_course.agents.update_schedule import Updates, UpdateSchedule
from jaxrl_course.backends import lapack
from jaxrl_course.backends.compiling import compile_program, make_room_to_compile
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.loops import FixedLoop
from jaxrl_course.compiled import loop, program_cache
from jaxrl_course.compiled.layout import Arguments, Layout, is_native, size_setting
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.task import Task

FEW_RUNS = 2  # on a device. Starting and evaluating so few takes less time than compiling well.
_LONGEST_PERIOD = 2**15  # iterations of an update schedule
_MOST_KINDS = 8  # of iteration in one fixed loop. Each is another copy of the step to compile.


class Program(NamedTuple):
    """The compiled functions that begin, train and evaluate a batch of runs."""

    layout: Layout
    begin: Any  # (arguments, None) -> Run
    # A function for each loop of the `plan` or, without a plan, one for any span under None.
    # Each takes over the buffers of the old state.
    loops: dict[FixedLoop | None, Any]
    plan: "LoopPlan | None"
    evaluate: Any  # (arguments, State, which episodes) -> means by name
    template: loop.Run  # shapes and dtypes, over all slots
    memory: dict[Any, Any]  # XLA's account of each function. Asking for one takes milliseconds.

    def advance(
        self, arguments: Arguments, run: loop.Run, budget: loop.Budget, start: int, stop: int
    ) -> tuple[loop.Run, int]:
        """Train to iteration `stop`, or to the end of the fixed loop that holds it, and say which.

        Nothing here waits for the device.
        """
        numbers = loop.Budget(*map(np.int32, budget))
        if self.plan is None:
            return self.loops[None](arguments, run, numbers, np.int32(start), np.int32(stop)), stop
        for first, fixed in self.plan.cut(start, stop, budget.iterations):
            run = self.loops[fixed](arguments, run, numbers, np.int32(first))
            stop = first + fixed.trips
        return run, stop


def program_for(
    agent: Agent, task: Task, layout: Layout, log_points: int, episodes: int
) -> Program:
    """One program serves all seeds, steps and float settings. Compiling allocates no state."""
    hardware, structure = Hardware.current(), jax.tree.structure((agent, task))
    shapes, tree = jax.tree.flatten(layout.shapes(agent, task))
    plan = LoopPlan.of(agent, task, hardware.steps_per_call) if hardware.waits_for_host else None
    kinds = layout.width <= FEW_RUNS and task._cheap, is_native(agent, task), hardware
    return _compile(structure, tree, tuple(shapes), layout, plan, log_points, episodes, *kinds)


@functools.lru_cache(maxsize=32)
def _compile(*recipe: Any) -> Program:
    make_room_to_compile()
    program = program_cache.kept(("program", recipe), lambda: _build(*recipe), _import_pandas)
    functions = program.begin, *program.loops.values(), program.evaluate
    return program._replace(memory={x: x.memory_analysis() for x in functions if x})


register_backend_cache(_compile, "jaxrl-course's programs")  # for `jax.clear_caches`


def _import_pandas() -> None:
    """The results will need it, so it is a job for Python while XLA is busy."""
    importlib.import_module("pandas")


def _build(
    structure: Any,
    tree: Any,
    shapes: tuple[Any, ...],
    layout: Layout,
    plan: "LoopPlan | None",
    log_points: int,
    episodes: int,
    brief: bool,
    native: bool,
    hardware: Hardware,
) -> Program:
    arguments, platform = jax.tree.unflatten(tree, shapes), layout.mesh.devices.flat[0].platform

    def lower(function: Callable[..., Tree], *args: Any, **options: Any) -> Any:
        lifted = layout.over_runs(function, structure)
        with jax.set_mesh(layout.mesh) if layout.mesh.size > 1 else contextlib.nullcontext():
            jitted = jax.jit(lifted, out_shardings=layout.per_run, **options)
            return lapack.lower(jitted.trace(arguments, *args), platform)

    def begin(agent: Any, task: Any, key: Any, _: None) -> loop.Run:
        return loop.begin(agent, task, key, log_points)

    def lower_loop(run: loop.Run, fixed: FixedLoop | None) -> Any:
        count = np.int32(0)
        given = run, loop.Budget(*[count] * 3), count
        if fixed is None:
            return lower(loop.advance, *given, count, donate_argnums=1)
        return lower(functools.partial(loop.advance_fixed, fixed=fixed), *given, donate_argnums=1)

    build = functools.partial(compile_program, platform=platform, hardware=hardware, native=native)
    # XLA compiles each function in a thread while Python traces the next.
    with ThreadPoolExecutor() as pool:
        lowered = lower(begin, None)
        first = pool.submit(build, lowered, brief=brief)
        run = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.per_run),
            lowered.out_info,
        )
        loops = {
            fixed: pool.submit(build, lower_loop(run, fixed), brief=False)
            for fixed in (plan.loops() if plan else [None])
        }
        last = None
        if episodes:
            evaluate = functools.partial(loop.evaluate_state, episodes=episodes)
            lowered = lower(evaluate, without_bulk(run.state), np.int32(loop.FINAL))
            last = pool.submit(build, lowered, brief=brief)
        if not all(x.done() for x in loops.values()):
            _import_pandas()
        compiled = {fixed: x.result() for fixed, x in loops.items()}
        start, score = first.result(), last and last.result()
    return Program(layout, start, compiled, plan, score, run, memory={})


@dataclasses.dataclass(frozen=True)
class LoopPlan:
    """How a run is cut into loops of fixed length, in which each iteration's updates are static.

    Where the updates are None, the agent's step works them out as it runs.
    """

    schedule: UpdateSchedule | None
    wanted: int = 1  # iterations in the long loop

    @staticmethod
    def of(agent: Agent, task: Task, steps_per_call: int = 1) -> "LoopPlan":
        """A plan whose long loop takes about `steps_per_call` steps in each environment."""
        schedule = agent._update_schedule()
        per_env = agent.steps_per_iteration(task) // size_setting(agent, "num_envs", 1)
        followed = schedule if schedule and schedule.period <= _LONGEST_PERIOD else None
        return LoopPlan(followed, math.ceil(steps_per_call / max(1, per_env)))

    @property
    def warmup(self) -> int:
        return self.schedule.warmup if self.schedule else 0

    def updates(self, iteration: int) -> Updates | None:
        return self.schedule and self.schedule.updates(iteration)

    @functools.cached_property
    def cycle(self) -> tuple[tuple[Updates | None, int], ...]:
        """The kinds of iteration that repeat after the warm-up, and how many come in a row."""
        period = self.schedule.period if self.schedule else 1
        kinds = map(self.updates, range(self.warmup, self.warmup + period))
        return tuple((kind, len(list(same))) for kind, same in itertools.groupby(kinds))

    @functools.cached_property
    def long(self) -> FixedLoop | None:
        """Whole cycles, if they are simple enough to compile and not far longer than wanted."""
        period = sum(in_a_row for _, in_a_row in self.cycle)
        if len(self.cycle) > _MOST_KINDS or period > 2 * self.wanted:
            return None
        return FixedLoop(self.cycle, self.wanted + -self.wanted % period)

    def loops(self) -> list[FixedLoop]:
        """Every loop that `cut` can give, whatever the steps."""
        singles = [_alike(kind, 1) for kind in (self.updates(0), *dict(self.cycle))]
        return list(dict.fromkeys([self.long, *singles] if self.long else singles))

    def cut(self, start: int, stop: int, iterations: int) -> Iterator[tuple[int, FixedLoop]]:
        """Each loop, and where it begins, from `start` to the first end at or after `stop`.

        The cuts do not depend on `stop`, so an iteration is in the same function whatever the
        chunks, and is rounded in the same way.
        """
        while start < stop:
            fixed, into = self.long, start - self.warmup
            if not fixed or into < 0 or into % fixed.trips or start + fixed.trips > iterations:
                fixed = _alike(self.updates(start), 1)
            yield start, fixed
            start += fixed.trips

    def whole(self, iterations: int) -> list[tuple[int, FixedLoop]]:
        """A run of known length, for one program: its warm-up, and then the rest."""
        first = _alike(self.updates(0), min(self.warmup, iterations))
        cycle = self.cycle if len(self.cycle) <= _MOST_KINDS else ((None, 1),)
        parts = (0, first), (first.trips, FixedLoop(cycle, iterations - first.trips))
        return [part for part in parts if part[1].trips]


def _alike(updates: Updates | None, iterations: int) -> FixedLoop:
    return FixedLoop(((updates, 1),), iterations)
