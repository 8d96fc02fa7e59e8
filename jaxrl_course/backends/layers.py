"""The layers of the default networks, in plain JAX. The native kernel is held to these."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.convolution import Images, Kernel, Strides, matrix_convolution

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "gelu": jax.nn.gelu,
    "elu": jax.nn.elu,
}
DENSE, NORM, CONVOLUTION = "dense", "norm", "convolution"
_exporting: Any = jax.make_user_context(False)


def for_export() -> AbstractContextManager[Any]:
    """What is traced inside this does not ask for its platform, which ONNX cannot say."""
    return _exporting(True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Weights, a bias, and then an activation. All but a convolution flatten each sample first."""

    weights: Array
    bias: Array
    kind: str = jax.tree.static(default=DENSE)
    activation: str | None = jax.tree.static(default=None)
    strides: Strides = jax.tree.static(default=(1, 1))
    # A dense layer may end a residual block of this many layers, itself included. It then adds
    # the block's input before its activation. Blocks do not overlap.
    skip: int = jax.tree.static(default=0)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a batch of `shape`."""
        sides = zip(shape[1:3], self.weights.shape, self.strides, strict=False)
        image = [(n - side) // stride + 1 for n, side, stride in sides] if self.convolves else []
        return (shape[0], *image, self.weights.shape[-1])

    @property
    def convolves(self) -> bool:
        return self.kind == CONVOLUTION

    def activate(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return ACTIVATIONS[self.activation](x) if self.activation else x


def joined(parts: Sequence[Float[Array, "B ..."]]) -> Float[Array, "B ..."]:
    """Several inputs, flattened and side by side. One alone keeps its shape."""
    return parts[0] if len(parts) == 1 else jnp.concatenate([_flat(x) for x in parts], -1)


def in_turn(
    layers: Sequence[Layer],
    x: Float[Array, "B ..."],
    product: Callable[[Array, Array], Array] = jnp.matmul,
    last_product: Callable[[Array, Array], Array] | None = None,
) -> Iterator[tuple[Float[Array, "B ..."], Float[Array, "B ..."]]]:
    """Each layer's output, before its activation and after."""
    inputs = []
    for layer in layers:
        inputs.append(x)
        if layer.convolves:
            x = convolve(x, layer.weights, layer.strides)
        elif layer.kind == NORM:
            x = normalize(_flat(x), layer.weights)
        else:
            is_last = len(inputs) == len(layers)
            x = (last_product if is_last and last_product else product)(_flat(x), layer.weights)
        x += layer.bias
        if layer.skip:
            x += _flat(inputs[-layer.skip])
        yield x, (x := layer.activate(x))


def _flat(x: Float[Array, "B ..."]) -> Float[Array, "B size"]:
    return x.reshape(x.shape[0], -1)


def normalize(x: Float[Array, "B size"], gain: Float[Array, "size"]) -> Float[Array, "B size"]:
    """Layer normalisation (Ba et al., 2016), with Flax's form of the variance and its epsilon."""
    mean = x.mean(-1, keepdims=True)
    variance = jnp.maximum(0.0, (x * x).mean(-1, keepdims=True) - mean * mean)
    return (x - mean) * (jax.lax.rsqrt(variance + 1e-6) * gain)


def stock_convolution(x: Images, kernel: Kernel, strides: Strides) -> Images:
    return jax.lax.conv_general_dilated(
        x, kernel, strides, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve(x: Images, kernel: Kernel, strides: Strides) -> Images:
    if _exporting.value:
        return stock_convolution(x, kernel, strides)
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=lambda x, kernel: matrix_convolution(x, kernel, strides),
        default=lambda x, kernel: stock_convolution(x, kernel, strides),
    )
