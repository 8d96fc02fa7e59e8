"""The default Flax modules. Each takes a batch: `(obs, carry) -> (output, carry)`."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends import random
from jaxrl_course.backends.kernels import convolve
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.networks.user_modules import call_linen
from jaxrl_course.ops.losses import dueling

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "gelu": jax.nn.gelu,
    "elu": jax.nn.elu,
}


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether one observation is (height, width, channels) and fits a 3x3 filter."""
    return len(shape) == 3 and min(shape[:2]) >= 3


def _weights(gain: float) -> Callable[..., Array]:
    """Uniform with variance gain^2 / fan-in. Orthogonal weights take far longer to compile."""

    def init(key: Key, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        return (2 * random.uniform(key, shape) - 1) * gain * math.sqrt(3 / math.prod(shape[:-1]))

    return init


class Dense(nn.Module):
    size: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "B inputs"]) -> Float[Array, "B size"]:
        kernel = _parameter(self, "kernel", _weights(self.gain), (x.shape[-1], self.size))
        return x @ kernel + _parameter(self, "bias", nn.initializers.zeros, (self.size,))


def _parameter(module: nn.Module, name: str, init: Any, shape: tuple[int, ...]) -> Any:
    """`module.param` without its check, which traces the initialiser again on every call."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, init, shape)


class ConvNet(nn.Module):
    """A small encoder: 3x3 filters, with strided layers first while the image is over 16 wide."""

    channels: int = 16
    layer_norm: bool = False
    convolve: Callable[[Array, Array, int], Array] = convolve

    @nn.compact
    def __call__(self, x: Float[Array, "B H W C"]) -> Float[Array, "B features"]:
        for layer in range(x.shape[1]):
            stride = 2 if max(x.shape[1:3]) > 16 and min(x.shape[1:3]) >= 7 else 1
            shape = (3, 3, x.shape[-1], self.channels)
            x = self.convolve(x, _parameter(self, f"kernel_{layer}", _weights(1.4), shape), stride)
            x += _parameter(self, f"bias_{layer}", nn.initializers.zeros, (self.channels,))
            if stride == 1:
                break
            x = jax.nn.relu(x)
        x = x.reshape(len(x), -1)
        return jax.nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)


class Torso(nn.Module):
    """Images through a ConvNet and the rest flattened, then an MLP and, if recurrent, a GRU."""

    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    layer_norm: bool = False
    recurrent: bool = False
    convolve: Callable[[Array, Array, int], Array] = convolve

    def initial_carry(self) -> Tree:
        return jnp.zeros(self.hidden[-1]) if self.recurrent else ()

    @nn.compact
    def __call__(self, obs: Tree, carry: Tree) -> tuple[Float[Array, "B features"], Tree]:
        parts = [
            ConvNet(layer_norm=self.layer_norm, convolve=self.convolve)(x)
            if is_image(x.shape[1:])
            else x.reshape(len(x), -1)
            for x in jax.tree.leaves(obs)
        ]
        x = jnp.concatenate(parts, axis=-1)
        for size in self.hidden:
            x = Dense(size, 1.4)(x)
            x = ACTIVATIONS[self.activation](nn.LayerNorm()(x) if self.layer_norm else x)
        if self.recurrent:
            carry, memory = nn.GRUCell(self.hidden[-1], recurrent_kernel_init=_weights(1))(carry, x)
            x = jnp.concatenate([x, memory], axis=-1)
        return x, carry


OUTPUT_LAYER = "Dense_0"  # its name among a Model's parameters


class Model(nn.Module):
    """A torso, ours or the user's, with the output layer that an agent needs."""

    torso: Any
    outputs: int
    gain: float = 1.0
    log_std: int = 0  # append this many learned log standard deviations; True, one for each output
    atoms: int | None = None  # give each output this many values
    dueling: bool = False
    mixer: Any = None  # joins an action to the features of a torso that cannot take one
    features: bool = False  # return the torso's features beside the output

    @nn.nowrap
    def initial_carry(self) -> Tree:
        torso = self.torso
        return torso.initial_carry() if hasattr(torso, "initial_carry") else ()

    @nn.compact
    def __call__(self, obs: Tree, carry: Tree, action: Array | None = None) -> tuple[Tree, Tree]:
        if action is not None and self.mixer is None:
            obs = (obs, action)
        x, carry = call_linen(self.torso, obs, carry)
        x = x.reshape(len(x), -1)
        if action is not None and self.mixer is not None:
            x, _ = self.mixer((x, action), ())
        atoms = self.atoms or 1
        output = Dense(self.outputs * atoms, self.gain)(x)
        if self.dueling:
            value = Dense(atoms, self.gain)(x)[:, None]
            output = dueling(value, output.reshape(-1, self.outputs, atoms)).reshape(output.shape)
        if self.atoms:
            output = output.reshape(-1, self.outputs, atoms)
        if self.log_std:
            size = self.outputs if self.log_std is True else self.log_std
            log_std = _parameter(self, "log_std", nn.initializers.zeros, (size,))
            output = jnp.concatenate([output, jnp.broadcast_to(log_std, (len(x), size))], axis=-1)
        return (output, x) if self.features else output, carry
