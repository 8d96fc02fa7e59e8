"""A Flax NNX module as a torso. Its parameters live in the agent's `State`, as Linen's do."""

import functools
import inspect
import warnings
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


class Source:
    """Makes fresh copies of the module: from a function of `rngs`, or from one given module."""

    def __init__(self, given: Any) -> None:
        self.__name__ = getattr(given, "__name__", type(given).__name__)
        self.fixed = isinstance(given, nnx.Module)
        self.given = nnx.clone(given) if self.fixed else given  # Later edits must not reach it.
        self.arguments = {} if self.fixed else _signature(given).parameters

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self.given is other.given

    def __hash__(self) -> int:
        return id(self.given)

    def __repr__(self) -> str:
        return self.__name__

    def make(self, key: Key, obs: Tree) -> Any:
        if self.fixed:
            return nnx.clone(self.given)
        rngs, example = nnx.Rngs(key), {"obs": obs} if "obs" in self.arguments else {}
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

    @functools.cached_property
    def carry(self) -> Tree:
        if "obs" in self.arguments:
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
    def __call__(self, obs: Tree, carry: Tree) -> tuple[Any, Tree]:
        # After the first call the fresh weights are all replaced, so they are compiled away.
        first = self.is_initializing()
        module = self.nnx_source.make(self.make_rng("params") if first else jax.random.key(0), obs)
        parts = dict(nnx.iter_graph(module))
        if first:
            self._inspect(list(parts.values()))
        for path, part in parts.items():
            if isinstance(part, nnx.Param) and part.get_value() is not None:
                fresh = part.get_value()
                part.set_value(self.param("-".join(map(str, path)), lambda _, x=fresh: x))
        module.eval()
        before = jax.tree.leaves(nnx.state(module))
        result = user_modules.call(module, obs, carry)
        after = jax.tree.leaves(nnx.state(module))
        if len(before) != len(after) or any(x is not y for x, y in zip(before, after, strict=True)):
            raise InputError(
                "network may not change its own state as it runs. Remove what counts, sows or "
                "draws random numbers, and keep any memory in a carry."
            )
        return result

    @nn.nowrap
    def _inspect(self, parts: list[Any]) -> None:
        if any(isinstance(part, nnx.BatchStat) for part in parts):
            raise InputError(user_modules.NO_BATCH_NORM)
        if any(isinstance(part, nnx.Dropout) and part.rate for part in parts):
            warnings.warn(user_modules.DROPOUT_IS_OFF, stacklevel=1)
        if self.nnx_source.fixed:
            warnings.warn(
                "Every seed, actor and critic starts from the weights of this one NNX module. For "
                f"independent ones, pass network=lambda rngs: {self.nnx_source}(..., rngs=rngs).",
                stacklevel=1,
            )
