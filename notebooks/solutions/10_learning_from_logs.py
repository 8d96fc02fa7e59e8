import jax.numpy as jnp


def expectile_loss(error, tau):
    return (jnp.where(error < 0, 1 - tau, tau) * error**2).mean()
