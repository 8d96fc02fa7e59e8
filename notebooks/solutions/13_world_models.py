import jax.numpy as jnp


def refit(plans, returns, elites):
    best = plans[jnp.argsort(returns)[-elites:]]
    return best.mean(0), best.std(0)
