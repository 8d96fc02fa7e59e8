"""The layers that the default networks are made of. Each adds itself to a `Stack`."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.nn.initializers import ones, zeros
from jaxtyping import Array

from jaxrl_course.backends import random
from jaxrl_course.backends.layers import NORM, Layer
from jaxrl_course.core.types import Key
from jaxrl_course.networks.stack import Stack


def uniform_weights(gain: float) -> Callable[..., Array]:
    """Uniform with variance gain^2 / fan-in. Orthogonal weights take far longer to compile."""

    def init(key: Key, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        return (2 * random.uniform(key, shape) - 1) * gain * math.sqrt(3 / math.prod(shape[:-1]))

    return init


class Dense(nn.Module):
    size: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, stack: Stack) -> Stack:
        kernel = parameter(self, "kernel", uniform_weights(self.gain), (stack.size, self.size))
        return stack.add(Layer(kernel, parameter(self, "bias", zeros, (self.size,))))


class LayerNorm(nn.Module):
    @nn.compact
    def __call__(self, stack: Stack) -> Stack:
        scale = parameter(self, "scale", ones, (stack.size,))
        return stack.add(Layer(scale, parameter(self, "bias", zeros, (stack.size,)), NORM))


def parameter(module: nn.Module, name: str, init: Any, shape: tuple[int, ...]) -> Any:
    """`module.param` without its check, which traces the initialiser again on every call."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, init, shape)
