"""Agents and tasks as JSON, and back. Only this package's own classes are ever rebuilt."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.agents.optimizers import NotPassedIn, Optimizer, optax_optimizers
from jaxrl_course.catalog import libraries, registry
from jaxrl_course.core import descriptions
from jaxrl_course.core.descriptions import (
    CODE,
    LANGUAGE_MODEL,
    LAYERS,
    LIBRARY,
    LIMITED,
    ROWS,
    USER_CLASS,
    USER_OPTIMIZER,
)
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import from_json
from jaxrl_course.core.settings import unknown
from jaxrl_course.core.types import Arrays
from jaxrl_course.envs.adapters import gymnax_step, gymnax_task
from jaxrl_course.envs.adapters.gymnasium_task import GymnasiumTask
from jaxrl_course.envs.adapters.library import LIMIT, MENAGERIE, LibraryTask, outside_in
from jaxrl_course.language.chat import Chat, FunctionNotPassedIn
from jaxrl_course.language.model import LanguageModel
from jaxrl_course.language.pretrained import Pretrained
from jaxrl_course.language.rows import Rows
from jaxrl_course.language.tools import schema
from jaxrl_course.storage import migrations
from jaxrl_course.storage.fingerprint import fingerprint, is_installed, layer_of, optax_layers

_WHERE_A_MODEL_IS = ("source", "revision", "dtype")


class NotStored(Exception):
    """The description names a class of the user's, which was not passed in."""


def describe(value: Any, arrays: Arrays) -> Any:
    """`value` in JSON's types, with a fingerprint of any code of the user's that is in it.

    Large arrays are put in `arrays`, under a hash of their contents.
    """
    if isinstance(value, Optimizer):
        return _describe_optimizer(value)
    if isinstance(value, LanguageModel):
        return _describe_model(value._base, arrays)
    if isinstance(value, FunctionNotPassedIn):
        return value.description
    if isinstance(value, Rows):
        return {ROWS: describe(np.frombuffer(value.as_json, np.uint8), arrays)}
    if isinstance(value, LibraryTask):
        return _describe_library_task(value, arrays)
    if isinstance(value, gymnax_task.GymnaxTask):
        settings = describe(dict(value.options) | value.settings(), arrays)["items"]
        if value.id:
            return {"gymnax": value.id, "settings": settings}
        layers = gymnax_step.layers(value.env)
        made_of = {LAYERS: list(map(layer_of, layers))} | fingerprint(*layers)
        return {USER_CLASS: type(value.env).__name__, "settings": settings, **made_of}
    data = descriptions.describe_plainly(value, arrays, describe)
    if isinstance(value, Chat):
        data["settings"]["reward"] = _describe_function(value.reward, is_tool=False)
        data["settings"]["tools"] = [_describe_function(x, is_tool=True) for x in value.tools]
    if not (isinstance(data, dict) and USER_CLASS in data):
        return data
    value = descriptions.as_given(value)
    if isinstance(value, NeuralAgent) and data["settings"].get("optimizer") is not None:
        data["settings"]["optimizer"] = _describe_optimizer(Optimizer.of(value))
    if name := registry.stored_name(type(value)):
        data = {"class": name, "settings": data["settings"]}
    has_fields = data["settings"] and dataclasses.is_dataclass(type(value))  # They are stored.
    return data | fingerprint(type(value) if has_fields else value)


def _describe_model(model: Pretrained, arrays: Arrays) -> dict[str, Any]:
    """It is known by its hash, so it may move to another folder, or be run in another precision."""
    where = {name: getattr(model, name) for name in _WHERE_A_MODEL_IS}
    settings = {"template_options": describe(model.template_options, arrays)}
    return {LANGUAGE_MODEL: model.sha256, **where, "settings": settings}


def _describe_function(function: Any, is_tool: bool) -> Any:
    """Only hashes, since a judge or a tool may hold a key. A tool's docstring is in the prompts."""
    if isinstance(function, str | FunctionNotPassedIn):
        return describe(function, {})
    code = fingerprint(function).get(CODE, {})
    if is_tool:
        told = hashlib.sha256(json.dumps(schema(function)).encode()).hexdigest()[:12]
        code["its docstring or parameters"] = told
    return {USER_CLASS: descriptions.name_of(function), "settings": {}, CODE: code}


def functions_not_passed_in(task: Any) -> list[FunctionNotPassedIn]:
    """Stand-ins for a stored Chat's own reward and tools, so that its policies can be read."""
    if task.get("class") != registry.stored_name(Chat):
        return []
    stored = [task["settings"]["reward"], *task["settings"]["tools"]]
    return [FunctionNotPassedIn(x[USER_CLASS], x) for x in stored if isinstance(x, dict)]


