"""Work for some rows of a batch, at a cost that follows how many they are.

Under `vmap`, a branch becomes both of its sides for every row. Here the rows that need the work are
gathered, a few at a time, and those of all the runs on a device share one queue.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends.sharding import on_each_device
from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.trees import merge_axes, nbytes, select, split_axis, take
from jaxrl_course.core.types import Tree

Flags = Bool[Array, "N"]
Urgency = Float[Array, "N"]
Function = Callable[[Tree, Tree], Tree]

_LONG_ROW = 1024  # bytes


def fill(
    function: Function,
    whole: Tree,
    rows: Tree,
    table: Tree,
    empty: Flags,
    urgency: Urgency,
    width: int,
) -> tuple[Tree, Flags]:
    """Put `function(whole, rows[i])` in `table[i]`, wherever that is `empty` and `urgency` is 1.

    It takes `width` rows at a time. Places left over go to the most urgent of the other empty rows,
    so which are filled depends on the batch. Returns the table, and where it is still empty.
    """

    @jax.custom_jvp
    def some(
        whole: Tree, empty: Flags, urgency: Urgency, rows: Tree, table: Tree
    ) -> tuple[Tree, Flags]:
        return _over_runs(function, width)(whole, empty, urgency, rows, table)

    @some.defjvp
    def _(given: Tree, tangents: Tree) -> Tree:
        """A loop of unknown length has no gradient, so that is taken with every row filled."""

        def every(whole: Tree, empty: Flags, urgency: Urgency, rows: Tree, table: Tree) -> Tree:
            found = jax.vmap(function, (None, 0))(whole, rows)
            return select(empty, found, table), jnp.zeros_like(empty)

        return jax.jvp(every, given, tangents)

    return on_each_device(some, whole, empty, urgency, rows, table)


def overwrite(where: Flags, new: Tree, table: Tree) -> Tree:
    """`select`, for few of the rows. Long rows are written one by one, and the rest left alone."""
    if traced_for().waits_for_host or nbytes(table) < _LONG_ROW * len(where):
        return select(where, new, table)
    return fill(lambda _, row: row, None, new, table, where, jnp.ones(len(where)), width=1)[0]


def _over_runs(function: Function, width: int) -> Callable[..., tuple[Tree, Flags]]:
    """`_fill`, which under `vmap` lays the runs' rows end to end."""
    batchable = jax.custom_batching.custom_vmap(functools.partial(_fill, function, width))

    @batchable.def_vmap
    def _(runs: int, batched: list[Tree], whole: Tree, *per_row: Tree) -> Tree:
        def for_each_run(x: Array, has_runs: bool) -> Array:
            return x if has_runs else jnp.broadcast_to(x, (runs, *x.shape))

        def in_its_run(whole: Tree, row: Tree) -> Tree:
            own = jax.tree.map(lambda x, has: x[row[0]] if has else x, whole, batched[0])
            return function(own, row[1])

        empty, urgency, rows, table = merge_axes(
            jax.tree.map(for_each_run, [*per_row], batched[1:])
        )
        each = len(empty) // runs
        numbered = jnp.arange(len(empty)) // each, rows
        filled = _over_runs(in_its_run, width)(whole, empty, urgency, numbered, table)
        return split_axis(filled, (runs, each)), jax.tree.map(lambda _: True, filled)

    return batchable


def _fill(
    function: Function,
    width: int,
    whole: Tree,
    empty: Flags,
    urgency: Urgency,
    rows: Tree,
    table: Tree,
) -> tuple[Tree, Flags]:
    def trip(carry: tuple[Tree, Flags]) -> tuple[Tree, Flags]:
        table, empty = carry
        chosen = jax.lax.top_k(empty * (1 + urgency), min(width, len(empty)))[1]
        found = jax.vmap(function, (None, 0))(whole, take(rows, chosen))
        table = jax.tree.map(lambda x, new: x.at[chosen].set(new), table, found)
        return table, empty.at[chosen].set(False)

    due = urgency >= 1
    return jax.lax.while_loop(lambda carry: (carry[1] & due).any(), trip, (table, empty))
