"""Recognising the usual layers among the operations that JAX traces from a user's module.

It looks at what is computed, so Linen, NNX and a bare `x @ w` all count.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array

from jaxrl_course.backends.layers import ACTIVATIONS, CONVOLUTION, DENSE, NORM, normalize

ADD, RESHAPE, JOIN = "add", "reshape", "join"
_CHANNELS_LAST = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)  # images, filters and output


class Step(NamedTuple):
    """An operation to run, or the last of several that make up one layer."""

    equation: JaxprEqn
    kind: str | None  # a layer's, an activation's name, one of the three above, or None
    inputs: list[Any]


def steps_of(jaxpr: Any) -> list[Step]:
    """The steps that the outputs need, in order."""
    makers = {out: equation for equation in jaxpr.eqns for out in equation.outvars}
    needed, found = set(variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            found.append(_recognized(equation, makers))
            needed.update(variables(found[-1].inputs))
    return found[::-1]


def variables(atoms: list[Any]) -> Iterator[Any]:
    return (x for x in atoms if not isinstance(x, Literal))


def _recognized(equation: JaxprEqn, makers: Mapping[Any, JaxprEqn]) -> Step:
    kinds: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    floats = all(getattr(x, "dtype", None) == np.float32 and x.size for x in kinds)
    if not (floats and len(equation.outvars) == 1 and kinds[-1].ndim):
        return Step(equation, None, equation.invars)
    for kind, pattern in _patterns(kinds[-1].shape, kinds[-1].sharding.mesh):
        bound = dict.fromkeys(pattern.invars)
        if _matches(pattern, pattern.outvars[0], equation.outvars[0], makers, bound):
            return Step(equation, kind, list(bound.values()))
    return Step(equation, _kind_of(equation), equation.invars)


def _kind_of(equation: Any) -> str | None:
    settings, shapes = equation.params, [x.aval.shape for x in equation.invars]
    match equation.primitive.name:
        case "dot_general" if len(shapes[1]) == 2:
            over_last_axis = ((len(shapes[0]) - 1,), (0,)), ((), ())
            return DENSE if settings["dimension_numbers"] == over_last_axis else None
        case "conv_general_dilated" if settings["dimension_numbers"] == _CHANNELS_LAST:
            counts = settings["feature_group_count"], settings["batch_group_count"]
            ones = {*counts, *settings["lhs_dilation"], *settings["rhs_dilation"]} == {1}
            return CONVOLUTION if ones and np.min(settings["padding"]) >= 0 else None
        case "reshape" if settings["dimensions"] is None:
            return RESHAPE
        case "concatenate" if len(shapes[0]) == 2 and settings["dimension"] == 1:
            return JOIN
        case "add":
            return ADD


def _flax_norm(x: Array, gain: Array) -> Any:
    return nn.LayerNorm(use_bias=False, parent=None).apply({"params": {"scale": gain}}, x)


@functools.lru_cache(maxsize=256)
def _patterns(shape: tuple[int, ...], mesh: Any) -> list[tuple[str, Any]]:
    """The layers of several operations, as the installed libraries trace them for this shape.

    An array on a mesh of devices is traced differently from one on none.
    """
    whole = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
    x, gain = (jax.ShapeDtypeStruct(n, np.float32, sharding=whole) for n in (shape, shape[-1:]))

    def traced(function: Callable[..., Array], *arguments: Any) -> Any:
        return jax.make_jaxpr(lambda *given: function(*given))(*arguments).jaxpr

    norms = [(NORM, traced(function, x, gain)) for function in (_flax_norm, normalize)]
    return [*norms, *((name, traced(function, x)) for name, function in ACTIVATIONS.items())]


def _matches(
    pattern: Any, wanted: Any, seen: Any, makers: Mapping[Any, JaxprEqn], bound: dict[Any, Any]
) -> bool:
    """Whether `seen` is computed as the pattern's `wanted` is. It binds the pattern's inputs."""
    if (wanted.aval.shape, wanted.aval.dtype) != (seen.aval.shape, seen.aval.dtype):
        return False
    if isinstance(wanted, Literal) or isinstance(seen, Literal):
        return type(wanted) is type(seen) and bool(np.all(wanted.val == seen.val))
    if wanted in bound:
        bound[wanted] = seen if bound[wanted] is None else bound[wanted]
        return bound[wanted] is seen
    model, actual = next(x for x in pattern.eqns if wanted in x.outvars), makers.get(seen)
    if actual is None or _name(model) != _name(actual) or len(model.invars) != len(actual.invars):
        return False
    pairs = zip(model.invars, actual.invars, strict=True)
    same_inputs = all(_matches(pattern, a, b, makers, bound) for a, b in pairs)
    return same_inputs and (_name(model) == RESHAPE or _settings(model) == _settings(actual))


def _name(equation: Any) -> str:
    """Linen adds an axis of length 1 by broadcasting, and NNX by reshaping."""
    name = equation.primitive.name
    if name == "broadcast_in_dim" and equation.invars[0].aval.size == equation.outvars[0].aval.size:
        return RESHAPE
    return "transpose" if name == RESHAPE and equation.params["dimensions"] else name


def _settings(equation: JaxprEqn) -> tuple[str, list[str]]:
    """With the source of each function inside it, since a look-alike may have its own gradient."""
    inner = jaxprs_in_params(equation.params)
    return str(equation.params), [x.debug_info.func_src_info for x in inner]
