import jax.numpy as jnp


def option_targets(reward, discount, next_q, can_start, goes_on):
    best = jnp.where(can_start, next_q, -jnp.inf).max()
    return reward + discount * jnp.where(goes_on, next_q, best)
