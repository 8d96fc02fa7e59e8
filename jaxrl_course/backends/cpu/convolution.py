"""A convolution without padding, as a matrix product."""

import jax.numpy as jnp
from jaxtyping import Array, Float

Images = Float[Array, "B H W C"]
Kernel = Float[Array, "kh kw C filters"]
Strides = tuple[int, int]  # down and across


def matrix_convolution(x: Images, kernel: Kernel, strides: Strides) -> Images:
    """Patches times a matrix. XLA's own CPU gradient of a small convolution is much slower."""
    (height, width, _, filters), (down, across) = kernel.shape, strides
    rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
    strips = jnp.concatenate([x[:, :, j : j + columns : across] for j in range(width)], axis=-1)
    patches = jnp.concatenate([strips[:, i : i + rows : down] for i in range(height)], axis=-1)
    flat = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, filters)
    return flat.reshape(*patches.shape[:-1], filters)
