"""Calling a user's Flax module as the torso, or saying what it must change."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Tree

# The usual names of the argument that switches a module's mode, with its value for evaluation.
_EVALUATION = {"train": False, "training": False, "is_training": False, "deterministic": True}

as_in_training: Any = jax.make_user_context(False)  # only to find out whether it has dropout
NO_RANDOMNESS = (
    "network may not draw random numbers as it runs, since an agent acts and learns with one "
    "function. Remove its dropout or fix it at deterministic=True, and take no rng argument."
)
NO_BATCH_NORM = "network may hold only parameters. Replace BatchNorm with LayerNorm."


def as_linen(network: Any) -> Any:
    """An NNX module, or a function that makes one, as a Linen module. Anything else as it is."""
    if isinstance(network, type) and issubclass(network, nn.Module):
        raise InputError(f"network must be an object, not a class: pass {network.__name__}().")
    if isinstance(network, nn.Module) or not callable(network):
        return network
    from jaxrl_course.networks.nnx_modules import FromNnx, Source  # NNX is slow to import.

    return FromNnx(Source(network))


def call(module: Any, obs: Tree, carry: Tree, action: Any = None) -> tuple[Any, Tree]:
    """`module(obs)` or `module(obs, carry)`, whichever it takes, in its evaluation mode.

    Given an `action`, it is `module(obs, action)`.
    """
    _, *others = inspect.signature(module.__call__).parameters.values()
    flip = as_in_training.value
    mode = {x.name: _EVALUATION[x.name] ^ flip for x in others if x.name in _EVALUATION}
    others = [x for x in others if x.name not in mode and x.kind != x.VAR_KEYWORD]
    needed = [x.name for x in others if x.default is x.empty]
    if any(name in ("rng", "rngs", "key") for name in needed):
        raise InputError(NO_RANDOMNESS)
    if action is not None:
        if not others or others[0].name == "carry" or needed[1:]:
            raise InputError("critic_network is called as (obs, action), so it must take those.")
        return module(obs, action, **mode), carry
    if "action" in needed:
        raise InputError(
            "Only the critic_network of SAC and TD3 is given an action, and only a continuous one. "
            "This network is called as (obs) or (obs, carry)."
        )
    takes_carry = bool(others) and others[0].name in ("carry", *needed)
    if extra := [
        x.name for x in others[takes_carry:] if x.name in needed and x.kind != x.VAR_POSITIONAL
    ]:
        raise InputError(
            f"network is called as (obs) or (obs, carry), so {extra[0]} needs a default."
        )
    if not takes_carry:
        return module(obs, **mode), carry
    named = others[0].name == "carry" and others[0].kind != others[0].POSITIONAL_ONLY
    result = module(obs, carry=carry, **mode) if named else module(obs, carry, **mode)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(
            f"network's second argument, {others[0].name}, is taken for a carry, so it must return "
            "(features, carry). If it is not a carry, give it a default."
        )
    return result[0], result[1]


def call_linen(module: nn.Module, obs: Tree, carry: Tree, action: Any = None) -> tuple[Any, Tree]:
    def run() -> tuple[Any, Tree]:
        if hasattr(module, "nnx_source"):  # It passes these on to `call`.
            return module(obs, carry, action)
        return call(module, obs, carry, action)

    try:
        if not module.is_initializing():
            return run()
        with nn.intercept_methods(_inspect_layer):
            return run()
    except flax.errors.InvalidRngError as error:
        raise InputError(NO_RANDOMNESS) from error


def _inspect_layer(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if isinstance(context.module, nn.BatchNorm):
        raise InputError(NO_BATCH_NORM)
    unsaid = getattr(context.module, "deterministic", False) is None and not (kwargs or args[1:])
    if unsaid and isinstance(context.module, nn.Dropout) and context.method_name == "__call__":
        raise InputError(NO_RANDOMNESS)
    return method(*args, **kwargs)
