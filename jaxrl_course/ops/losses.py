"""Pieces of losses and updates, each named after its equation."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxrl_course.core.types import Scalar, Tree


def clipped_objective(
    ratio: Float[Array, "*batch"], advantage: Float[Array, "*batch"], clip_range: Scalar
) -> Float[Array, "*batch"]:
    """PPO's surrogate, to be maximised."""
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return jnp.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """A sample estimate of KL(old || new) that is never negative."""
    return jnp.exp(log_ratio) - 1 - log_ratio


def masked_mean(x: Float[Array, "*batch"], mask: Bool[Array, "*batch"]) -> Float[Array, ""]:
    return jnp.where(mask, x, 0.0).sum() / jnp.maximum(mask.sum(), 1)


def polyak(target: Tree, online: Tree, tau: Scalar) -> Tree:
    return optax.incremental_update(online, target, tau)  # pyright: ignore[reportArgumentType]


def dueling(value: Float[Array, "... 1 atoms"], advantage: Float[Array, "... A atoms"]) -> Array:
    """Q = V + A - mean(A)."""
    return value + advantage - advantage.mean(-2, keepdims=True)


def soft_value(q: Float[Array, "critics *batch"], log_prob: Any, temperature: Scalar) -> Array:
    """The smallest critic's value plus the entropy bonus."""
    return q.min(0) - temperature * log_prob
