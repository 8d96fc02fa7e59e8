"""The price of breaking a cost limit."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.core.trees import select
from jaxrl_course.core.types import Mean, Scalar

# Plain dual ascent circles the limit. A proportional term damps that (Stooke et al., 2020).
_DAMPING = 10.0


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
