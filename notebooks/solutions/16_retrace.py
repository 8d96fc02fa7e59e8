import jax.numpy as jnp


def retrace_target(reward, discount, q, next_value, ratio, trace_lambda):
    error = reward + discount * next_value - q
    trace = discount[:-1] * trace_lambda * jnp.minimum(ratio[1:], 1.0)
    return q[0] + error[0] + (jnp.cumprod(trace) * error[1:]).sum()
