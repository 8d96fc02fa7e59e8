"""A Flax NNX module as a torso. Its parameters live in the agent's `State`, as Linen's do."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.networks import user_modules


def _signature(function: Any) -> inspect.Signature:
    """An NNX class takes any arguments, by its metaclass, so ask its `__init__`."""
    bound = function if isinstance(function, functools.partial) else functools.partial(function)
    if isinstance(bound.func, type):
        bound = functools.partial(bound.func.__init__, None, *bound.args, **bound.keywords)
    return inspect.signature(bound)


def _variables(module: Any) -> dict[str, Any]:
    parts = ((path, x) for path, x in nnx.iter_graph(module) if isinstance(x, nnx.Variable))
    return {"-".join(map(str, path)): x for path, x in parts if x.get_value() is not None}


class Source:
    """Makes fresh copies of the module: from a function of `rngs`, or from one given module."""

    def __init__(self, given: Any, frozen: Mapping[str, Any] | None = None) -> None:
        self.frozen = frozen  # from a policy file: values for the variables that are not learned
        self.__name__ = getattr(given, "__name__", type(given).__name__)
        self.fixed = isinstance(given, nnx.Module)
        self.given = nnx.clone(given) if self.fixed else given  # Later edits must not reach it.
        self.arguments = {} if self.fixed else _signature(given).parameters

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Source) and self.given is other.given
        return same and self.frozen is vars(other)["frozen"]

    def __hash__(self) -> int:
        return id(self.given)

    def __repr__(self) -> str:
        return self.__name__

    def make(self, key: Key, obs: Tree, action: Any = None) -> Any:
        if self.fixed:
            return nnx.clone(self.given)
        rngs, inputs = nnx.Rngs(key), {"obs": obs} | ({} if action is None else {"action": action})
        example = {name: x for name, x in inputs.items() if name in self.arguments}
        args, kwargs = ((), {"rngs": rngs}) if "rngs" in self.arguments else ((rngs,), {})
        try:
            _signature(self.given).bind(*args, **kwargs, **example)
        except TypeError as error:
            raise InputError(f"network must be callable with rngs alone: {error}.") from None
        module = self.given(*args, **kwargs, **example)
        if not isinstance(module, nnx.Module):
            raise InputError(f"network must return an NNX module, not a {type(module).__name__}.")
        if example and hasattr(module, "initial_carry"):
            raise InputError("A network with a carry must be made from rngs alone, without obs.")
        return nnx.clone(module)

    def not_learned(self, obs: Tree) -> dict[str, Any]:
        """The values of the variables that are no parameters, by path."""
        parts = _variables(self.make(jax.random.key(0), obs)).items()
        kept = {k: x.get_value() for k, x in parts if not isinstance(x, nnx.Param | nnx.RngState)}
        return dict(self.frozen or kept)

    @functools.cached_property
    def carry(self) -> Tree:
        if "obs" in self.arguments or "action" in self.arguments:
            return ()
        with jax.ensure_compile_time_eval():
            module = self.make(jax.random.key(0), None)
            carry = module.initial_carry() if hasattr(module, "initial_carry") else ()
            return jax.tree.map(np.asarray, carry)


class FromNnx(nn.Module):
    nnx_source: Source

    @nn.nowrap
    def initial_carry(self) -> Tree:
        return self.nnx_source.carry

    @nn.compact
    def __call__(self, obs: Tree, carry: Tree, action: Any = None) -> tuple[Any, Tree]:
        # After the first call the fresh weights are all replaced, so they are compiled away.
        key = self.make_rng("params") if self.is_initializing() else jax.random.key(0)
        module = self.nnx_source.make(key, obs, action)
        for path, part in _variables(module).items():
            if isinstance(part, nnx.BatchStat):
                raise InputError(user_modules.NO_BATCH_NORM)
            if isinstance(part, nnx.Param):
                part.set_value(self.param(path, lambda _, x=part.get_value(): x))  # noqa: B008
            elif self.nnx_source.frozen and not isinstance(part, nnx.RngState):
                part.set_value(self.nnx_source.frozen[path])
        for _, part in nnx.iter_graph(module) if user_modules.as_in_training.value else ():
            drops = part.rate if isinstance(part, nnx.Dropout) else getattr(part, "dropout_rate", 0)
            if drops and not getattr(part, "deterministic", False):
                raise InputError(user_modules.NO_RANDOMNESS)
        module.eval()
        before = jax.tree.leaves(nnx.state(module))
        result = user_modules.call(module, obs, carry, action)
        after = jax.tree.leaves(nnx.state(module))
        if len(before) != len(after) or any(x is not y for x, y in zip(before, after, strict=True)):
            raise InputError(
                "network may not change its own state as it runs. Remove what counts, sows or "
                "draws random numbers, and keep any memory in a carry."
            )
        return result
