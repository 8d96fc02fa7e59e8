import jax.numpy as jnp


def shop_day(stock, order, demand, holding_cost):
    shelved = jnp.minimum(stock + order, 10)
    sold = jnp.minimum(shelved, demand)
    return shelved - sold, sold - holding_cost * (shelved - sold)
