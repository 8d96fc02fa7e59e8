"""Keeps LAPACK, which physics and orthogonal weights call, from deadlocking a CPU.

jaxlib shares a batch of matrices among XLA's threads, and the thread that called it waits. With one
thread for each core, all of them can be waiting. So our programs give it a batch in parts that are
too small to share. More threads would do as well, but they slow a robot by a fifth.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir
from jaxtyping import Array

from jaxrl_course.backends.compiling import make_room_to_compile
from jaxrl_course.core.trees import merge_axes, split_axis
from jaxrl_course.core.types import Tree

_NAMES = "cholesky", "triangular_solve", "lu", "qr", "eigh", "eig", "svd"
_ROUTINES = [getattr(jax.lax.linalg, f"{name}_p") for name in _NAMES]
_LARGEST_PART = 10_000  # matrices times the cube of their side. jaxlib shares from 200,000 FLOP.


def lower(traced: jax.stages.Traced, platform: str) -> jax.stages.Lowered:
    """`traced.lower()`, with no large batch for a CPU's LAPACK."""
    if platform != "cpu":
        return traced.lower()
    return traced.lower(_private_parameters=mlir.LoweringParameters(_IN_PARTS))


def jit(function: Callable[..., Tree], static: tuple[int, ...]) -> Callable[..., Tree]:
    """`jax.jit` with these `static_argnums`, through `lower` if the function calls LAPACK."""
    jitted, programs = jax.jit(function, static_argnums=static), weakref.WeakKeyDictionary()

    def call(*arguments: Any) -> Tree:
        given = [x for i, x in enumerate(arguments) if i not in static]
        traces = any(isinstance(x, Tracer) for x in jax.tree.leaves(given))
        if traces or jax.default_backend() != "cpu":
            return jitted(*arguments)
        if (jaxpr := jitted.trace(*arguments).jaxpr.jaxpr) not in programs:
            make_room_to_compile()
            traced = jitted.trace(*arguments)  # A program is kept only while JAX caches its trace.
            jaxpr = traced.jaxpr.jaxpr
            programs[jaxpr] = _calls_lapack(jaxpr) and lower(traced, "cpu").compile()
        return programs[jaxpr](*given) if programs[jaxpr] else jitted(*arguments)

    return call


def _calls_lapack(jaxpr: Any) -> bool:
    inner = (x for step in jaxpr.eqns for x in jaxprs_in_params(step.params))
    return any(step.primitive in _ROUTINES for step in jaxpr.eqns) or any(map(_calls_lapack, inner))


def _in_parts(routine: Any, context: Any, *values: Any, **settings: Any) -> Any:
    """The lowering of one of JAX's routines as a loop over parts that jaxlib will not share out."""
    *batch, rows, columns = context.avals_in[0].shape
    side = max(rows, columns, context.avals_in[-1].shape[-1])
    part = max(1, _LARGEST_PART // max(1, side**3))

    def in_turn(*arrays: Array) -> Tree:
        whole = functools.partial(routine.bind, **settings)
        if math.prod(batch) <= part:
            return whole(*arrays)
        flat = merge_axes(arrays, len(batch))
        return split_axis(jax.lax.map(lambda x: whole(*x), flat, batch_size=part), tuple(batch))

    module = context.module_context
    usual = dataclasses.replace(module.lowering_parameters, override_lowering_rules=None)
    context = context.replace(module_context=module.replace(lowering_parameters=usual))
    return mlir.lower_fun(in_turn, routine.multiple_results)(context, *values)


_IN_PARTS: Any = tuple((x, functools.partial(_in_parts, x)) for x in _ROUTINES)
