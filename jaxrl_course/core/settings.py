"""Declaring a setting, and checking a value against its type and rule."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.other_names import advice_for


class Rule(NamedTuple):
    """What a setting must satisfy, and the words that finish "must be ..."."""

    holds: Callable[[Any], bool]
    words: str


POSITIVE = Rule(lambda x: x > 0, "greater than 0")
NON_NEGATIVE = Rule(lambda x: x >= 0, "0 or more")
UNIT = Rule(lambda x: 0 <= x <= 1, "between 0 and 1")
FRACTION = Rule(lambda x: 0 < x <= 1, "greater than 0 and at most 1")
INT32 = Rule(lambda x: -(2**31) <= x < 2**31, "below 2**31 in size")
COUNT = Rule(lambda x: 0 < x < 2**31, "greater than 0 and below 2**31")  # JAX counts in 32 bits.
SEED = Rule(lambda seed: 0 <= seed < 2**32, "between 0 and 2**32 - 1")
NAMES = Rule(
    lambda x: isinstance(x, tuple) and all(isinstance(k, str) for k in x), "a list of names"
)


def one_of(*choices: str) -> Rule:
    return Rule(lambda x: x in choices, "one of " + ", ".join(choices))


def setting(
    default: Any = dataclasses.MISSING,
    help: str = "",
    rule: Rule | None = None,
    *,
    static: bool = False,
    kw_only: bool = True,
) -> Any:
    """Declare a field with its help text and rule; `static` keeps it out of the leaves."""
    metadata = {"help": help, "rule": rule, "static": static}
    return dataclasses.field(default=default, metadata=metadata, kw_only=kw_only)


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """An error for a misspelt name that offers the nearest ones, or ours for another library's."""
    spelling = {word.lower(): word for word in known}
    if kind.endswith("setting") and (advice := advice_for(str(name), spelling)):
        return InputError(f"Unknown {kind} {name!r}. {advice}")
    nearest = difflib.get_close_matches(str(name).lower(), spelling, n=3, cutoff=0.5)
    offer = "Nearest" if nearest else "Known"
    names = ", ".join(spelling[word] for word in nearest or sorted(spelling))
    return InputError(f"Unknown {kind} {name!r}. {offer}: {names}.")


def checked(name: str, value: Any, kind: str, rule: Rule | None = None) -> Any:
    """`value` as a plain `kind`, or a ValueError that names the setting."""
    if isinstance(value, Tracer) or (value is None and kind.endswith("| None")):
        return value
    kind = kind.removesuffix(" | None")
    if kind == "tuple[int, ...]":
        if not isinstance(value, list | tuple):
            raise InputError(f"{name} must be a tuple of whole numbers, got {value!r}.")
        return tuple(checked(name, item, "int", rule) for item in value)
    if rule is NAMES and isinstance(value, str | list):  # One name is a list of one.
        value = (value,) if isinstance(value, str) else tuple(value)
    if kind in ("float", "int", "bool", "str"):
        if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
            value = value.item()
        value = _plain(name, value, kind)
    if rule is not None and not rule.holds(value):
        raise InputError(f"{name} must be {rule.words}, got {value!r}.")
    return value


def check_type(name: str, value: Any, kind: type, words: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {words}, not a {type(value).__name__}.")


def numbers(name: str, value: Any, dtype: Any = float) -> np.ndarray:
    """`value` as an array, or an error that names the setting."""
    try:
        return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}.") from error


def _plain(name: str, value: Any, kind: str) -> Any:
    number = isinstance(value, Real) and not isinstance(value, bool)
    if number and math.isfinite(value):
        if kind == "float":
            return float(value)
        if kind == "int" and value == math.floor(value):
            return math.floor(value)
    if type(value).__name__ == kind and not number:
        return value
    words = {"float": "a finite number", "int": "a whole number", "bool": "True or False"}
    raise InputError(f"{name} must be {words.get(kind, 'text')}, got {value!r}.")
