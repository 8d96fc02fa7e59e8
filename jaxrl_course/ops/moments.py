"""Running means and variances, for normalising observations and rewards."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Moments(NamedTuple):
    count: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @staticmethod
    def empty(shape: tuple[int, ...] = ()) -> "Moments":
        return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def update(self, x: Float[Array, "*batch_and_shape"], valid: Array | None = None) -> "Moments":
        """Merge in a batch, or its `valid` members, by Chan's parallel formula."""
        x = jnp.asarray(x, self.mean.dtype).reshape(-1, *self.mean.shape)
        where = None if valid is None else valid.reshape(-1, *[1] * self.mean.ndim)
        added = float(len(x)) if valid is None else valid.sum()
        share, shift = added / (self.count + added), x.mean(0, where=where) - self.mean
        spread = x.var(0, where=where) + (1 - share) * shift**2
        variance = (1 - share) * self.variance + share * spread
        return Moments(self.count + added, self.mean + share * shift, variance)

    def normalize(self, x: Float[Array, "*batch_and_shape"]) -> Float[Array, "*batch_and_shape"]:
        return jnp.clip((x - self.mean) / jnp.sqrt(self.variance + 1e-8), -10.0, 10.0)

    @property
    def root_mean_square(self) -> Float[Array, "*shape"]:
        """1 until something other than 0 has been seen, so that dividing by it does nothing."""
        square = self.variance + self.mean**2
        return jnp.where(square == 0, 1.0, jnp.sqrt(square + 1e-16))
