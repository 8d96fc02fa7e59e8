"""Values as JSON, for a stored file to say what it was made with, and how two of them differ."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_course.core.trees import key_as_data
from jaxrl_course.core.types import Arrays

# Keys of a description. docs/formats.md says what each holds.
CODE, LAYERS, LIBRARY, LIMITED = "code", "layers", "library", "limited"
USER_CLASS, USER_OPTIMIZER = "user_class", "user_optimizer"
LANGUAGE_MODEL, ROWS = "language_model", "json"
_KINDS = ("class", USER_CLASS, "gymnax", LIBRARY, "array", "optax", USER_OPTIMIZER, LANGUAGE_MODEL)

EDITED = "the code of"  # how `differences` begins a phrase about a fingerprint
MOST_INLINE = 32  # numbers of an array that are written out


def describe_plainly(
    value: Any, arrays: Arrays, inner: Callable[[Any, Arrays], Any] | None = None
) -> Any:
    """`value` in JSON's types. An object becomes its class's name and its dataclass fields.

    Large arrays are put in `arrays`, under a hash of their contents. `inner` describes the items
    of a list, a dictionary or an object, and is this function by default.
    """

    def each(items: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(name): (inner or describe_plainly)(x, arrays) for name, x in items.items()}

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(key_as_data(value))
        if array.ndim == 0:
            return array.item()
        if array.size <= MOST_INLINE:
            return {"values": array.tolist(), "dtype": str(array.dtype)}
        header = f"{array.dtype}{array.shape}".encode()
        digest = hashlib.sha256(header + array.tobytes()).hexdigest()[:16]
        arrays[digest] = array
        return {"array": digest, "shape": list(array.shape)}
    if isinstance(value, list | tuple | range):
        return [(inner or describe_plainly)(item, arrays) for item in value]
    if isinstance(value, Mapping):
        return {"items": each(value)}
    value = as_given(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    settings = {x.name: getattr(value, x.name, None) for x in fields if x.name != "parent"}
    return {USER_CLASS: name_of(value), "settings": each(settings)}


def as_given(value: Any) -> Any:
    """A user's NNX network without the Linen wrapper that we put around it."""
    return getattr(getattr(value, "nnx_source", None), "given", value)


def name_of(value: Any) -> str:
    return getattr(value, "__name__", None) or type(value).__name__


def differences(stored: Any, given: Any, path: str = "") -> Iterator[str]:
    """A phrase for each way in which two descriptions differ."""
    if stored == given or json.dumps(stored) == json.dumps(given):  # The second is for NaN.
        return
    if _holds_code(stored) and _holds_code(given) and len(stored) == len(given):
        for i, pair in enumerate(zip(stored, given, strict=True)):
            yield from differences(*pair, f"{path}[{i}]")
        return
    if not (isinstance(stored, dict) and isinstance(given, dict)) or _kind(stored) != _kind(given):
        yield f"{path} is {_brief(stored)} in the folder and {_brief(given)} here"
        return
    if LAYERS in stored and LAYERS in given:
        yield from _layer_differences(stored[LAYERS], given[LAYERS], path)
    if stored.get(LIMITED) != given.get(LIMITED):
        yield f"{path}.max_steps_in_episode is set in only one of the folder and this call"
    old, new = stored.get(CODE, {}), given.get(CODE, {})
    if edited := old and [name for name in {**old, **new} if old.get(name) != new.get(name)]:
        yield f"{EDITED} {path} has changed, in {', '.join(edited[:4])}"
    if USER_OPTIMIZER in stored:
        return
    if inner := next(
        (key for key in ("settings", "items") if key in stored and key in given), None
    ):
        stored, given = stored[inner], given[inner]
    for name in {**stored, **given}:
        yield from differences(stored.get(name), given.get(name), f"{path}.{name}".lstrip("."))


def _holds_code(data: Any) -> bool:
    """Whether it is a list of the user's functions or objects, such as tools."""
    return isinstance(data, list) and all(isinstance(x, dict) and USER_CLASS in x for x in data)


def _layer_differences(stored: list[Any], given: list[Any], path: str) -> Iterator[str]:
    names = [" over ".join(layer["name"] for layer in layers) for layers in (stored, given)]
    if names[0] != names[1]:
        yield f"{path} is {names[0]} in the folder and {names[1]} here"
        return
    for old, new in zip(stored, given, strict=True):
        # Another version of the library may keep other attributes, so compare those in both.
        for name in sorted(old["holds"].keys() & new["holds"].keys()):
            yield from differences(old["holds"][name], new["holds"][name], f"{path}.{name}")


def _kind(data: dict[str, Any]) -> Any:
    return next((data[key] for key in _KINDS if key in data), None)


def _brief(data: Any) -> str:
    text = str(_kind(data) or data) if isinstance(data, dict) else str(data)
    return text if len(text) <= 60 else f"{text[:28]} ... {text[-27:]}"
