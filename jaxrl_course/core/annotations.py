"""What a field's type says: whether it is static, and how its values are checked."""

import collections.abc
import enum
import sys
import types
import typing
from typing import Any, get_args, get_origin

import jax
import numpy as np
from jaxtyping import AbstractArray


class _Unknown(type):
    """Stands for a name that is out of reach, such as one imported only for type checkers."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: Any) -> Any:
        return cls


def resolve(kind: Any, module: str) -> Any:
    """The type that an annotation in `module` means, even if it was written as text."""
    names = {**vars(typing), "typing": typing, **getattr(sys.modules.get(module), "__dict__", {})}
    holder = types.SimpleNamespace(__annotations__={"field": kind})
    while True:
        try:
            return typing.get_type_hints(holder, names, {})["field"]
        except NameError as error:
            if error.name is None or error.name in names:
                return Any
            names[error.name] = _Unknown(error.name, (), {})
        except (SyntaxError, TypeError, AttributeError):  # An annotation need not be a type.
            return Any


def _members(kind: Any) -> list[Any]:
    """The alternatives of a union, or the type alone, with aliases undone."""
    if get_origin(kind) in (typing.Union, types.UnionType, typing.Final):
        return [member for part in get_args(kind) for member in _members(part)]
    if isinstance(kind, typing.NewType):
        return _members(kind.__supertype__)
    if type(kind).__name__ == "TypeAliasType":  # `type Size = int`, from Python 3.12
        return _members(kind.__value__)
    return [kind]


def _holds_arrays(kind: Any) -> bool:
    if get_origin(kind) is tuple:
        return any(_holds_arrays(x) for part in get_args(kind) for x in _members(part))
    kind = get_origin(kind) or kind
    return isinstance(kind, type) and issubclass(kind, (jax.Array, np.ndarray, AbstractArray))


def _cannot_be_traced(kind: Any) -> bool:
    kind = get_origin(kind) or kind
    if kind in (tuple, typing.Literal, collections.abc.Callable):
        return True
    return isinstance(kind, type) and issubclass(kind, int | str | enum.Enum)


def is_static(kind: Any) -> bool:
    """True if the type allows a value that cannot be traced, and no array."""
    members = _members(kind)
    return any(map(_cannot_be_traced, members)) and not any(map(_holds_arrays, members))


def as_text(kind: Any) -> str:
    """The one spelling of a type that `checked` knows, such as `float | None`."""

    def spell(member: Any) -> str:
        if member in (int, float, bool, str):
            return member.__name__
        return str(tuple[get_args(member)] if get_origin(member) is tuple else member)

    members = _members(kind)
    words = [spell(member) for member in members if member is not types.NoneType]
    return " | ".join(words + ["None"] * (len(words) < len(members)))
