"""Adam, and clipping by the global norm, where every number may be traced."""

import jax
import optax

from jaxrl_course.core.types import Scalar, Tree

_ADAM = optax.scale_by_adam(eps=1e-7)


def init(params: Tree) -> Tree:
    return _ADAM.init(params)


def clip(gradient: Tree, max_norm: Scalar) -> Tree:
    scale = jax.numpy.minimum(1.0, max_norm / (optax.tree.norm(gradient) + 1e-12))
    return optax.tree.scale(scale, gradient)


def descend(
    params: Tree, moments: Tree, gradient: Tree, learning_rate: Scalar
) -> tuple[Tree, Tree]:
    """One step downhill. Returns the new parameters and Adam's new state."""
    direction, moments = _ADAM.update(gradient, moments)
    return optax.tree.add_scale(params, -learning_rate, direction), moments  # pyright: ignore[reportOperatorIssue]
