"""What counts as an image, and the networks that encode one."""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import zeros
from jaxtyping import Array, Float

from jaxrl_course.backends.layers import CONVOLUTION, Layer
from jaxrl_course.networks.layers import Dense, LayerNorm, parameter, uniform_weights
from jaxrl_course.networks.stack import Stack


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether one observation is (height, width, channels) and fits a 3x3 filter."""
    return len(shape) == 3 and min(shape[:2]) >= 3


def channels_lead(shape: tuple[int, ...]) -> bool:
    """Whether it is (frames or channels, height, width), or (frames, height, width, channels)."""
    if len(shape) not in (3, 4) or shape[0] >= min(sides := shape[1:3]):
        return False
    is_square = len(shape) == 3 and sides[0] == sides[1] >= 3
    return is_square or (min(sides) >= 16 and math.prod(shape[3:]) <= 4)


def is_large(shape: tuple[int, ...]) -> bool:
    """Whether an image, with its channels last, gets the Nature network by default."""
    return is_image(shape) and min(shape[:2]) >= 64


class ConvNet(nn.Module):
    """A small encoder: 3x3 filters, with strided layers first while the image is over 16 wide."""

    channels: int = 16
    layer_norm: bool = False

    smallest: ClassVar[int] = 3  # side of an image

    @nn.compact
    def __call__(self, images: Float[Array, "B H W C"]) -> Stack:
        stack = Stack.of(images)
        for layer in range(images.shape[1]):
            *sides, channels = stack.shape[1:]
            stride = 2 if max(sides) > 16 and min(sides) >= 7 else 1
            shape = (3, 3, channels, self.channels)
            kernel = parameter(self, f"kernel_{layer}", uniform_weights(1.4), shape)
            bias = parameter(self, f"bias_{layer}", zeros, (self.channels,))
            stack = stack.add(Layer(kernel, bias, CONVOLUTION, strides=(stride, stride)))
            if stride == 1:
                break
            stack = stack.activate("relu")
        return (LayerNorm()(stack) if self.layer_norm else stack).activate("relu")


class Convolution(nn.Module):
    """With no padding."""

    filters: int
    size: int
    stride: int = 1
    gain: float = 1.4

    @nn.compact
    def __call__(self, stack: Stack) -> Stack:
        shape = (self.size, self.size, stack.shape[-1], self.filters)
        kernel = parameter(self, "kernel", uniform_weights(self.gain), shape)
        bias = parameter(self, "bias", zeros, (self.filters,))
        return stack.add(Layer(kernel, bias, CONVOLUTION, strides=(self.stride, self.stride)))


class NatureNet(nn.Module):
    """DQN's network (Mnih et al., 2015): three convolutions and 512 features, each with a ReLU."""

    layer_norm: bool = False

    smallest: ClassVar[int] = 36

    @nn.compact
    def __call__(self, images: Float[Array, "B H W C"]) -> Stack:
        stack = Stack.of(images)
        for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            stack = Convolution(filters, size, stride)(stack)
            if self.layer_norm:  # over the whole of each image's features
                stack = Stack.of(LayerNorm()(stack).activate("relu").output().reshape(stack.shape))
            else:
                stack = stack.activate("relu")
        stack = Dense(512, 1.4)(stack)
        return (LayerNorm()(stack) if self.layer_norm else stack).activate("relu")


class ImpalaNet(nn.Module):
    """IMPALA's deep network (Espeholt et al., 2018), which ends in 256 features.

    Each of its three stages is a convolution, a max pool and two residual blocks.
    """

    layer_norm: bool = False

    smallest: ClassVar[int] = 3

    @nn.compact
    def __call__(self, images: Float[Array, "B H W C"]) -> Stack:
        def convolve(x: Float[Array, "B H W C"], filters: int) -> Float[Array, "B H W filters"]:
            padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
            stack = Convolution(filters, 3, gain=1.0)(Stack.of(padded))
            return stack.output().reshape(stack.shape)

        x = images
        for filters in (16, 32, 32):
            x = max_pool(convolve(x, filters))
            for _ in range(2):
                x += convolve(nn.relu(convolve(nn.relu(x), filters)), filters)
            if self.layer_norm:
                x = LayerNorm()(Stack.of(x)).output().reshape(x.shape)
        stack = Dense(256, 1.4)(Stack.of(nn.relu(x)))
        return (LayerNorm()(stack) if self.layer_norm else stack).activate("relu")


def max_pool(x: Float[Array, "B H W C"]) -> Float[Array, "B h w C"]:
    """Flax's `max_pool` of 3x3, with a stride of 2 and "SAME" padding.

    As slices, it avoids XLA's scatter for a window's gradient, which a CPU does not vectorise.
    """
    for axis in (1, 2):
        side, padding = x.shape[axis], [(0, 0)] * 4
        padding[axis] = side % 2, 1
        x = jnp.pad(x, padding, constant_values=jnp.finfo(x.dtype).min)
        a, b, c = (jax.lax.slice_in_dim(x, i, i + side + side % 2 - 1, 2, axis) for i in range(3))
        x = jnp.maximum(jnp.maximum(a, b), c)
    return x


ENCODERS = {"small": ConvNet, "nature": NatureNet, "impala": ImpalaNet}


def fits(encoder: str, shape: tuple[int, ...]) -> bool:
    return is_image(shape) and min(shape[:2]) >= ENCODERS[encoder].smallest
