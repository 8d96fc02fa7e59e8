"""Adam, and clipping by the global norm, where every number may be traced."""

from typing import Any

import jax
import optax
from jaxtyping import Array

from jaxrl_course.backends.kernels import norm
from jaxrl_course.backends.training import adam_step
from jaxrl_course.core.types import Scalar, Tree

_CONSTANTS = (0.9, 0.999, 1e-7)  # the decays of the two moments, and epsilon
_ADAM = optax.scale_by_adam(*_CONSTANTS)


def init(params: Tree) -> Tree:
    return _ADAM.init(params)


def clip(gradient: Tree, max_norm: Scalar) -> Tree:
    scale = jax.numpy.minimum(1.0, max_norm / (norm(gradient) + 1e-12))
    return optax.tree.scale(scale, gradient)


def descend(
    params: Tree, moments: Tree, gradient: Tree, step_size: Scalar, max_norm: Scalar | None = None
) -> tuple[Tree, Tree, Scalar]:
    """One step downhill. Returns the new parameters, Adam's new state and the gradient's norm."""
    trees = (params, moments.mu, moments.nu, gradient)
    numbers = (moments.count, step_size, *([] if max_norm is None else [max_norm]))
    params, mu, nu, length = adam_step(_step, _CONSTANTS, trees, numbers)
    return params, optax.ScaleByAdamState(optax.safe_increment(moments.count), mu, nu), length


def _step(
    params: Tree, mu: Tree, nu: Tree, gradient: Tree, count: Any, size: Any, max_norm: Any = None
) -> tuple[Tree, Tree, Tree, Scalar]:
    length = norm(gradient)
    gradient = gradient if max_norm is None else clip(gradient, max_norm)
    first, second, epsilon = _CONSTANTS
    mu = optax.tree.update_moment(gradient, mu, first, 1)
    nu = optax.tree.update_moment_per_elem_norm(gradient, nu, second, 2)
    # Both moments start at 0, so they hold only this share of their true size.
    share = 1 - jax.numpy.array([first, second]) ** optax.safe_increment(count)

    def move(x: Array, mean: Array, square: Array) -> Array:
        direction = mean / share[0] / (jax.numpy.sqrt(square / share[1]) + epsilon)
        return (x - size * direction).astype(x.dtype)

    return jax.tree.map(move, params, mu, nu), mu, nu, length
