"""The arithmetic of training: a network's layers and Adam's step, in their fastest form.

Inside `fast_paths`, a CPU gives them to the native kernel. Outside it they are plain JAX, so a
policy that has left the engine holds no operation of ours.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends.accelerator.thin_products import thin_product
from jaxrl_course.backends.cpu import library, native_layers
from jaxrl_course.backends.cpu.native_adam import Adam
from jaxrl_course.backends.cpu.primitive import suits
from jaxrl_course.backends.cpu.products import product
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.layers import Layer
from jaxrl_course.backends.sharding import on_each_device
from jaxrl_course.backends.strategy import traced_for
from jaxrl_course.core.types import Scalar, Tree


def kernel_takes(hidden: Sequence[int], activation: str) -> bool:
    """Whether the kernel is in use, and runs hidden layers like these."""
    weights = max((a * b for a, b in itertools.pairwise(hidden)), default=0)
    in_use = Hardware.current().kernel in library.LANES and jnp.result_type(float) == jnp.float32
    return in_use and native_layers.takes(activation, weights)


def feed_forward(layers: Sequence[Layer], x: Float[Array, "B ..."]) -> Float[Array, "B ..."]:
    """Each layer in turn."""
    hardware = traced_for()
    lanes = library.LANES.get(hardware.kernel or "")
    known = all(native_layers.takes(layer.activation, layer.weights.size) for layer in layers)
    if layers and lanes and known and suits(jax.tree.leaves((layers, x))):
        return on_each_device(functools.partial(native_layers.feed_forward, lanes=lanes), layers, x)
    for layer in layers:
        thin = functools.partial(thin_product, last=layer is layers[-1])
        x = layer(
            x, thin if hardware.saves_launches else product if hardware.kernel else jnp.matmul
        )
    return x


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
    lanes, structure = library.LANES.get(traced_for().kernel or ""), jax.tree.structure(trees[0])
    arrays, n = jax.tree.leaves(trees), structure.num_leaves
    if not (n and lanes and suits(arrays)):
        return step(*trees, *numbers)
    adam = Adam(lanes=lanes, step=step, constants=constants, leaves=n)
    arrays += [jnp.asarray(x, jnp.float32) for x in numbers]
    results = on_each_device(lambda arrays: adam(*arrays), arrays)
    return [*(structure.unflatten(results[i * n : (i + 1) * n]) for i in range(3)), results[-1]]
