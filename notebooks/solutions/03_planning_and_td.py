import jax.numpy as jnp


def bellman_backup(values, transitions, rewards, gamma):
    return (rewards + gamma * transitions @ values).max(1)


def q_update(value, reward, next_values, terminated, step_size, gamma):
    target = reward + gamma * jnp.where(terminated, 0.0, next_values.max())
    return value + step_size * (target - value)
