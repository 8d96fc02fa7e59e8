"""The spaces of gymnax and Gymnasium, as ours."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.joint_spaces import MultiDiscrete, as_action_space
from jaxrl_course.envs.spaces import Box, Discrete, WholeBox


def spaces_of(env: Any, params: Any) -> tuple[Any, ...]:
    try:
        observations, actions = env.observation_space(params), env.action_space(params)
    except NotImplementedError as error:
        name = type(env).__name__
        raise InputError(f"{name} needs both observation_space and action_space.") from error
    return convert_spaces(observations, actions)


def convert_spaces(observations: Any, actions: Any) -> tuple[Any, ...]:
    """In hashable form: the observations' structure, their spaces, and the actions' space."""
    leaves, structure = jax.tree.flatten(_convert(observations))
    return structure, tuple(leaves), as_action_space(_convert_actions(actions))


def _convert_actions(space: Any) -> Tree:
    if isinstance(getattr(space, "spaces", None), Mapping):
        return {name: _convert_actions(part) for name, part in space.spaces.items()}
    if _is_multi_binary(space):
        return MultiDiscrete(tuple(np.full(space.shape, 2)))
    if not isinstance(ours := _convert(space), Box):
        return ours
    if np.issubdtype(getattr(space, "dtype", float), np.integer):
        return WholeBox(ours.low, ours.high)
    if not isinstance(space.low, np.ndarray):
        return ours
    # A bound in 64 bits is rounded inwards, so that every action is inside it.
    low = np.where(ours.low < space.low, np.nextafter(ours.low, ours.high), ours.low)
    high = np.where(ours.high > space.high, np.nextafter(ours.high, low), ours.high)
    return Box(low, np.maximum(low, high))


def _is_multi_binary(space: Any) -> bool:
    return hasattr(space, "n") and bool(getattr(space, "shape", ()))


def _convert(space: Any) -> Tree:
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, Mapping):
            return {name: _convert(part) for name, part in space.spaces.items()}
        return tuple(_convert(part) for part in space.spaces)
    if hasattr(space, "nvec"):
        if np.any(getattr(space, "start", 0)) or np.ndim(space.nvec) != 1:
            raise InputError(f"The space {space!r} must be one row of choices that start at 0.")
        return MultiDiscrete(space.nvec)
    if _is_multi_binary(space):
        return Box(0, 1, space.shape)
    if hasattr(space, "n"):
        if getattr(space, "start", 0):
            raise InputError(
                f"The space {space!r} does not start at 0. Declare Discrete({space.n}), and "
                "shift the numbers inside the environment."
            )
        return Discrete(int(space.n))
    if hasattr(space, "low"):
        shape = tuple(np.atleast_1d(space.shape).astype(int))
        low, high = (np.squeeze(x) if np.size(x) == 1 else x for x in (space.low, space.high))
        return Box(low, high, shape)
    raise InputError(f"The space {space!r} is not a Discrete, MultiDiscrete, Box, Dict or Tuple.")
