"""The default Flax modules. Each takes a batch: `(obs, carry) -> (output, carry)`."""

import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import lecun_normal, zeros
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends import gru
from jaxrl_course.backends.layers import Layer
from jaxrl_course.backends.training import unroll_gru
from jaxrl_course.core.types import Tree
from jaxrl_course.networks.images import ENCODERS, ConvNet, fits, is_image
from jaxrl_course.networks.layers import Dense, LayerNorm, parameter, uniform_weights
from jaxrl_course.networks.stack import Stack
from jaxrl_course.networks.user_modules import call_linen
from jaxrl_course.ops.losses import dueling


class ResidualBlock(nn.Module):
    """x + Dense(activation(Dense(LayerNorm(x)))), four times as wide inside (Lee et al., 2025)."""

    activation: str

    @nn.compact
    def __call__(self, stack: Stack) -> Stack:
        inner = Dense(4 * stack.size, 1.4)(LayerNorm()(stack)).activate(self.activation)
        return Dense(stack.size, 1.4)(inner).change_last(skip=3)


class _Gate(nn.Module):
    initial: Callable[..., Array]

    @nn.compact
    def __call__(self, inputs: int, size: int, biased: bool) -> tuple[Array, Any]:
        kernel = parameter(self, "kernel", self.initial, (inputs, size))
        return kernel, parameter(self, "bias", zeros, (size,)) if biased else None


class GRUCell(nn.Module):
    """Flax's GRU, with its parameters' names, and the three gates joined into one product.

    The rows of `x` are every step of some sequences, and it returns the state after each.
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows size"], carry: Float[Array, "B H"], done: Bool[Array, "T B"]
    ) -> Float[Array, "rows H"]:
        size = carry.shape[-1]
        of_x = [_Gate(lecun_normal(), name=f"i{k}")(x.shape[-1], size, True) for k in "rzn"]
        of_state = [_Gate(uniform_weights(1), name=f"h{k}")(size, size, k == "n") for k in "rzn"]
        weights, bias = (jnp.concatenate(each, -1) for each in zip(*of_x, strict=True))
        inputs = Stack.of(x).add(Layer(weights, bias)).output().reshape(*done.shape, 3 * size)
        cell = gru.Cell(jnp.concatenate([kernel for kernel, _ in of_state], -1), of_state[-1][1])
        return unroll_gru(cell, inputs, carry, done).reshape(x.shape[0], size)


class Torso(nn.Module):
    """Images through an encoder and the rest flattened, then an MLP and, if recurrent, a GRU.

    With `residual`, each of the `hidden` sizes is a residual block. A linear layer leads into each
    new width, and a layer norm follows the last block.
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    layer_norm: bool = False
    recurrent: bool = False
    residual: bool = False
    encoder: str = "small"  # of the images that are large enough for it: one of ENCODERS
    encoder_alone: bool = False  # whether an image with no other input skips the MLP

    def initial_carry(self) -> Tree:
        return jnp.zeros(self.hidden[-1]) if self.recurrent else ()

    def __call__(self, obs: Tree, carry: Tree) -> tuple[Float[Array, "B features"], Tree]:
        stack, carry = self.stack(obs, carry)
        return stack.output(), carry

    @nn.compact
    def stack(self, obs: Tree, carry: Tree, done: Any = None) -> tuple[Stack, Tree]:
        """The features, as a stack that an output layer can join. For `done`, see `GRUCell`."""

        def encoded(x: Float[Array, "B ..."]) -> Stack:
            encoder = ENCODERS[self.encoder] if fits(self.encoder, x.shape[1:]) else ConvNet
            return encoder(layer_norm=self.layer_norm)(x) if is_image(x.shape[1:]) else Stack.of(x)

        parts = [encoded(x) for x in jax.tree.leaves(obs)]
        stack = parts[0] if len(parts) == 1 else Stack.of(*(part.output() for part in parts))
        if self.residual:
            for before, size in itertools.pairwise((0, *self.hidden)):
                stack = stack if size == before else Dense(size)(stack)
                stack = ResidualBlock(self.activation)(stack)
            stack = LayerNorm()(stack)
        elif not (self.encoder_alone and len(parts) == 1 and stack.layers):
            for size in self.hidden:
                stack = Dense(size, 1.4)(stack)
                stack = (LayerNorm()(stack) if self.layer_norm else stack).activate(self.activation)
        if self.recurrent:
            x = stack.output()
            carry = GRUCell()(x, carry, jnp.zeros((1, x.shape[0]), bool) if done is None else done)
            stack = Stack.of(x, carry)
        return stack, carry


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
    own_critic: bool = False  # the torso is a `critic_network`, and may give the value itself

    @nn.nowrap
    def initial_carry(self) -> Tree:
        torso = self.torso
        return torso.initial_carry() if hasattr(torso, "initial_carry") else ()

    @nn.compact
    def __call__(
        self, obs: Tree, carry: Tree, action: Array | None = None, done: Any = None
    ) -> tuple[Tree, Tree]:
        if isinstance(self.torso, Torso):
            seen = obs if action is None or self.mixer is not None else (obs, action)
            stack, carry = self.torso.stack(seen, carry, done)
        else:
            x, carry = call_linen(self.torso, obs, carry, action if self.own_critic else None)
            stack = Stack.of(x)
            if self.own_critic and stack.size == self.outputs == 1:
                return stack.output(), carry
        if action is not None and self.mixer is not None:
            stack, _ = self.mixer.stack((stack.output(), action), ())
        if self.dueling or self.features:  # The features have two readers.
            stack = Stack.of(stack.output())
        atoms = self.atoms or 1
        output = Dense(self.outputs * atoms, self.gain)(stack).output()
        if self.dueling:
            value = Dense(atoms, self.gain)(stack).output()[:, None]
            output = dueling(value, output.reshape(-1, self.outputs, atoms)).reshape(output.shape)
        if self.atoms:
            output = output.reshape(-1, self.outputs, atoms)
        if self.log_std:
            size = self.outputs if self.log_std is True else self.log_std
            log_std = parameter(self, "log_std", zeros, (size,))
            output = jnp.hstack([output, jnp.broadcast_to(log_std, (output.shape[0], size))])
        return (output, stack.output()) if self.features else output, carry
