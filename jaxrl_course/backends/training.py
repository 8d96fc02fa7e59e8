"""The arithmetic of training: a network's layers and Adam's step, in their fastest form.

Inside `fast_paths`, a CPU gives them to the native kernel. Outside it they are plain JAX, so a
policy that has left the engine holds no operation of ours.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends import gru
from jaxrl_course.backends.accelerator.thin_products import thin_product
from jaxrl_course.backends.cpu import library, native_gru, native_layers
from jaxrl_course.backends.cpu.native_adam import Adam
from jaxrl_course.backends.cpu.primitive import suits
from jaxrl_course.backends.cpu.products import product
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.layers import Layer, in_turn, joined
from jaxrl_course.backends.sharding import on_each_device
from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.types import Scalar, Tree


def kernel_in_use() -> bool:
    return Hardware.current().kernel in library.LANES and jnp.result_type(float) == jnp.float32


def kernel_lanes(*arrays: Tree) -> int | None:
    """The width of the kernel's vectors, if the code now being traced may give it these arrays."""
    lanes = library.LANES.get(traced_for().kernel or "")
    return lanes if lanes and suits(jax.tree.leaves(arrays)) else None


def feed_forward(layers: Sequence[Layer], *parts: Float[Array, "B ..."]) -> Float[Array, "B ..."]:
    """Each layer in turn. The input may come in parts, such as an observation and an action."""
    if not layers:
        return joined(parts)
    if lanes := kernel_lanes(layers, parts):
        native = functools.partial(native_layers.feed_forward, lanes=lanes)
        return on_each_device(native, layers, *parts)
    hardware = traced_for()
    products = [product if hardware.kernel else jnp.matmul]
    if hardware.saves_launches:
        products = [functools.partial(thin_product, last=last) for last in (False, True)]
    *_, (_, output) = in_turn(layers, joined(parts), *products)
    return output


def unroll_gru(
    cell: gru.Cell,
    inputs: Float[Array, "T B 3*H"],
    first: Float[Array, "B H"],
    done: Bool[Array, "T B"],
) -> Float[Array, "T B H"]:
    """The states that `gru.unroll` gives."""
    if lanes := kernel_lanes(cell, inputs, first):
        native = functools.partial(native_gru.unroll, lanes=lanes)
        return on_each_device(native, cell, inputs, first[None], done, axis=1)
    return gru.unroll(cell, inputs, first, done)[0]


def adam_step(
    step: Callable[..., Sequence[Tree]],
    constants: tuple[float, float, float],
    trees: Sequence[Tree],
    numbers: Sequence[Scalar],
) -> Sequence[Tree]:
    """`step(*trees, *numbers)`, which is Adam with these `constants`: two decays and an epsilon.

    The `trees` are the parameters, the two moments and the gradient, and it returns the first
    three and the gradient's norm. The `numbers` are the steps so far, the step size and, to clip,
    the largest norm.
    """
    lanes, structure = kernel_lanes(trees), jax.tree.structure(trees[0])
    arrays, n = jax.tree.leaves(trees), structure.num_leaves
    if not (n and lanes):
        return step(*trees, *numbers)
    adam = Adam(lanes=lanes, step=step, constants=constants, leaves=n)
    arrays += [jnp.asarray(x, jnp.float32) for x in numbers]
    results = on_each_device(lambda arrays: adam(*arrays), arrays)
    return [*(structure.unflatten(results[i * n : (i + 1) * n]) for i in range(3)), results[-1]]
