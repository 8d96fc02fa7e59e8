"""A budget of steps for methods that learn from whole episodes, whose lengths vary."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl_course.backends.loops import until_idle
from jaxrl_course.core.trees import cast_like, select
from jaxrl_course.core.types import Key, Mean, Metrics, Tree
from jaxrl_course.rollout.episodes import Episodes


def spend(
    learn: Callable[[Tree, Key], tuple[Tree, Episodes, Metrics]],
    state: Tree,
    key: Key,
    clock: Tree,
    quota: int,
) -> tuple[Tree, Metrics]:
    """Call `learn` on new batches of episodes until this iteration's `quota` of steps is taken.

    `state.surplus` carries the overshoot forward, so a run exceeds its steps by under one batch.
    The last iteration stops at the budget. If the run is extended, it goes on from `next_batch`.
    """

    @jax.jit(inline=True)
    def once(state: Tree, batch: Int[Array, ""]) -> tuple[Tree, Metrics]:
        after, episodes, metrics = learn(state, jax.random.fold_in(key, batch))
        after = after._replace(surplus=state.surplus + episodes.busy.sum())
        means = episodes.means()
        means |= {f"agent.{k}" if k in means else k: Mean(x, 1) for k, x in metrics.items()}
        return cast_like(after, state), jax.tree.map(lambda x: jnp.asarray(x, float), means)

    def short(carry: Tree) -> Bool[Array, ""]:
        return carry[0].surplus < enough

    def repeat(carry: Tree) -> Tree:
        state, means = once(carry[0], carry[2])
        after = state, jax.tree.map(jnp.add, carry[1], means), carry[2] + 1
        return select(short(carry), after, carry)  # A run that has enough waits for the others.

    enough = jnp.where(clock.iteration == clock.iterations - 1, -clock.padding, 0)
    state, zero = state._replace(surplus=state.surplus - quota), jnp.zeros((), jnp.int32)
    totals = jax.tree.map(jnp.zeros_like, once.eval_shape(state, zero)[1])
    first = (state, totals, zero if state.next_batch is None else state.next_batch)
    state, totals, batch = until_idle(short, repeat, first, 1)
    if state.next_batch is not None:
        state = state._replace(next_batch=jnp.where(state.surplus < 0, batch, 0))
    return state, totals
