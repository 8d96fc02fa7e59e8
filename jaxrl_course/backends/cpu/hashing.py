"""A keyed hash of a counter, in a few operations that fuse with their neighbours."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A bijection in which each input bit flips each output bit half the time (lowbias32)."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def keyed_hash(
    words: UInt32[Array, "2"], counter: UInt32[Array, "*shape"]
) -> UInt32[Array, "*shape"]:
    """Stored datasets replay through this function, so its values must never change."""
    # `_mix` keeps 0 at 0, which would make the first draw of key(0) the most extreme there is.
    first = jnp.where(words[0] | words[1] == 0, np.uint32(0x9E3779B9), words[0])
    return _mix(_mix(_mix(counter) ^ first) + words[1])
