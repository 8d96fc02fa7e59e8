import jax.numpy as jnp


def tracking_reward(command, velocity, sigma):
    return jnp.exp(-((command - velocity) ** 2).sum(-1) / sigma)