def _describe_optimizer(optimizer: Optimizer) -> Any:
    """One of Optax's is stored by its name, and a user's own by its fingerprint."""
    if isinstance(optimizer.given, NotPassedIn):
        return optimizer.given.description
    if named := optimizer.by_name:
        name, keywords = named
        return {"optax": name, "settings": dict(keywords)} if keywords else name
    form, made = (
        "transformation" if optimizer.finished else "function",
        optimizer.transformation(1.0),
    )
    layers = list(optax_layers((made.update, made.init), set()))
    return {USER_OPTIMIZER: form, LAYERS: layers, "settings": {}, **fingerprint(optimizer.given)}


def _describe_library_task(task: LibraryTask, arrays: Arrays) -> dict[str, Any]:
    """Its id and options, or else what its object is made of."""

    def option(x: Any) -> Any:
        if x is None or isinstance(x, str | int | float | tuple):
            return describe(x, arrays)
        layer = layer_of(x)
        return {USER_CLASS: layer["name"], "settings": layer["holds"], **fingerprint(x)}

    data = {"settings": {name: option(x) for name, x in task.chosen.items()}, LIMITED: task.limited}
    data |= {x: data["settings"].pop(x) for x in task.incidental if x in data["settings"]}
    classes = task.classes if isinstance(task, GymnasiumTask) else ()
    if task.id:  # A user may have registered it. The classes of an installed package do not count.
        own = [x for x in classes if not is_installed(x.__module__)]
        return {LIBRARY: task.id, **data, **fingerprint(*own)}
    if isinstance(task, GymnasiumTask):
        code, layers = fingerprint(task.env, *classes), json.loads(task.layers)
    else:
        parts = outside_in(task.env)
        code = fingerprint(*parts)
        layers = [layer_of(x) for x in (*parts, getattr(task, "params", None)) if x]
    return {USER_CLASS: task.name, **data, LAYERS: layers, **code}


def differences(stored: Any, given: Any, path: str = "") -> list[str]:
    """A phrase for each way in which a stored description, of any format, is unlike `given`."""
    return list(descriptions.differences(migrations.completed(stored, given, path), given, path))


def rebuild(data: Any, arrays: Mapping[str, np.ndarray], given: list[Any]) -> Any:
    """The inverse of `describe`. A user's object is taken from `given`, if one there matches."""

    def each(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: rebuild(item, arrays, given) for name, item in items.items()}

    if isinstance(data, list):
        return tuple(rebuild(item, arrays, given) for item in data)
    if not isinstance(data, dict):
        return data
    for candidate in given:
        if not differences(data, describe(candidate, {})):
            return candidate.given if isinstance(candidate, Optimizer) else candidate
    if USER_OPTIMIZER in data:
        return NotPassedIn(data)
    if LANGUAGE_MODEL in data:
        where = {name: data[name] for name in _WHERE_A_MODEL_IS} | each(data["settings"])
        return LanguageModel(Pretrained(**where, expected=data[LANGUAGE_MODEL]))
    if ROWS in data:
        return Rows(from_json(rebuild(data[ROWS], arrays, []).tobytes()))
    if "optax" in data:
        if data["optax"] not in optax_optimizers():
            raise unknown("optimizer", data["optax"], optax_optimizers())
        return functools.partial(optax_optimizers()[data["optax"]], **data["settings"])
    if "values" in data:
        return np.array(data["values"], data["dtype"])
    if "array" in data:
        return arrays[data["array"]]
    if "items" in data:
        return each(data["items"])
    if "gymnax" in data:
        return gymnax_task.from_id(data["gymnax"], each(data["settings"]))
    if LIBRARY in data:
        unset = () if data.get(LIMITED, True) else (LIMIT,)
        settings = {k: x for k, x in data["settings"].items() if k not in unset}
        return libraries.from_id(data[LIBRARY], each(settings) | _incidental(data))
    if USER_CLASS in data:
        raise NotStored(data)
    if (cls := registry.class_named(data["class"])) is None:
        raise InputError(f"The manifest names {data['class']!r}, which this version does not have.")
    return cls(**each(data["settings"]))


def _incidental(data: dict[str, Any]) -> dict[str, Any]:
    """A stored task's settings that change no result, less a folder that this machine lacks."""
    names = libraries.adapter(data[LIBRARY].partition("/")[0]).incidental
    found = {name: data[name] for name in names if name in data}
    return {k: x for k, x in found.items() if k != MENAGERIE or os.path.isdir(x)}
