"""The compiled loop: one run of an agent, as pure functions that begin, advance and evaluate it.

Every key comes from the run's key and the iteration number. A run therefore draws the same
numbers however it is cut into chunks, batched with others or resumed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_course.agents.agent import Agent, Clock, State
from jaxrl_course.agents.update_schedule import Updates, with_updates
from jaxrl_course.backends.loops import FixedLoop, in_order, repeat
from jaxrl_course.backends.random import nth
from jaxrl_course.backends.strategy import fast_paths, traced_for
from jaxrl_course.compiled.program_cache import kept
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.trees import cast_like, take
from jaxrl_course.core.types import Key, Mean, Metrics
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import mean_total
from jaxrl_course.rollout.episodes import play_new
from jaxrl_course.rollout.stream import OUTSIDE, named_apart

_TASK, _INIT, _STEP = range(3)
# Three sets of evaluation episodes. The first two choose the best policy, so they do not score it.
FINAL, DURING_TRAINING, FOR_THE_BEST = 3, 4, 5


class Budget(NamedTuple):
    """A number of steps, rounded up to whole iterations."""

    iterations: Any
    padding: Any
    window: Any  # iterations in one row of the log

    @staticmethod
    def of(steps: int, steps_per_iteration: int, log_points: int) -> "Budget":
        iterations = -(-steps // steps_per_iteration)
        if iterations >= 2**31:
            most = f"2**31 - 1 iterations, each of {steps_per_iteration:,} here"
            raise InputError(f"steps is {steps:,}, and the limit is {most}.")
        padding = iterations * steps_per_iteration - steps
        return Budget(iterations, padding, -(-iterations // log_points))

    def row_ends(self, done: int) -> Int[np.ndarray, "rows"]:
        """The iterations finished by the end of each row, once `done` have run."""
        return np.minimum(
            np.arange(1, -(-done // self.window) + 1, dtype=np.int64) * self.window, done
        )


class Row(NamedTuple):
    """The metrics of the window in progress."""

    mean: Float[Array, "metrics"]
    count: Float[Array, "metrics"]

    def add(self, metrics: list[Any]) -> "Row":
        """A running mean, which stays exact for longer than a sum would in float32."""
        pairs = [x if isinstance(x, Mean) else Mean(x, 1) for x in metrics]
        total, count = (jnp.stack([jnp.asarray(pair[i], float) for pair in pairs]) for i in (0, 1))
        seen = self.count + count
        return Row(self.mean + (total - count * self.mean) / jnp.maximum(seen, 1), seen)


class Log(Node):
    """Metrics averaged over a fixed number of windows, so memory does not grow with the steps."""

    names: tuple[str, ...]
    mean: Float[Array, "rows metrics"]
    count: Float[Array, "rows metrics"]
    diverged_at: Int[Array, ""]  # the first iteration with a metric that is not finite, or -1

    def row(self, number: Int[Array, ""]) -> Row:
        return Row(self.mean[number], self.count[number])

    def with_row(self, number: Int[Array, ""], row: Row, diverged_at: Int[Array, ""]) -> "Log":
        """A loop that only writes the log, and never reads it, lets XLA update it in place."""
        mean, count = (
            jax.lax.dynamic_update_index_in_dim(table, values, number, 0)
            for table, values in zip((self.mean, self.count), row, strict=True)
        )
        return Log(names=self.names, mean=mean, count=count, diverged_at=diverged_at)

    def curves(self) -> dict[str, Float[Array, "rows"]]:
        """Each metric's means, NaN where a window saw none."""
        values = jnp.where(self.count > 0, self.mean, jnp.nan)
        return {name: values[..., i] for i, name in enumerate(self.names) if name != OUTSIDE}


class Run(NamedTuple):
    state: State
    log: Log


def key_of_seed(seed: Any) -> Key:
    return jax.random.key(seed, impl="threefry2x32")


def training_key(key: Key) -> Key:
    """What the keys of all iterations come from, in the run with `key`."""
    return jax.random.fold_in(key, _STEP)


def task_of_run(task: Task, key: Key) -> Task:
    """The task with what is drawn once for the run with `key`, such as a bandit's arms."""
    return task.for_run(jax.random.fold_in(key, _TASK))


@jax.jit(inline=True)
def _iterate(
    agent: Agent, task: Task, state: State, key: Key, clock: Clock
) -> tuple[State, Metrics]:
    """Jitted only so that `begin` and `advance` share one trace."""
    after, metrics = agent.step(task, state, nth(key, clock.iteration), clock)
    return cast_like(after, state), named_apart(metrics)


def initial_state(agent: Agent, task: Task, key: Key) -> State:
    with fast_paths():
        state = agent.init(task_of_run(task, key), jax.random.fold_in(key, _INIT))
    if agent._plays_episodes:
        state = state._replace(next_batch=np.int32(0))
    state = jax.tree.map(jnp.asarray, state)
    return cast_like(state, state)


def state_shapes(agent: Agent, task: Task) -> State:
    """The shapes and dtypes of a run's state, with nothing allocated."""
    if agent._holds_weights:  # As an argument it would stay in JAX's caches, and they with it.
        return jax.eval_shape(lambda key: initial_state(agent, task, key), jax.random.key(0))
    leaves, structure = jax.tree.flatten((agent, task))
    key = "state", structure, [str(jax.typeof(x)) for x in leaves]
    return kept(key, lambda: jax.eval_shape(initial_state, agent, task, jax.random.key(0)))


