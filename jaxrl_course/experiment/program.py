"""The compiled functions that train a wave of runs."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_course.agents.agent import without_bulk
from jaxrl_course.backends.compiling import compile_program
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.core.types import Tree
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.layout import Arguments, Layout, is_native

FEW_RUNS = 2  # on a device. Starting and evaluating so few takes less time than compiling well.


class Program(NamedTuple):
    begin: Any  # (arguments, None) -> Run
    advance: Any  # (arguments, Run, budget, start, stop) -> Run, which takes over the old buffers
    evaluate: Any  # (arguments, State) -> means by name
    template: loop.Run  # shapes and dtypes, over all slots


def program_for(experiment: Experiment, run: int, layout: Layout, arguments: Arguments) -> Program:
    """Compiled once for all seeds, steps and float settings."""
    _, agent, task = experiment.variant(run)
    structure = jax.tree.structure((agent, task))
    leaves, tree = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in leaves)
    sizes = experiment.log_points, experiment.eval_episodes
    brief = layout.width <= FEW_RUNS and task._cheap
    kinds = brief, is_native(agent), Hardware.current().kernel
    return _compile(structure, tree, shapes, layout, *sizes, *kinds)


@functools.lru_cache(maxsize=32)
def _compile(
    structure: Any,
    tree: Any,
    shapes: tuple[Any, ...],
    layout: Layout,
    log_points: int,
    episodes: int,
    brief: bool,
    native: bool,
    _kernel: str | None,  # only so that another build compiles again
) -> Program:
    arguments = jax.tree.unflatten(tree, shapes)

    def lower(function: Callable[..., Tree], *args: Any, **options: Any) -> Any:
        lifted = layout.over_runs(function, structure)
        with jax.set_mesh(layout.mesh) if layout.mesh.size > 1 else contextlib.nullcontext():
            return jax.jit(lifted, out_shardings=layout.per_run, **options).lower(arguments, *args)

    def begin(agent: Any, task: Any, key: Any, _: None) -> loop.Run:
        return loop.begin(agent, task, key, log_points)

    compile_for_one_call = functools.partial(compile_program, brief=brief, native=native)
    # XLA compiles each function in a thread while Python traces the next.
    with ThreadPoolExecutor() as pool:
        lowered = lower(begin, None)
        first = pool.submit(compile_for_one_call, lowered)
        run = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.per_run),
            lowered.out_info,
        )
        count = np.int32(0)
        lowered = lower(
            loop.advance, run, loop.Budget(*[count] * 3), count, count, donate_argnums=1
        )
        second = pool.submit(compile_program, lowered, brief=False, native=native)
        evaluate = functools.partial(loop.evaluate_state, episodes=episodes)
        third = None
        if episodes:
            lowered = lower(evaluate, without_bulk(run.state))
            third = pool.submit(compile_for_one_call, lowered)
        if not second.done():
            importlib.import_module("pandas")  # The results need it, and Python is idle now.
        return Program(first.result(), second.result(), third and third.result(), run)
