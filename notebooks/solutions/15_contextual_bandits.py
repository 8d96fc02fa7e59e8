import jax.numpy as jnp


def linear_bound(a, b, x, confidence):
    direction = jnp.linalg.solve(a, x)
    return direction @ b + confidence * jnp.sqrt(direction @ x)
