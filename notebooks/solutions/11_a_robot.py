import jax.numpy as jnp


def gaussian_log_prob(action, mean, log_std):
    z = (action - mean) / jnp.exp(log_std)
    return (-0.5 * z**2 - log_std - 0.5 * jnp.log(2 * jnp.pi)).sum(-1)
