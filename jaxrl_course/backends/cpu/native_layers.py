"""A stack of layers in one native call, and its gradients in another.

Every operation's arguments begin with the input, and then each layer's weights and bias.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.interpreters import ad
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.primitive import Operation, Shape
from jaxrl_course.backends.layers import CONVOLUTION, DENSE, NORM, Layer

# In the order of the enums in csrc/kernels.h.
KINDS = (DENSE, NORM, CONVOLUTION)
ACTIVATIONS = (None, "tanh", "relu")
TOO_MANY_WEIGHTS = 512 * 512  # From here on, XLA's products are as fast or faster.


def takes(activation: str | None, weights: int) -> bool:
    return activation in ACTIVATIONS and weights < TOO_MANY_WEIGHTS


def feed_forward(
    layers: Sequence[Layer], x: Float[Array, "B ..."], lanes: int
) -> Float[Array, "B ..."]:
    params, structure = jax.tree.flatten(list(layers))
    return Forward(lanes=lanes, structure=structure)(x, *params)[0]


def describe(layer: Layer, before: Shape, after: Shape) -> list[int]:
    """The fields of `Shape` in csrc/kernels.h, for a layer between batches of these shapes."""
    *height, width = layer.weights.shape
    if layer.convolves and height[0] != height[1]:
        raise ValueError(f"The kernel takes square filters, not {height[0]} by {height[1]}.")
    image = (height[0], *before[2:], after[2]) if layer.convolves else (0, 0, 0, 0)
    codes = KINDS.index(layer.kind), ACTIVATIONS.index(layer.activation)
    sizes = math.prod(before[1:]), math.prod(after[1:]), math.prod(height), width
    return [*codes, *sizes, layer.stride, *image]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnLayers(Operation):
    structure: Any  # of the list of layers

    @property
    def count(self) -> int:
        """Of the input and the parameters."""
        return 1 + self.structure.num_leaves

    def own_to_a_run(self) -> int:
        return 1

    def outputs(self, x: Array, *params: Array) -> list[Array]:
        layers = self.structure.unflatten(params)
        return list(itertools.accumulate(layers, lambda x, layer: layer(x), initial=x))[1:]

    def walk(self, shapes: Sequence[Shape]) -> list[tuple[Layer, Shape, Shape]]:
        """Each layer, with the shapes of its input and its output."""
        params = [jax.ShapeDtypeStruct(x, np.float32) for x in shapes[1 : self.count]]
        found, before = [], shapes[0]
        for layer in self.structure.unflatten(params):
            found.append((layer, before, before := layer.output_shape(before)))
        return found

    def attributes(self, *shapes: Shape) -> dict[str, Any]:
        return {"table": np.array([describe(*x) for x in self.walk(shapes)], np.int64).ravel()}

    def work(self, *shapes: Shape) -> int:
        walk = self.walk(shapes)
        return sum(math.prod(after[:-1]) * layer.weights.size for layer, _, after in walk)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward(_OnLayers):
    """The last layer's output or, for a gradient to come, every layer's."""

    keeps_all: bool = False

    handler: ClassVar[str | None] = "jaxrl_forward"

    def twin(self, *arrays: Array) -> Sequence[Array]:
        return self.outputs(*arrays)[0 if self.keeps_all else -1 :]

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return [after for _, _, after in self.walk(shapes)][0 if self.keeps_all else -1 :]

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        if self.keeps_all:  # a second derivative
            return super().jvp(arrays, tangents)
        outputs = dataclasses.replace(self, keeps_all=True)(*arrays)
        of_x, *of_params = (not isinstance(x, ad.Zero) for x in tangents)
        shared = {"lanes": self.lanes, "batched": self.batched, "structure": self.structure}
        tangent = Tangent(**shared, of_x=of_x, of_params=any(of_params))
        moving = map(ad.instantiate_zeros, tangents[tangent.moving])
        return outputs[-1:], tangent(*arrays, *outputs, *moving)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Derivative(_OnLayers):
    """After the parameters come every layer's output, which the twin does without."""

    of_x: bool
    of_params: bool

    @property
    def moving(self) -> slice:
        return slice(0 if self.of_x else 1, self.count if self.of_params else 1)

    @property
    def known(self) -> int:
        """How many arguments come from the forward pass."""
        return self.count + self.structure.num_leaves // 2

    def last_output(self, arrays: Sequence[Array], *moved: Array) -> list[Array]:
        arrays = list(arrays[: self.count])
        arrays[self.moving] = moved
        return self.outputs(*arrays)[-1:]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tangent(_Derivative):
    """How the output moves with the moving arguments. `jax.grad` turns it into `Backward`."""

    def twin(self, *arrays: Array) -> Sequence[Array]:
        function = functools.partial(self.last_output, arrays)
        return jax.jvp(function, arrays[self.moving], arrays[self.known :])[1]

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return [shapes[self.known - 1]]

    def transpose(self, cotangents: Sequence[Array], arrays: Sequence[Any]) -> Sequence[Array]:
        gradients = Backward(**vars(self))(*arrays[: self.known], *cotangents)
        pairs = zip(gradients, arrays[self.known :], strict=True)
        return [gradient for gradient, x in pairs if ad.is_undefined_primal(x)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward(_Derivative):
    """The gradients of the moving arguments, from that of the output."""

    handler: ClassVar[str | None] = "jaxrl_backward"

    def twin(self, *arrays: Array) -> Sequence[Array]:
        function = functools.partial(self.last_output, arrays)
        return jax.vjp(function, *arrays[self.moving])[1]([arrays[-1]])

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return shapes[self.moving]

    def attributes(self, *shapes: Shape) -> dict[str, Any]:
        return super().attributes(*shapes) | {"of_x": self.of_x, "of_params": self.of_params}
