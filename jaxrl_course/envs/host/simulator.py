"""One Gymnasium environment, held to its spaces and read for only what the engine needs.

Like worker.py, it imports nothing of ours.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

# The return that is reported is the one beneath these wrappers.
_ABOVE_THE_RETURN = ("RecordEpisodeStatistics", "Monitor", "NormalizeReward")
_in_use: set[int] = set()


class Misfit(ValueError):
    """The environment cannot be used as it is, though it raised nothing."""


class Options(NamedTuple):
    measures: Sequence[str]
    mask_size: int | None  # 0 if the first reset showed no mask, and None if any is ignored
    normalized: bool  # whether the agent takes over the work of NormalizeObservation
    time_limit: int


def layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    return [env] if env is env.unwrapped else [env, *layers(env.env)]


def normalizes(layer: Any) -> bool:
    """False once its statistics are frozen, since it is then a fixed function."""
    return isinstance(layer, gymnasium.wrappers.NormalizeObservation) and layer.update_running_mean


def stacked_frames(stack: list[Any]) -> int:
    """The size of a FrameStackObservation, if no wrapper outside it can change what it shows."""
    wrappers = gymnasium.wrappers
    harmless = gymnasium.RewardWrapper, gymnasium.ActionWrapper, wrappers.TimeLimit
    for layer in stack:
        if type(layer) is wrappers.FrameStackObservation:
            return layer.stack_size
        if not (isinstance(layer, harmless) or type(layer).__name__ in _ABOVE_THE_RETURN):
            break
    return 1


def mask_of(env: Any, info: Any) -> Any:
    if env.has_wrapper_attr("action_masks"):
        found = env.get_wrapper_attr("action_masks")
        return found() if callable(found) else found
    return info.get("action_mask", info.get("action_masks"))


class _Earnings(gymnasium.Wrapper):
    """Adds up the rewards that pass through it."""

    earned = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.earned += _number("the reward", result[1])
        return result


class Simulator:
    """An observation is a list of arrays here, in JAX's order, with any mask last."""

    def __init__(self, make: Callable[[], Any], options: Options, closing: Any) -> None:
        self.env, self.options, self.steps, self.blurred = make(), options, 0, 0
        if id(self.env.unwrapped) in _in_use:
            raise Misfit(
                "its function returns the same object on every call, and training needs separate "
                "copies. Build the environment inside the function"
            )
        _in_use.add(id(self.env.unwrapped))
        closing.callback(_in_use.discard, id(self.env.unwrapped))
        closing.callback(self.env.close)
        self.earnings, stack = None, layers(self.env)
        self.actions, self.observations = self.env.action_space, self.env.observation_space
        # Every step pays for its checks, so the usual kinds of value skip them.
        self.plain_action = self.actions.dtype.type if self.actions.dtype is not None else None
        of_floats = getattr(self.observations.dtype, "kind", "") == "f"
        self.plain_shape = self.observations.shape if of_floats else None
        for layer in stack:
            if isinstance(layer, gymnasium.wrappers.TimeLimit):
                layer._max_episode_steps = max(layer._max_episode_steps, options.time_limit)
        if options.normalized:
            _leave_unnormalized(stack)
        for layer in [x for x in stack if type(x).__name__ in _ABOVE_THE_RETURN][-1:]:
            self.earnings = layer.env = _Earnings(layer.env)

    def reset(self, seed: int | None) -> list[np.ndarray]:
        self.succeeded = -1.0  # until the episode's `info` says either way
        return self._observe(False, *self.env.reset(seed=seed))

    def step(self, action: Any) -> tuple[list[np.ndarray], list[float]]:
        """Its figures are terminated, truncated, two rewards, success so far, and the metrics."""
        before, earned = self.obs, self.earnings.earned if self.earnings else 0.0
        if type(action) is not self.plain_action:
            action = _action(self.actions, action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._observe(terminated, obs, info)
        self.steps += 1
        if self.steps <= 32:
            self._check_precision(before)
        reward = _number("the reward", reward)
        own = self.earnings.earned - earned if self.earnings else reward
        if "is_success" in info:
            self.succeeded = float(np.all(info["is_success"]))
        elif "success" in info:
            self.succeeded = max(self.succeeded, float(np.all(info["success"])))
        figures = [bool(terminated), bool(truncated), reward, own, self.succeeded]
        for name in self.options.measures:
            figures.append(_number(f"info[{name!r}]", info.get(name)))
        return self.obs, figures

    def goal_outcome(self, achieved: Any, desired: Any) -> tuple[float, bool]:
        """The reward and the termination, by the methods of Gymnasium-Robotics' `GoalEnv`."""
        method, given = self.env.get_wrapper_attr, (achieved, desired, {})
        ends = self.env.has_wrapper_attr("compute_terminated") and method("compute_terminated")
        return _number("compute_reward", method("compute_reward")(*given)), bool(
            ends and ends(*given)
        )

    def _observe(self, terminated: bool, obs: Any, info: Any) -> list[np.ndarray]:
        if type(obs) is np.ndarray and obs.shape == self.plain_shape:
            self.obs = [obs.copy()]
        else:
            self.obs = [*_arrays(self.observations, obs, "the observation", terminated)]
        if size := self.options.mask_size:
            mask = None if terminated else mask_of(self.env, info)
            mask = np.hstack(mask).ravel() != 0 if isinstance(mask, list | tuple) else mask
            self.obs.append(np.ones(size, bool) if mask is None else np.ravel(mask) != 0)
            if len(self.obs[-1]) != size:
                raise Misfit(f"its action mask needs {size} flags, and has {len(self.obs[-1])}")
        elif size == 0 and ("action_mask" in info or "action_masks" in info):
            raise Misfit("its info has an action mask, which the info of reset must have too")
        return self.obs

    def _check_precision(self, before: list[np.ndarray]) -> None:
        for old, new in zip(before, self.obs, strict=True):
            if new.dtype == np.float64:
                same = old.astype(np.float32) == new.astype(np.float32)
                self.blurred += (same & (np.abs(new - old) >= 0.25)).any()
        if self.blurred >= 8:
            raise Misfit(
                "the observation moves by steps that 32 bits round away, as Unix times do. "
                "Subtract a typical value from it"
            )


def _leave_unnormalized(stack: list[Any]) -> None:
    """Statistics inside a simulator reach no evaluation, checkpoint or policy file."""
    innermost = max(i for i, layer in enumerate(stack) if normalizes(layer))
    for layer in stack[: innermost + 1]:
        if normalizes(layer) or (isinstance(layer, gymnasium.ObservationWrapper) and _clips(layer)):
            vars(layer)["observation"] = lambda obs: obs


def _clips(layer: Any) -> bool:
    """True for a clip of normalised values, which the agent does too. False if it only reshapes."""
    shape = layer.env.observation_space.shape or (1,)
    usual = np.linspace(-3, 3, int(np.prod(shape)), dtype=np.float32).reshape(shape)
    with contextlib.suppress(TypeError, ValueError, IndexError):
        shown = np.asarray(layer.observation(usual), float)
        if np.allclose(shown.ravel()[: usual.size], usual.ravel()):
            return shown.shape == shape
    raise Misfit(
        f"{type(layer).__name__} changes what NormalizeObservation gives, whose statistics cannot "
        "be saved. Put NormalizeObservation outside it, or leave it to normalize_observations"
    )


def _number(name: str, value: Any) -> float:
    try:
        return value if type(value) is float else float(np.asarray(value).item() or 0)
    except (TypeError, ValueError):
        raise Misfit(f"{name} must be one number, and is {value!r}") from None


def _action(space: Any, action: Any) -> Any:
    if type(action) is dict:
        return {name: _action(part, action[name]) for name, part in space.items()}
    return np.asarray(action, space.dtype)[()]


def _arrays(space: Any, value: Any, name: str, terminated: bool) -> Iterator[np.ndarray]:
    """Copies, since some simulators reuse an array. Nothing is learned from a terminal value."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in sorted(space.keys()) if isinstance(space, spaces.Dict) else range(len(space)):
            try:
                part = value[key]
            except (LookupError, TypeError):
                raise Misfit(f"{name} has no [{key!r}], which its space declares") from None
            yield from _arrays(space[key], part, f"{name}[{key!r}]", terminated)  # pyright: ignore
        return
    x = np.array(value)
    if x.shape != space.shape and x.squeeze().shape != np.empty(space.shape).squeeze().shape:
        raise Misfit(f"{name} has shape {x.shape}, but its space is {space}")
    x = x.reshape(space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        limits = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if not (terminated or ((x >= 0) & (x < limits) & (x % 1 == 0)).all()):
            raise Misfit(f"{name} is {value}, which is outside its space, {space}")
    elif space.dtype.kind != "f":
        whole = x.astype(np.int32 if space.dtype.itemsize == 8 else space.dtype, copy=False)
        if whole is not x and (whole != x).any():
            raise Misfit(f"{name} has values that the dtype {whole.dtype} would change: {value}")
    yield x
