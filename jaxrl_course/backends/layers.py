"""The layers of the default networks, in plain JAX. The native kernel is held to these."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends.cpu.convolution import Images, Kernel, matrix_convolution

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
    stride: int = jax.tree.static(default=1)

    def then(self, activation: str | None) -> "Layer":
        return dataclasses.replace(self, activation=activation)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a batch of `shape`."""
        sides = zip(shape[1:3], self.weights.shape[:2], strict=True)
        image = [(n - side) // self.stride + 1 for n, side in sides] if self.convolves else []
        return (shape[0], *image, self.weights.shape[-1])

    @property
    def convolves(self) -> bool:
        return self.kind == CONVOLUTION

    def __call__(
        self, x: Float[Array, "B ..."], product: Callable[[Array, Array], Array] = jnp.matmul
    ) -> Float[Array, "B ..."]:
        if self.convolves:
            x = convolve(x, self.weights, self.stride)
        else:
            x = x.reshape(x.shape[0], -1)
            x = normalize(x, self.weights) if self.kind == NORM else product(x, self.weights)
        x += self.bias
        return ACTIVATIONS[self.activation](x) if self.activation else x


def normalize(x: Float[Array, "B size"], gain: Float[Array, "size"]) -> Float[Array, "B size"]:
    """Layer normalisation (Ba et al., 2016), with Flax's form of the variance and its epsilon."""
    mean = x.mean(-1, keepdims=True)
    variance = jnp.maximum(0.0, (x * x).mean(-1, keepdims=True) - mean * mean)
    return (x - mean) * (jax.lax.rsqrt(variance + 1e-6) * gain)


def stock_convolution(x: Images, kernel: Kernel, stride: int) -> Float[Array, "B h w filters"]:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve(x: Images, kernel: Kernel, stride: int) -> Float[Array, "B h w filters"]:
    if _exporting.value:
        return stock_convolution(x, kernel, stride)
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=lambda x, kernel: matrix_convolution(x, kernel, stride),
        default=lambda x, kernel: stock_convolution(x, kernel, stride),
    )