def begin(agent: Agent, task: Task, key: Key, log_points: int) -> Run:
    """A run before its first iteration."""
    state, task = initial_state(agent, task, key), task_of_run(task, key)
    zero = jnp.zeros((), jnp.int32)
    with fast_paths():
        clock, schedule = Clock(zero, zero, zero), agent._update_schedule()
        if schedule and traced_for().waits_for_host:  # as the first iteration will be traced
            clock = with_updates(clock, schedule, schedule.updates(0))
        names = tuple(_iterate.eval_shape(agent, task, state, key, clock)[1])
    empty = jnp.zeros((log_points, len(names)))
    return Run(state, Log(names=names, mean=empty, count=empty, diverged_at=zero - 1))


class _Carry(NamedTuple):
    """What passes from one iteration to the next."""

    state: State
    row: Row
    diverged_at: Int[Array, ""]


def _iteration_of(
    agent: Agent, task: Task, key: Key, names: tuple[str, ...], budget: Budget
) -> Callable[..., _Carry]:
    task, key = task_of_run(task, key), training_key(key)

    def iterate(
        iteration: Int[Array, ""], current: _Carry, updates: Updates | None = None
    ) -> _Carry:
        clock = with_updates(
            Clock(iteration, budget.iterations, budget.padding), agent._update_schedule(), updates
        )
        state, metrics = _iterate(agent, task, current.state, key, clock)
        row = current.row.add([metrics[name] for name in names])
        diverges = (current.diverged_at < 0) & ~jnp.isfinite(row.mean).all()
        return _Carry(state, row, jnp.where(diverges, iteration, current.diverged_at))

    return iterate


def advance(
    agent: Agent, task: Task, key: Key, run: Run, budget: Budget, start: Any, stop: Any
) -> Run:
    """Take iterations `start` to `stop - 1`. The bounds may be traced, but not batched."""
    budget, start, stop = _as_int32((budget, start, stop))
    iterate, window = _iteration_of(agent, task, key, run.log.names, budget), budget.window

    def fill_row(number: Int[Array, ""], carry: tuple[Run, Row]) -> tuple[Run, Row]:
        (state, log), row = carry
        first = jnp.maximum(number * window, start)
        last = first + jnp.minimum(window - first % window, stop - first)
        current = jax.lax.fori_loop(first, last, iterate, _Carry(state, row, log.diverged_at))
        log = log.with_row(number, current.row, current.diverged_at)
        return Run(current.state, log), jax.tree.map(jnp.zeros_like, row)

    rows = start // window, (stop - 1) // window + 1
    with fast_paths():
        return jax.lax.fori_loop(*rows, fill_row, (run, run.log.row(start // window)))[0]


def advance_fixed(
    agent: Agent, task: Task, key: Key, run: Run, budget: Budget, start: Any, fixed: FixedLoop
) -> Run:
    """`advance` in a loop of known length, for accelerators. Each iteration writes its row."""
    budget, start = _as_int32((budget, start))
    iterate, window = _iteration_of(agent, task, key, run.log.names, budget), budget.window

    def trip(i: Int[Array, ""], carry: tuple[Run, Row], updates: Updates | None) -> tuple[Run, Row]:
        ((state, log), row), iteration = carry, start + i
        row = jax.tree.map(lambda x: jnp.where(iteration % window == 0, 0, x), row)
        current = iterate(iteration, _Carry(state, row, log.diverged_at), updates)
        log = log.with_row(iteration // window, current.row, current.diverged_at)
        # Unlike iterations lie side by side in one trip. If the next might write the replay buffer
        # before this one has read it, XLA would copy the whole buffer.
        state = in_order(current.state) if len(fixed.cycle) > 1 else current.state
        return Run(state, log), current.row

    with fast_paths():
        return repeat(trip, (run, run.log.row(start // window)), fixed)[0]


def _as_int32(numbers: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), numbers)


def evaluate_policy(
    task: Task,
    policy: Policy,
    key: Key,
    episodes: int,
    after: Any = None,
    which: Any = FINAL,
    training_envs: int = 1,
) -> dict[str, Float[Array, "episodes"]]:
    """The totals of each deterministic evaluation episode of the run with `key`."""
    task, key = task_of_run(task, key), jax.random.fold_in(key, which)
    envs = vec_env(task).envs_to_play(training_envs)
    with fast_paths():
        return play_new(task, policy, key, episodes, envs, after=after).totals


def evaluate_state(
    agent: Agent, task: Task, key: Key, state: State, which: Any, episodes: int
) -> dict[str, Float[Array, ""]]:
    """The mean totals of the policy that a run has learned."""
    if not episodes:
        return {}
    policy = agent.policy(task_of_run(task, key), state)
    after = None if state.lanes is None else take(state.lanes.state, 0)
    training_envs = agent.num_envs if agent._kinds.get("num_envs") == "int" else 1  # pyright: ignore
    totals = evaluate_policy(task, policy, key, episodes, after, which, training_envs)
    return {name: jnp.divide(*mean_total(name, x)) for name, x in totals.items()}
