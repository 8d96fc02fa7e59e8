"""What the methods that learn from replay share: step once, store, then update."""

import warnings
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.neural import OnlineAgent
from jaxrl_course.backends.random import fan_out, nth
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import FRACTION, NON_NEGATIVE, POSITIVE, Rule, setting
from jaxrl_course.core.trees import cast_like, take
from jaxrl_course.core.types import Key, Mean, Metrics, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops.distributions import Gaussian
from jaxrl_course.ops.exploration import WarmUp
from jaxrl_course.rollout import replay
from jaxrl_course.rollout.lanes import step_lanes
from jaxrl_course.rollout.replay import Batch, Replay

_LONGEST_CYCLE = 10_000  # steps
_RATE = Rule(lambda x: 1 / _LONGEST_CYCLE <= x < 2**31, "at least 0.0001, and below 2**31")


def updates_due(rate: float, iteration: Int[Array, ""]) -> Int[Array, ""] | int:
    """How many updates follow this step, so that they average `rate`."""
    fraction = Fraction(rate).limit_denominator(_LONGEST_CYCLE)
    cycle = fraction.denominator
    whole, rest = divmod(fraction.numerator, cycle)
    return whole + ((iteration % cycle + 1) * rest % cycle < rest) if rest else whole


def batch_size(default: int) -> Any:
    return setting(default, "Transitions in one gradient step.", POSITIVE)


def tau(default: float) -> Any:
    return setting(default, "Share of the online network mixed into the target.", FRACTION)


def check_bounded(agent: object, task: Task) -> None:
    if isinstance(task.action_space, Box) and not task.action_space.bounded:
        name = type(agent).__name__
        raise InputError(f"{name} needs finite action bounds, but got {task.action_space}.")


class OffPolicy(OnlineAgent):
    """An agent with a replay buffer. A method gives `update`, or the whole of `learn`."""

    batch_size: int = batch_size(128)
    updates_per_step: float = setting(
        2, "Updates for each step of all environments; 0.25 is one in four.", _RATE, static=True
    )
    buffer_size: int = setting(51_200, "Transitions that each run keeps.", POSITIVE)
    warmup_steps: int = setting(1_024, "Random transitions before learning.", NON_NEGATIVE)
    n_steps: int = setting(1, "Rewards summed before bootstrapping.", POSITIVE)
    num_envs: int = 8
    activation: str = "relu"

    def validate(self) -> None:
        if self.updates_per_step % 1 == 0:
            vars(self)["updates_per_step"] = int(self.updates_per_step)
        for name in ("batch_size", "num_envs"):
            if self.buffer_size < getattr(self, name):
                raise InputError(
                    f"buffer_size ({self.buffer_size}) must be at least {name} "
                    f"({getattr(self, name)})."
                )

    def check(self, task: Task) -> None:
        super().check(task)
        check_bounded(self, task)
        if self.buffer_size >= 2**31:
            raise InputError(
                f"buffer_size ({self.buffer_size:,}) must be below 2**31: even the rewards would "
                f"take {self.buffer_size * 4 / 2**30:,.0f} GiB of memory."
            )
        if short := -self.buffer_size % self.num_envs:
            size = self.buffer_size + short
            warnings.warn(
                f"buffer_size is rounded up to {size}, a multiple of num_envs.", stacklevel=2
            )

    def steps_per_iteration(self, task: Task) -> int:
        return self.num_envs

    def explorer(self, task: Task, state: State, warming_up: Array, clock: Clock) -> Policy:
        """The policy that collects."""
        policy = self.policy(task, state)
        if isinstance(policy.head, Gaussian):
            return policy.replace(head=WarmUp(head=policy.head, active=warming_up))
        return policy  # An untrained softmax is all but uniform.

    def update(
        self, task: Task, state: State, batch: Batch, key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        """One gradient step."""
        raise NotImplementedError

    def learn(
        self, task: Task, state: State, buffer: Replay, keys: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        """Draw a batch with the first key, and update with the second."""
        batch = self.read(state, buffer, buffer.draw_uniform(keys[0], self.batch_size))
        return self.update(task, state, batch, keys[1], clock)

    def read(self, state: State, buffer: Replay, index: Int[Array, "N"]) -> Batch:
        batch = buffer.read(index, self.gamma, self.n_steps)
        return batch._replace(reward=self.scaled(state, batch.reward))

    def with_replay(self, task: Task, state: State, prioritized: bool = False) -> State:
        def one_step(state: State) -> Tree:
            keys = fan_out(jax.random.key(0), (self.num_envs,))
            return step_lanes(task, self.policy(task, state), state.lanes, None, keys)[1]

        example = jax.eval_shape(one_step, state)
        return state._replace(replay=replay.allocate(example, self.buffer_size, prioritized))

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        collect_key, learn_key = fan_out(key, (2,))
        warmup = min(-(-self.warmup_steps // self.num_envs), 2**31 - 1)
        explorer = self.explorer(task, state, clock.iteration < warmup, clock)
        state, steps, metrics = self.collect(task, state, explorer, collect_key, 1)
        state = self.observe(state, steps)
        buffer = Replay.add(state.replay, take(steps, 0), clock.iteration)

        # The stored steps stay out of the loop's carry, so that XLA never copies them.
        state = state._replace(replay=buffer.storage._replace(arrays=None))

        @jax.jit(inline=True)
        def learn(state: State, i: Int[Array, ""]) -> tuple[State, Metrics]:
            keys = fan_out(nth(learn_key, i), (2,))
            after, metrics = self.learn(task, state, buffer, keys, clock)
            return cast_like(after, state), metrics

        def repeat(i: Int[Array, ""], carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = learn(carry[0], i)
            return state, jax.tree.map(jnp.add, carry[1], metrics)

        zero = jnp.zeros((), jnp.int32)
        shapes = learn.eval_shape(state, zero)[1]
        totals = jax.tree.map(lambda x: jnp.zeros((), x.dtype), shapes)
        due = updates_due(self.updates_per_step, clock.iteration)
        updates = jnp.where(clock.iteration + 1 >= warmup, due, 0)
        state, totals = jax.lax.fori_loop(zero, updates.astype(jnp.int32), repeat, (state, totals))
        metrics |= {
            name: x if isinstance(x, Mean) else Mean(x, updates) for name, x in totals.items()
        }
        return state._replace(replay=state.replay._replace(arrays=buffer.storage.arrays)), metrics
