"""A limit on the mean cost of an episode, held by a Lagrange multiplier: the price of cost."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import State, with_extra
from jaxrl_course.agents.reward_scaler import scale_apart
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import select
from jaxrl_course.core.types import COST, Mean, Metrics, Scalar
from jaxrl_course.envs.task import Task, step_shapes
from jaxrl_course.ops.returns import gae

# Plain dual ascent circles the limit. A proportional term damps that (Stooke et al., 2020).
_DAMPING = 10.0
_COLUMN = 1  # the critic's output that values the cost


class Multiplier(NamedTuple):
    value: Float[Array, ""]
    integral: Float[Array, ""]

    @staticmethod
    def start() -> "Multiplier":
        return Multiplier(jnp.zeros(()), jnp.zeros(()))

    def update(self, cost: Mean, limit: Scalar, rate: Scalar) -> "Multiplier":
        """Move by the relative excess of the episodes that ended, if any did."""
        mean = cost.total / jnp.maximum(cost.count, 1)
        excess = jnp.clip((mean - limit) / jnp.maximum(limit, 1e-8), -1.0, 1.0)
        integral = jnp.maximum(self.integral + rate * excess, 0.0)
        moved = Multiplier(jnp.maximum(integral + _DAMPING * rate * excess, 0.0), integral)
        return select(jnp.asarray(cost.count) > 0, moved, self)


def check(task: Task) -> None:
    if COST not in (step_shapes(task)[1].info or {}):
        raise InputError(f"cost_limit is set, but {task.name} reports no info['cost'].")


def start(state: State) -> State:
    return with_extra(state, multiplier=Multiplier.start(), cost_scaler=state.reward_scaler)


def charge(
    agent: Any,
    state: State,
    batch: Any,
    values: Float[Array, "T B values"],
    next_values: Float[Array, "T B values"],
    metrics: Metrics,
) -> tuple[State, Any, Metrics]:
    """Move the multiplier, and take the cost's advantage at that price from each advantage."""
    state, cost = scale_apart(agent, state, "cost_scaler", batch.info[COST], batch.done)
    value, next_value = values[..., _COLUMN], next_values[..., _COLUMN]
    discount = jnp.where(batch.terminated, 0.0, agent.gamma)
    advantage = gae(cost, discount, batch.done, value, next_value, agent.trace_lambda)
    price = state.extra["multiplier"].update(metrics[COST], agent.cost_limit, agent.multiplier_rate)
    batch = batch._replace(
        advantage=batch.advantage - price.value * advantage, cost_target=value + advantage
    )
    return with_extra(state, multiplier=price), batch, metrics | {"multiplier": price.value}


def add_value_loss(
    agent: Any, values: Float[Array, "*batch values"], batch: Any, total: Array, metrics: Metrics
) -> tuple[Array, Metrics]:
    error = 0.5 * ((values[..., _COLUMN] - batch.cost_target) ** 2).mean()
    value_loss = metrics.get("value_loss", 0.0) + error
    return total + agent.value_coef * error, metrics | {"value_loss": value_loss}
