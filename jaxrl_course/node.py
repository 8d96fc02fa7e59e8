"""Frozen dataclass pytrees whose settings are checked when they are given."""

import copy
import dataclasses
import difflib
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import numpy as np
from jax.core import Tracer

from jaxrl_course.errors import InputError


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
    """An error for a misspelt name that offers the nearest ones."""
    spelling = {word.lower(): word for word in known}
    nearest = difflib.get_close_matches(str(name).lower(), spelling, n=3, cutoff=0.5)
    offer = "Nearest" if nearest else "Known"
    names = ", ".join(spelling[word] for word in nearest or sorted(spelling))
    return InputError(f"Unknown {kind} {name!r}. {offer}: {names}.")


def annotation(field: dataclasses.Field) -> str:
    """A field's declared type as text, such as `float | None`."""
    return field.type.__name__ if type(field.type) is type else str(field.type)


def checked(name: str, value: Any, kind: str, rule: Rule | None = None) -> Any:
    """`value` as a plain `kind`, or a ValueError that names the setting."""
    if isinstance(value, Tracer) or (value is None and kind.endswith("| None")):
        return value
    kind = kind.removesuffix(" | None")
    if kind == "tuple[int, ...]":
        if not isinstance(value, list | tuple):
            raise InputError(f"{name} must be a tuple of whole numbers, got {value!r}.")
        return tuple(checked(name, item, "int", rule) for item in value)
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


_STATIC_TYPES = re.compile(r"(typing\.|collections\.abc\.)?(int|bool|str|tuple|Literal|Callable)\b")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Node:
    """A frozen dataclass that is a pytree.

    Fields annotated `int`, `bool`, `str`, `tuple` or `Callable` are static: they may decide
    shapes, and changing one compiles again. All others are leaves, which can be traced and swept.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _inherit_declarations(cls)
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
        fields = cls.fields()
        static = [
            name
            for name, field in fields.items()
            if field.metadata.get("static") or _STATIC_TYPES.match(annotation(field))
        ]
        leaves = [name for name in fields if name not in static]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
            return children, tuple(getattr(node, name) for name in static)

        def unflatten(fixed: tuple[Any, ...], children: Iterable[Any]) -> Node:
            node = object.__new__(cls)  # JAX rebuilds trees from placeholders: skip the checks.
            vars(node).update(zip(static + leaves, (*fixed, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for name, field in self.fields().items():
            rule = field.metadata.get("rule")
            vars(self)[name] = checked(name, getattr(self, name), annotation(field), rule)
        self.validate()

    def __eq__(self, other: object) -> bool:
        (ours, shape), (theirs, other_shape) = jax.tree.flatten(self), jax.tree.flatten(other)
        return shape == other_shape and all(map(np.array_equal, ours, theirs))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field]:
        return {field.name: field for field in dataclasses.fields(cls)}  # pyright: ignore[reportArgumentType]

    def validate(self) -> None:
        """Raise ValueError if the settings do not fit each other."""

    def settings(self) -> dict[str, Any]:
        """Everything that `replace` can change, by name."""
        return {name: getattr(self, name) for name in self.fields()}

    def replace(self, /, **changes: Any) -> Self:
        """A checked copy with some settings changed."""
        known = self.settings()
        for name in changes:
            if name not in known:
                raise unknown(f"{type(self).__name__} setting", name, known)
        return self._replace(changes)

    def _replace(self, changes: Mapping[str, Any]) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        changed.__post_init__()
        return changed


def _inherit_declarations(cls: type) -> None:
    """Let a subclass give a field a new default and keep its type, help and rule."""
    annotations = dict(inspect.get_annotations(cls))
    for name, field in getattr(cls, "__dataclass_fields__", {}).items():
        if name in vars(cls) and not isinstance(vars(cls)[name], dataclasses.Field):
            annotations.setdefault(name, field.type)
            setattr(cls, name, dataclasses.field(default=vars(cls)[name], metadata=field.metadata))
    cls.__annotations__ = annotations
