import jax.numpy as jnp


def new_estimate(estimate, pulls, reward):
    return estimate + (reward - estimate) / pulls


def upper_bounds(estimates, pulls, time, confidence):
    width = jnp.sqrt(jnp.log(time) / pulls)
    return jnp.where(pulls == 0, jnp.inf, estimates + confidence * width)
