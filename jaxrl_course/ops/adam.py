"""Adam, and clipping by the global norm, where every number may be traced."""

from typing import Any, cast

import jax
import optax

from jaxrl_course.backends.training import adam_step
from jaxrl_course.core.types import Scalar, Tree

_CONSTANTS = (0.9, 0.999, 1e-7)  # the decays of the two moments, and epsilon
_ADAM = optax.scale_by_adam(*_CONSTANTS)


def init(params: Tree) -> Tree:
    return _ADAM.init(params)


def clip(gradient: Tree, max_norm: Scalar) -> Tree:
    scale = jax.numpy.minimum(1.0, max_norm / (optax.tree.norm(gradient) + 1e-12))
    return optax.tree.scale(scale, gradient)


def descend(
    params: Tree, moments: Tree, gradient: Tree, step_size: Scalar, max_norm: Scalar | None = None
) -> tuple[Tree, Tree]:
    """One step downhill. Returns the new parameters and Adam's new state."""
    trees = (params, moments.mu, moments.nu, gradient)
    numbers = (moments.count, step_size, *([] if max_norm is None else [max_norm]))
    params, mu, nu = adam_step(_step, _CONSTANTS, trees, numbers)
    return params, optax.ScaleByAdamState(optax.safe_increment(moments.count), mu, nu)


def _step(
    params: Tree, mu: Tree, nu: Tree, gradient: Tree, count: Any, size: Any, max_norm: Any = None
) -> tuple[Tree, Tree, Tree]:
    gradient = gradient if max_norm is None else clip(gradient, max_norm)
    direction, state = _ADAM.update(gradient, optax.ScaleByAdamState(count, mu, nu))
    after = cast(optax.ScaleByAdamState, state)
    return optax.tree.add_scale(params, -size, direction), after.mu, after.nu
