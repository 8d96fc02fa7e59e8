"""Pieces of losses and updates, each named after its equation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.core.types import Scalar


def clipped_objective(
    ratio: Float[Array, "*batch"], advantage: Float[Array, "*batch"], clip_range: Scalar
) -> Float[Array, "*batch"]:
    """PPO's surrogate, to be maximised."""
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return jnp.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """A sample estimate of KL(old || new) that is never negative."""
    return jnp.exp(log_ratio) - 1 - log_ratio


def preference_loss(margin: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """Bradley and Terry's, where `margin` is the chosen reply's reward less the rejected one's."""
    return -jax.nn.log_sigmoid(margin)


def masked_mean(x: Float[Array, "*batch"], mask: Bool[Array, "*batch"]) -> Float[Array, ""]:
    return jnp.where(mask, x, 0.0).sum() / jnp.maximum(mask.sum(), 1)


def dueling(value: Float[Array, "... 1 atoms"], advantage: Float[Array, "... A atoms"]) -> Array:
    """Q = V + A - mean(A)."""
    return value + advantage - advantage.mean(-2, keepdims=True)
