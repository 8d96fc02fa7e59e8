"""A stack of layers in one native call, and its gradients in another."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.derivatives import Forward
from jaxrl_course.backends.cpu.primitive import Shape
from jaxrl_course.backends.layers import CONVOLUTION, DENSE, NORM, Layer, in_turn, joined

# In the order of the enums in csrc/kernels.h.
KINDS = (DENSE, NORM, CONVOLUTION)
ACTIVATIONS = (None, "relu", "tanh", "elu", "swish", "gelu")
_SAVES_SLOPES = ("swish", "gelu")  # The output of any other gives its slope.


def feed_forward(
    layers: Sequence[Layer], *parts: Float[Array, "B ..."], lanes: int
) -> Float[Array, "B ..."]:
    # The kernel joins the parts, and takes no gradient of one that needs none.
    if layers[0].kind != DENSE or any(x.skip == i + 1 for i, x in enumerate(layers)):
        parts = (joined(parts),)
    params, structure = jax.tree.flatten(list(layers))
    return Forward(lanes=lanes, function=Layers(structure, len(parts)))(*parts, *params)[0]


def describe(layer: Layer, before: Shape, after: Shape) -> list[int]:
    """The fields of `Shape` in csrc/kernels.h, for a layer between batches of these shapes."""
    *height, width = layer.weights.shape
    codes = KINDS.index(layer.kind), ACTIVATIONS.index(layer.activation), layer.skip
    sizes = math.prod(before[1:]), math.prod(after[1:]), math.prod(height), width
    if not layer.convolves:
        return [*codes, *sizes, *[0] * 7]
    channels, image_line = before[3], before[2] * before[3]
    steps = layer.strides[0] * image_line, layer.strides[1] * channels
    return [*codes, *sizes, height[0], height[1] * channels, image_line, *after[1:3], *steps]


@dataclasses.dataclass(frozen=True)
class Layers:
    """A `derivatives.Function` of the input's parts, and then each layer's weights and bias."""

    structure: Any  # of the list of layers
    parts: int

    name = "layers"

    def values(self, *arrays: Array) -> list[Array]:
        """From the last layer back: its output and, if it saves them, its slopes."""
        layers, found = self.structure.unflatten(arrays[self.parts :]), []
        steps = in_turn(layers, joined(arrays[: self.parts]))
        for layer, (before, after) in zip(layers, steps, strict=True):
            if layer.activation in _SAVES_SLOPES:
                found.append(jax.jvp(layer.activate, (before,), (jnp.ones_like(before),))[1])
            found.append(after)
        return found[::-1]

    def walk(self, shapes: Sequence[Shape]) -> list[tuple[Layer, Shape, Shape]]:
        """Each layer, with the shapes of its input and its output."""
        params = [jax.ShapeDtypeStruct(x, np.float32) for x in shapes[self.parts :]]
        size = sum(math.prod(x[1:]) for x in shapes[: self.parts])
        found, before = [], shapes[0] if self.parts == 1 else (shapes[0][0], size)
        for layer in self.structure.unflatten(params):
            found.append((layer, before, before := layer.output_shape(before)))
        return found

    def shapes(self, *shapes: Shape) -> list[Shape]:
        steps = self.walk(shapes)[::-1]
        return [y for x, _, y in steps for _ in range(1 + (x.activation in _SAVES_SLOPES))]

    def table(self, *shapes: Shape) -> list[int]:
        return [number for step in self.walk(shapes) for number in describe(*step)]

    def work(self, *shapes: Shape) -> int:
        return sum(math.prod(y[:-1]) * layer.weights.size for layer, _, y in self.walk(shapes))

    def first_parameter(self) -> int:
        return self.parts

    def gradients_for(self, moving: Sequence[bool]) -> tuple[bool, ...]:
        params = moving[self.parts :]
        return (*moving[: self.parts], *[any(params)] * len(params))
