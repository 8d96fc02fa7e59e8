"""Losses for critics that learn the distribution of the return."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float


def project(
    atoms: Float[Array, "*batch M"], probs: Float[Array, "*batch M"], support: Float[Array, "N"]
) -> Float[Array, "*batch N"]:
    """Share each atom's mass between its two neighbours on an evenly spaced support."""
    atoms = jnp.clip(atoms, support[0], support[-1])
    distance = jnp.abs(atoms[..., None, :] - support[:, None]) / (support[1] - support[0])
    return (jnp.maximum(1 - distance, 0.0) * probs[..., None, :]).sum(-1)


def categorical_loss(
    logits: Float[Array, "*batch N"],
    target_atoms: Float[Array, "*batch N"],
    target_logits: Float[Array, "*batch N"],
    support: Float[Array, "N"],
) -> Float[Array, "*batch"]:
    """Cross-entropy with the projected target (Bellemare et al., 2017)."""
    target = project(target_atoms, jax.nn.softmax(target_logits), support)
    return -(target * jax.nn.log_softmax(logits)).sum(-1)


def quantile_loss(
    quantiles: Float[Array, "*batch N"], target: Float[Array, "*batch M"]
) -> Float[Array, "*batch"]:
    """The quantile Huber loss at evenly spaced levels (Dabney et al., 2018)."""
    count = quantiles.shape[-1]
    levels = (jnp.arange(count)[:, None] + 0.5) / count
    error = target[..., None, :] - quantiles[..., None]
    return (jnp.abs(levels - (error < 0)) * optax.huber_loss(error)).mean(-1).sum(-1)
