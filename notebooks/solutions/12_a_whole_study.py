import jax.numpy as jnp


def warm_cosine(progress, warm_up):
    falling = 0.5 + 0.5 * jnp.cos(jnp.pi * (progress - warm_up) / (1 - warm_up))
    return jnp.where(progress < warm_up, progress / warm_up, falling)


def chance_of_improvement(new, old):
    return ((new[:, None] > old) + 0.5 * (new[:, None] == old)).mean()
