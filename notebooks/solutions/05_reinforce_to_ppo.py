import jax.numpy as jnp


def advantages(reward, discount, done, value, next_value, trace_lambda):
    error = reward + discount * next_value - value
    later, found = 0.0, []
    for t in reversed(range(len(reward))):
        later = error[t] + discount[t] * trace_lambda * (1 - done[t]) * later
        found.append(later)
    return jnp.stack(found[::-1])


def clipped_loss(ratio, advantage, clip_range):
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage).mean()
