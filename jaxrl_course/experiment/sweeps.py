"""What a user may pass as `sweep`, and how a table shows its values."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_course.agents.optimizers import Optimizer
from jaxrl_course.core import limits
from jaxrl_course.core.errors import InputError

Point = dict[str, Any]  # a value for each of some settings
Sweep = dict[str, list[Any]] | list[Point]  # a grid, or the points themselves


def checked_sweep(sweep: Any) -> Sweep:
    if sweep is None:
        return {}
    if isinstance(sweep, Mapping):
        return {name: axis(name, values) for name, values in sweep.items()}
    points = limits.listed("sweep", sweep, limits.SETTINGS) if isinstance(sweep, Iterable) else []
    if not points or not all(isinstance(point, Mapping) for point in points):
        raise InputError(
            "sweep must map setting names to lists of values, or be a list of dictionaries of "
            f"settings, got {sweep!r}."
        )
    return [{name: plain(value) for name, value in point.items()} for point in points]


def axis(name: str, values: Any, argument: str = "sweep") -> list[Any]:
    listable = isinstance(values, Iterable) and not isinstance(values, str)
    listed = limits.listed(name, map(plain, values), limits.SETTINGS) if listable else []
    if not listed:
        raise InputError(f"{argument} needs a list of values for {name}, got {values!r}.")
    if repeated(listed):
        raise InputError(f"{argument} lists a value of {name} twice.")
    return listed


def repeated(values: list[Any]) -> list[Any]:
    """Those that equal an earlier one. Only values that print alike are compared."""
    seen, again = dict[Any, list[Any]](), []
    for value in values:
        alike = seen.setdefault(value if isinstance(value, int | float) else str(value), [])
        (again if value in alike else alike).append(value)
    return again


def count(sweep: Sweep) -> int:
    return len(sweep) if isinstance(sweep, list) else math.prod(map(len, sweep.values()))


def names(sweep: Sweep) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*sweep) if isinstance(sweep, list) else sweep))


def points(sweep: Sweep) -> list[Point]:
    if isinstance(sweep, list):
        return sweep
    return [dict(zip(sweep, point, strict=True)) for point in itertools.product(*sweep.values())]


def labels(values: list[Any]) -> list[Any]:
    """A user's optimiser or NNX module has no lasting name, so it goes by its order of coming."""
    distinct: list[Any] = []

    def label(value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        if value not in distinct:
            distinct.append(value)
        if isinstance(value, Optimizer) and (named := value.by_name):
            keywords = ", ".join(f"{name}={x}" for name, x in named[1].items())
            return f"{named[0]}({keywords})" if keywords else named[0]
        is_nnx = any(cls.__module__.startswith("flax.nnx") for cls in type(value).__mro__)
        unnamed = isinstance(value, Optimizer) or is_nnx
        return f"own {distinct.index(value) + 1}" if unnamed else value

    return [label(value) for value in values]


def plain(value: Any) -> Any:
    """Python's own numbers, and tuples for lists and arrays."""
    if Optimizer(value).finished:  # It is a named tuple.
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value
