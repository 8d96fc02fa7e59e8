"""Loops and branches that suit the hardware. Each gives the values of its plain form.

To end a loop of unknown length, or to take a branch, a GPU sends the condition to the host and
waits. So an accelerator gets loops of known length, and works out both sides of a branch.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_course.backends.accelerator.records import side_by_side
from jaxrl_course.backends.accelerator.unrolling import copies
from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.trees import select, take
from jaxrl_course.core.types import Tree

Condition = Callable[[Tree], Bool[Array, ""]]


class FixedLoop(NamedTuple):
    """A loop whose length, and the kind of each of its trips, are known when compiling."""

    cycle: tuple[tuple[Hashable, int], ...]  # each kind, and how many of it come in a row
    trips: int


def repeat(
    trip: Callable[[Any, Tree, Any], Tree], carry: Tree, fixed: FixedLoop, unroll: bool = False
) -> Tree:
    """`trip(number, carry, kind)` for each trip of a fixed loop, numbered from 0.

    `unroll` is for a few updates in a row. Written out, they share their draws and bookkeeping.
    """

    def loop(length: int, body: Callable[[Any, Tree], Tree], carry: Tree) -> Tree:
        zero, together = jnp.zeros((), jnp.int32), 1
        if length < 2:
            return body(zero, carry) if length else carry
        if unroll:
            traced = jax.jit(body).trace(zero, carry)
            together = copies(traced, length, traced_for().unrolled_updates)
        return jax.lax.fori_loop(
            0, length, lambda i, x: body(jnp.int32(i), x), carry, unroll=together
        )

    def round_the_cycle(first: Any, carry: Tree, left: int) -> Tree:
        for kind, in_a_row in fixed.cycle:
            length = min(in_a_row, left)
            carry = loop(length, lambda i, x: trip(first + i, x, kind), carry)  # noqa: B023
            first, left = first + length, left - length
        return carry

    period = sum(in_a_row for _, in_a_row in fixed.cycle)
    rounds, rest = divmod(fixed.trips, period)
    carry = loop(rounds, lambda i, x: round_the_cycle(i * period, x, period), carry)
    return round_the_cycle(rounds * period, carry, rest)


def in_order(tree: Tree) -> Tree:
    """The same values. Nothing that reads one of them begins until all have been computed."""
    return jax.lax.optimization_barrier(tree)


def branch(condition: Any, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """`jax.lax.cond`, for sides that are cheap or a condition that is a Python bool."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    if traced_for().waits_for_host:
        return select(condition, if_true(), if_false())
    return jax.lax.cond(condition, if_true, if_false)


def seldom(due: Bool[Array, ""], change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`change(tree)`, which must change nothing unless it is `due`. A CPU then skips the work."""
    if traced_for().waits_for_host:
        return change(tree)
    # A loop of one trip or none works in place, where a branch would copy the tree.
    return jax.lax.while_loop(
        lambda x: x[0], lambda x: (False, change(x[1])), (_in_any_run(due), tree)
    )[1]


def bounded_while(goes_on: Condition, trip: Callable[[Tree], Tree], carry: Tree, most: int) -> Tree:
    """`jax.lax.while_loop`, for `most` trips or fewer. An accelerator pays for all of them."""
    if traced_for().waits_for_host:
        return jax.lax.fori_loop(0, most, lambda _, x: select(goes_on(x), trip(x), x), carry)
    return jax.lax.while_loop(
        lambda x: (x[0] < most) & goes_on(x[1]), lambda x: (x[0] + 1, trip(x[1])), (0, carry)
    )[1]


def until_idle(busy: Condition, tick: Callable[[Tree], Tree], carry: Tree, most: int) -> Tree:
    """`jax.lax.while_loop`, where a tick past the end changes nothing that is wanted.

    Under `vmap`, all runs go on until the last is idle. A condition for each run would make JAX
    select over the whole carry on every tick. An accelerator asks only once in several ticks, but
    never in more than `most`.
    """
    hardware = traced_for()
    ticks = FixedLoop(((None, 1),), min(most, hardware.ticks_between_waits))
    several = functools.partial(repeat, lambda _, x, __: tick(x), fixed=ticks)
    return jax.lax.while_loop(lambda x: _in_any_run(busy(x)), several, carry)


@jax.custom_batching.custom_vmap
def _in_any_run(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    return flag


@_in_any_run.def_vmap
def _(runs: int, batched: list[bool], flags: Bool[Array, "runs"]) -> tuple[Bool[Array, ""], bool]:
    return _in_any_run(flags.any()), False


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    inputs: Tree,
    length: int,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """`jax.lax.scan`, with no loop for one step: XLA would keep it, and its overhead.

    On an accelerator, a step's outputs are written together, and a short step is unrolled.
    """
    if length == 1:
        carry, record = step(carry, take(inputs, 0))
        return carry, take(record, None)
    hardware = traced_for()
    if not hardware.saves_launches:
        return jax.lax.scan(step, carry, inputs, length, reverse)
    undoing = []

    @jax.jit(inline=True)
    def joined(carry: Tree, now: Tree) -> tuple[Tree, list[Array]]:
        carry, record = step(carry, now)
        matrices, undo = side_by_side(record)
        undoing.append(undo)
        return carry, matrices

    together = copies(joined.trace(carry, take(inputs, 0)), length, hardware.unrolled_steps)
    carry, matrices = jax.lax.scan(joined, carry, inputs, length, reverse, together)
    return carry, undoing[-1](matrices)
