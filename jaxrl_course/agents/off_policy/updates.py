"""What the methods with a replay buffer call: store a step, then take the updates that are due."""

import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.checks import check_bounded
from jaxrl_course.backends.random import fan_out, nth
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import Rule
from jaxrl_course.core.trees import cast_like, take
from jaxrl_course.core.types import Key, Mean, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops.exploration import WarmUp
from jaxrl_course.rollout.lanes import step_lanes
from jaxrl_course.rollout.replay import Batch, Replay, allocate

_LONGEST_CYCLE = 10_000  # steps
RATE = Rule(lambda x: 1 / _LONGEST_CYCLE <= x < 2**31, "at least 0.0001, and below 2**31")


def updates_due(rate: float, iteration: Int[Array, ""]) -> Int[Array, ""] | int:
    """How many updates follow this step, so that they average `rate`."""
    fraction = Fraction(rate).limit_denominator(_LONGEST_CYCLE)
    cycle = fraction.denominator
    whole, rest = divmod(fraction.numerator, cycle)
    return whole + ((iteration % cycle + 1) * rest % cycle < rest) if rest else whole


def warming_up(agent: Any, clock: Clock) -> Bool[Array, ""]:
    return clock.iteration < _warmup_iterations(agent)


def explorer(agent: Any, task: Task, state: State, clock: Clock) -> Policy:
    """An actor, whose continuous actions are uniform while the buffer warms up."""
    policy = agent.policy(task, state)
    if not policy.action_space.dimensions:
        return policy  # An untrained softmax is all but uniform.
    return policy.replace(head=WarmUp(head=policy.head, active=warming_up(agent, clock)))


def _warmup_iterations(agent: Any) -> int:
    return min(-(-agent.warmup_steps // agent.num_envs), 2**31 - 1)


def store_and_update(
    agent: Any,
    update: Callable[[State, Replay, Key], tuple[State, Metrics]],
    state: State,
    steps: Transition,
    key: Key,
    clock: Clock,
) -> tuple[State, Metrics]:
    """Add one step of every lane to the buffer, and call `update` as often as is due.

    It is given the state, the buffer and two keys. Its metrics are averaged over the calls.
    """
    buffer = Replay.add(state.replay, take(steps, 0), clock.iteration)
    # The stored steps stay out of the loop's carry, so that they are never copied.
    state = state._replace(replay=buffer.storage._replace(arrays=None))

    @jax.jit(inline=True)
    def once(state: State, i: Int[Array, ""]) -> tuple[State, Metrics]:
        after, metrics = update(state, buffer, fan_out(nth(key, i), (2,)))
        return cast_like(after, state), metrics

    def repeat(i: Int[Array, ""], carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = once(carry[0], i)
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    zero = jnp.zeros((), jnp.int32)
    totals = jax.tree.map(lambda x: jnp.zeros((), x.dtype), once.eval_shape(state, zero)[1])
    due = updates_due(agent.updates_per_step, clock.iteration)
    updates = jnp.where(clock.iteration + 1 >= _warmup_iterations(agent), due, 0)
    state, totals = jax.lax.fori_loop(zero, updates.astype(jnp.int32), repeat, (state, totals))
    state = state._replace(replay=state.replay._replace(arrays=buffer.storage.arrays))
    return state, {name: Mean(total, updates) for name, total in totals.items()}


def read(agent: Any, state: State, buffer: Replay, index: Int[Array, "N"]) -> Batch:
    """The stored steps at `index`, folded over `n_steps`, with their rewards scaled."""
    batch = buffer.read(index, agent.gamma, agent.n_steps)
    return batch._replace(reward=agent.scaled(state, batch.reward))


def with_replay(agent: Any, task: Task, state: State, prioritized: bool = False) -> State:
    def one_step(state: State) -> Tree:
        keys = fan_out(jax.random.key(0), (agent.num_envs,))
        return step_lanes(task, agent.policy(task, state), state.lanes, None, keys)[1]

    example = jax.eval_shape(one_step, state)
    return state._replace(replay=allocate(example, agent.buffer_size, prioritized))


def validate_replay(agent: Any) -> None:
    if agent.updates_per_step % 1 == 0:
        vars(agent)["updates_per_step"] = int(agent.updates_per_step)
    for name in ("batch_size", "num_envs"):
        if agent.buffer_size < (least := getattr(agent, name)):
            raise InputError(
                f"buffer_size ({agent.buffer_size}) must be at least {name} ({least})."
            )


def check_replay(agent: Any, task: Task) -> None:
    check_bounded(type(agent).__name__, task)
    if agent.buffer_size >= 2**31:
        raise InputError(
            f"buffer_size ({agent.buffer_size:,}) must be below 2**31: even the rewards would "
            f"take {agent.buffer_size * 4 / 2**30:,.0f} GiB of memory."
        )
    if short := -agent.buffer_size % agent.num_envs:
        size = agent.buffer_size + short
        warnings.warn(f"buffer_size is rounded up to {size}, a multiple of num_envs.", stacklevel=2)
