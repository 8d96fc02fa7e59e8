"""Tools: Python functions that a model may call by name, with arguments in JSON.

What a model writes is only ever parsed as JSON. It reaches no function but those that were given.
"""

import asyncio
import inspect
import json
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import from_json

Tool = Callable[..., Any]
Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
Call = dict[str, Any]  # {"type": "function", "function": {"name", "arguments"}}

CALL_TAGS = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FORM = '{"name": ..., "arguments": {...}}'
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}


class Outcome(NamedTuple):
    """What goes back to the model for one call."""

    name: str
    text: str
    failed: bool


def checked_tools(tools: Any) -> tuple[Tool, ...]:
    found: Any = tuple(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [0]
    names = [getattr(x, "__name__", "") for x in found]
    if not all(map(callable, found)) or not all(map(str.isidentifier, names)):
        raise InputError(f"tools must be a list of functions that have names, got {tools!r}.")
    if len(set(names)) < len(names):
        raise InputError(f"Two of the tools have the same name: {', '.join(names)}.")
    return found


def schema(tool: Tool) -> Schema:
    """What the model is told of a function: its name, its docstring and its parameters."""
    properties, required = {}, []
    for name, x in inspect.signature(tool).parameters.items():
        if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            kind = typing.get_origin(x.annotation) or x.annotation
            kind = _TYPES.get(getattr(kind, "__name__", str(kind)).partition("[")[0])
            properties[name] = {"type": kind} if kind else {}
            required += [name] * (x.default is x.empty)
    parameters = {"type": "object", "properties": properties, "required": required}
    described = {"name": tool.__name__, "description": inspect.getdoc(tool) or ""}
    return {"type": "function", "function": described | {"parameters": parameters}}


def instructions(tools: Sequence[Schema]) -> str:
    """A system message, for a model whose template does not describe tools."""
    listed = "\n".join(json.dumps(x.get("function", x), ensure_ascii=False) for x in tools)
    return f"You have these tools:\n{listed}\nTo call one, write {_FORM.join(CALL_TAGS)}"


def as_text(call: Call) -> str:
    return json.dumps(call["function"], ensure_ascii=False).join(CALL_TAGS)


def parse(reply: str) -> tuple[str, list[Call | None]]:
    """A reply's text without its calls, and the calls. None stands for one that is malformed.

    A call is JSON in <tool_call> tags, as Qwen and SmolLM2 write it, or the whole reply, as Llama
    does. A malformed one stays in the text.
    """
    calls: list[Call | None] = []

    def take(match: re.Match[str]) -> str:
        calls.extend((found := _calls_in(match[1])) or [None])
        return "" if found else match[0]

    text = _TAGGED.sub(take, reply)
    if not calls and (whole := _calls_in(reply, bare=True)):
        return "", list(whole)
    return text.strip() if calls else reply, calls


def _calls_in(text: str, bare: bool = False) -> list[Call]:
    try:
        data = from_json(text)
    except ValueError:
        return []
    calls = []
    for x in data if isinstance(data, list) else [data]:
        if not isinstance(x, dict) or not isinstance(x.get("name"), str):
            return []
        # Without tags, an answer in JSON that merely has a name must not be taken for a call.
        arguments = x.get("arguments", x.get("parameters", None if bare else {}))
        if not isinstance(arguments, dict):
            return []
        calls.append({"type": "function", "function": {"name": x["name"], "arguments": arguments}})
    return calls


def run(tools: Mapping[str, Tool], call: Call | None) -> Outcome:
    """Call a tool. Whatever goes wrong is the outcome, so that the model can try again."""
    if call is None:
        return Outcome("", f"Error: a call must be JSON of the form {_FORM}", True)
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if name not in tools:
        return Outcome(name, f"Error: there is no such tool. There are: {', '.join(tools)}", True)
    try:
        result = tools[name](**json.loads(json.dumps(arguments)))  # a copy, which it may change
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        is_json = isinstance(result, dict | list)
        text = json.dumps(result, ensure_ascii=False, default=str) if is_json else str(result)
        return Outcome(name, text, False)
    except BaseException as error:  # It has a thread of its own, so Ctrl-C never comes here.
        return Outcome(name, f"Error: {type(error).__name__}: {error}", True)
