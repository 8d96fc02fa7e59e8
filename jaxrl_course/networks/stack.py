"""Layers that wait to be run, since they run best together, in one call."""

import dataclasses
import math
from typing import NamedTuple

from jaxtyping import Array, Float

from jaxrl_course.backends.layers import Layer
from jaxrl_course.backends.training import feed_forward


class Stack(NamedTuple):
    """An input, and the layers that it will go through. Several parts are joined side by side."""

    parts: tuple[Float[Array, "B ..."], ...]
    layers: tuple[Layer, ...] = ()

    @staticmethod
    def of(*parts: Float[Array, "B ..."]) -> "Stack":
        return Stack(parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output."""
        shape = self.parts[0].shape
        if len(self.parts) > 1:
            shape = shape[0], sum(math.prod(x.shape[1:]) for x in self.parts)
        for layer in self.layers:
            shape = layer.output_shape(shape)
        return shape

    @property
    def size(self) -> int:
        """Of one sample's output."""
        return math.prod(self.shape[1:])

    def add(self, layer: Layer) -> "Stack":
        return Stack(self.parts, (*self.layers, layer))

    def change_last(self, **changes: object) -> "Stack":
        last = dataclasses.replace(self.layers[-1], **changes)
        return Stack(self.parts, (*self.layers[:-1], last))

    def activate(self, activation: str) -> "Stack":
        return self.change_last(activation=activation)

    def output(self) -> Float[Array, "B size"]:
        return feed_forward(self.layers, *self.parts).reshape(self.shape[0], self.size)
