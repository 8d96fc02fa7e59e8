"""Requests routed to back ends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import NON_NEGATIVE, UNIT, numbers, setting
from jaxrl_course.core.types import ACTION_MASK, Key, TimeStep, Tree
from jaxrl_course.envs.spaces import Box, Discrete
from jaxrl_course.envs.task import Task

_LIMITS = {
    "costs": (0, np.inf),
    "latencies": (1, np.inf),
    "capacities": (1, np.inf),
    "failure_rates": (0, 1),
}


class Fleet(NamedTuple):
    queues: Int[Array, "N"]
    degraded: Bool[Array, "N"]
    value: Float[Array, ""]  # of the request that is waiting
    last: Int[Array, ""]  # the back end last chosen


class Routing(Task):
    """One request arrives each step, and goes to a back end or is rejected (the last action).

    A back end finishes a request with chance 1 / latency a step; a full one is masked. At random
    one becomes degraded, and fails more. One request in four is worth three times the rest. The
    reward weighs `served` (the value of requests that did not fail), `latency` (steps that
    requests spent queued) and `spend`. `failures` and `rejected` are reported too.
    """

    costs: Any = (0.6, 0.3, 0.1, 0.05)
    latencies: Any = (1.6, 2.5, 4.0, 5.0)
    capacities: Any = (4, 6, 6, 8)
    failure_rates: Any = (0.01, 0.03, 0.05, 0.2)
    degraded_failure_rate: float = setting(0.5, "Chance of failure while degraded.", UNIT)
    degrade_rate: float = setting(0.01, "Chance a step that a back end degrades.", UNIT)
    recovery_rate: float = setting(0.05, "Chance a step that it recovers.", UNIT)
    latency_weight: float = setting(0.05, "Penalty for a request's step in a queue.", NON_NEGATIVE)
    spend_weight: float = setting(1.0, "Penalty for a unit of cost.", NON_NEGATIVE)
    max_steps_in_episode: int = 200

    name = "Routing-v0"  # pyright: ignore[reportAssignmentType]

    def validate(self) -> None:
        for name, (low, high) in _LIMITS.items():
            if isinstance(getattr(self, name), Tracer):
                continue
            values = numbers(name, getattr(self, name), np.float32)
            if values.shape != (np.size(self.costs),) or not np.all(
                (values >= low) & (values <= high)
            ):
                raise InputError(
                    f"{name} must hold one number from {low} to {high} for each back end."
                )
            vars(self)[name] = values

    @property
    def action_space(self) -> Discrete:
        return Discrete(len(self.costs) + 1)

    @property
    def observation_space(self) -> Tree:
        count = len(self.costs)
        return {
            "queues": Box(0, np.inf, (count,)),
            "degraded": Box(0, 1, (count,)),
            "value": Box(1, 3, ()),
            "last": Discrete(count),
            ACTION_MASK: Box(0, 1, (count + 1,)),
        }

    def failure_chance(self, degraded: Bool[Array, "*batch N"]) -> Float[Array, "*batch N"]:
        return jnp.where(degraded, self.degraded_failure_rate, self.failure_rates)

    def reset(self, key: Key) -> tuple[Fleet, Tree]:
        empty = jnp.zeros(len(self.costs), jnp.int32)
        fleet = Fleet(empty, empty > 0, _value(jax.random.uniform(key)), jnp.array(len(empty) - 1))
        return fleet, self._observe(fleet)

    def step(self, state: Fleet, action: Array, key: Key) -> tuple[Fleet, TimeStep]:
        count = len(self.costs)
        finish, change, fail, worth = jnp.split(
            jax.random.uniform(key, (2 * count + 2,)), [count, 2 * count, 2 * count + 1]
        )
        chosen = (jnp.arange(count) == action) & (state.queues < self.capacities)
        failed = (chosen & (fail < self.failure_chance(state.degraded))).any()
        queues = state.queues + chosen
        fleet = Fleet(
            queues=jnp.maximum(queues - (finish * self.latencies < 1), 0),
            degraded=jnp.where(
                state.degraded, change >= self.recovery_rate, change < self.degrade_rate
            ),
            value=_value(worth[0]),
            last=jnp.where(chosen.any(), action, state.last),
        )
        info = {
            "served": state.value * (chosen.any() & ~failed),
            "latency": queues.sum(),
            "spend": (chosen * self.costs).sum(),
            "failures": failed,
            "rejected": ~chosen.any(),
        }
        reward = (
            info["served"]
            - self.latency_weight * info["latency"]
            - self.spend_weight * info["spend"]
        )
        return fleet, TimeStep(self._observe(fleet), reward, info=info)

    def _observe(self, fleet: Fleet) -> Tree:
        return {**fleet._asdict(), ACTION_MASK: jnp.append(fleet.queues < self.capacities, True)}


def _value(uniform: Array) -> Array:
    return jnp.where(uniform < 0.25, 3.0, 1.0)
