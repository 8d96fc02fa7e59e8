"""Where a stream's new episodes come from. Each starts from a draw of its own."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl_course.backends import sparse
from jaxrl_course.backends.cost import Cost
from jaxrl_course.backends.hardware import CPU
from jaxrl_course.backends.random import fan_out, nth
from jaxrl_course.backends.sharding import spread
from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.trees import cast_like, select
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.envs.task import Task, example_action
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.rollout.envs import Envs

_CHEAP = 4000  # A reset that costs less is small beside a step of training.
_CHEAP_CALL = 100_000  # The same for a call, however few its resets.


class Resets(NamedTuple):
    ahead: Tree  # over (time, environment)
    held: Tree  # what passes from one step to the next
    # (held, this step's part of `ahead`, the environments after the step, which of them have ended)
    # -> held, and a first state and observation for those environments
    take: Callable[[Tree, Tree, Envs, Bool[Array, "B"]], tuple[Tree, tuple[Tree, Tree]]]
    overwrite: Callable[[Bool[Array, "B"], Tree, Tree], Tree] = select  # to put those in place


def resets_for(task: Task, envs: Envs, key: Key, length: int) -> Resets:
    """For `length` steps of `envs`."""
    if vec_env(task).auto_resets:
        return Resets(None, None, lambda held, _, envs, __: (held, (envs.state, envs.state.obs)))
    cost = Cost.of(_reset_each, task, key)
    # The choice decides the random numbers, so it must not depend on the hardware.
    in_all = cost.of_rows(length * len(envs.time), CPU)
    if cost.each <= _CHEAP and in_all <= _CHEAP * length * len(envs.time) + _CHEAP_CALL:
        return _drawn_ahead(task, envs, key, length)
    if traced_for().waits_for_host and cost.each <= _step_cost(task, envs, key):
        return _drawn_at_every_step(task, envs, key)
    # A call draws one that is needed, and as many more as cost about what it does to start.
    more = round(cost.of_rows(0, traced_for()) / cost.each)
    return _drawn_on_demand(task, envs, key, 1 + more)


def _reset_each(task: Task, keys: Key) -> tuple[Tree, Tree]:
    return jax.vmap(task.reset)(keys)


def _step_cost(task: Task, envs: Envs, key: Key) -> float:
    """For each environment."""

    def step_each(whole: tuple[Task, Tree], keys: Key) -> Tree:
        task, states = whole
        states = jax.tree.map(lambda x: jnp.broadcast_to(x[0], (len(keys), *x.shape[1:])), states)
        return jax.vmap(lambda state, key: task.step(state, example_action(task), key))(
            states, keys
        )

    return Cost.of(step_each, (task, envs.state), key).each


def _drawn_ahead(task: Task, envs: Envs, key: Key, length: int) -> Resets:
    """One for every environment and step, in one call. Most go unused, but the loop stays short."""
    fresh = jax.vmap(_reset_each, (None, 0))(task, fan_out(key, (length, len(envs.time))))
    fresh = cast_like(fresh, (envs.state, envs.obs))
    return Resets(fresh, None, lambda held, fresh, envs, done: (held, fresh))


def _drawn_at_every_step(task: Task, envs: Envs, key: Key) -> Resets:
    """The starts of `_drawn_on_demand` with no wait for the host, if they cost less than a step."""
    count = len(envs.time)

    def take(used: Int[Array, "B"], _: None, envs: Envs, done: Bool[Array, "B"]) -> Tree:
        keys = jax.vmap(nth, (None, 0))(key, used * count + jnp.arange(count))
        return used + done, cast_like(_reset_each(task, keys), (envs.state, envs.obs))

    return Resets(None, spread(jnp.zeros(count, jnp.int32)), take)


class _Spares(NamedTuple):
    starts: tuple[Tree, Tree]  # each environment's next state and observation
    empty: Bool[Array, "B"]  # where those are not yet drawn
    used: Int[Array, "B"]


def _drawn_on_demand(task: Task, envs: Envs, key: Key, width: int) -> Resets:
    """When an episode ends. A start follows from its env and its number, whenever it is drawn."""
    count = len(envs.time)
    like = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], (envs.state, envs.obs)))

    def reset(whole: tuple[Task, Key], number: Int[Array, ""]) -> tuple[Tree, Tree]:
        task, key = whole
        return cast_like(task.reset(nth(key, number)), like)

    def take(spares: _Spares, _: None, envs: Envs, done: Bool[Array, "B"]) -> Tree:
        numbers = spares.used * count + jnp.arange(count)
        urgency = jnp.where(done, 1.0, 0.5 * envs.time / task.max_steps_in_episode)
        starts, empty = sparse.fill(
            reset, (task, key), numbers, spares.starts, spares.empty, urgency, width
        )
        return _Spares(starts, empty | done, spares.used + done), starts

    blank = _Spares((envs.state, envs.obs), jnp.ones(count, bool), jnp.zeros(count, jnp.int32))
    return Resets(None, spread(blank), take, sparse.overwrite)
