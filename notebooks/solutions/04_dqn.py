import jax.numpy as jnp


def double_q_target(reward, discount, next_q, next_target_q):
    best = next_q.argmax(-1)
    return reward + discount * next_target_q[jnp.arange(len(best)), best]
