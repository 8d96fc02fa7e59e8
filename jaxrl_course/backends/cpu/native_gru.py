"""A GRU over whole sequences in one native call, and its gradients in another."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends import gru
from jaxrl_course.backends.cpu.derivatives import Forward
from jaxrl_course.backends.cpu.primitive import Shape


def unroll(
    cell: gru.Cell,
    inputs: Float[Array, "T B 3*H"],
    first: Float[Array, "1 B H"],
    done: Bool[Array, "T B"],
    lanes: int,
) -> Float[Array, "T B H"]:
    forward = Forward(lanes=lanes, function=Gru())
    return forward(inputs, first[0], done.astype(inputs.dtype), *cell)[0]


@dataclasses.dataclass(frozen=True)
class Gru:
    """A `derivatives.Function` of (inputs, first, done, weights, bias)."""

    name = "gru"

    def values(self, *arrays: Array) -> list[Array]:
        inputs, first, done, *cell = arrays
        states, gates = gru.unroll(gru.Cell(*cell), inputs, first, done != 0)
        return [states, jnp.concatenate(gates, -1)]

    def shapes(self, *shapes: Shape) -> list[Shape]:
        done, (size,) = shapes[2], shapes[4]
        return [(*done, size), (*done, 4 * size)]

    def table(self, *shapes: Shape) -> Shape:
        return *shapes[2], *shapes[4]

    def work(self, *shapes: Shape) -> int:
        return math.prod(shapes[2]) * math.prod(shapes[3])

    def first_parameter(self) -> int:
        return 3

    def gradients_for(self, moving: Sequence[bool]) -> tuple[bool, ...]:
        return True, True, False, True, True
