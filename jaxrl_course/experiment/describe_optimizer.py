"""An optimiser as JSON. One of Optax's is stored by name; a user's own, by what it is made of."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxrl_course.agents.optimizers import NotPassedIn, Optimizer, optax_optimizers
from jaxrl_course.core.settings import unknown

OWN = "user_optimizer"


def describe_optimizer(optimizer: Optimizer) -> Any:
    if isinstance(optimizer.given, NotPassedIn):
        return optimizer.given.description
    if named := optimizer.by_name:
        name, keywords = named
        return {"optax": name, "settings": dict(keywords)} if keywords else name
    made = optimizer.transformation(1.0)
    form = "transformation" if optimizer.finished else "function"
    return {OWN: form, "layers": list(_parts((made.update, made.init), set()))}


def rebuild_optimizer(data: dict[str, Any]) -> Any:
    if OWN in data:
        return NotPassedIn(data)
    if data["optax"] not in optax_optimizers():
        raise unknown("optimizer", data["optax"], optax_optimizers())
    return functools.partial(optax_optimizers()[data["optax"]], **data["settings"])


def _parts(thing: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
    """Each function that `thing` closes over, with the numbers that it holds.

    An Optax transformation is a nest of closures, and its settings are their variables.
    """
    if isinstance(thing, list | tuple | dict):
        for item in thing.values() if isinstance(thing, dict) else thing:
            yield from _parts(item, seen)
        return
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if inspect.isfunction(thing):
        name, held = thing.__qualname__, inspect.getclosurevars(thing).nonlocals
        name = name.split(".")[0] if thing.__module__.startswith("optax") else "own function"
    elif isinstance(getattr(thing, "__self__", None), optax.MultiSteps):
        name, held = "MultiSteps", vars(thing.__self__)
    else:
        return
    numbers = dict(_numbers(held))
    is_glue = name in ("chain", "with_extra_args_support") or thing.__name__.startswith("init")
    if numbers or not is_glue:
        yield {"name": name, "holds": numbers}
    yield from _parts(dict(held), seen)


def _numbers(held: Mapping[Any, Any]) -> Iterator[tuple[str, float]]:
    for name, x in held.items():
        if isinstance(x, np.generic | np.ndarray | jax.Array) and not x.ndim:
            x = x.item()
        if isinstance(x, int | float):
            yield str(name), x
        elif isinstance(x, dict):  # as in `inject_hyperparams`, or a piecewise schedule
            yield from _numbers(x)
