"""Users' prompts, conversations and preference pairs, in the usual chat formats."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import CHAT_ROWS, from_json, listed
from jaxrl_course.language.template import Message

Row = dict[str, Any]

_ROLES = {x: x for x in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "ipython": "tool"}


class Rows(tuple[Row, ...]):
    """Rows that have been checked. They are compared by a hash, which is computed once."""

    @functools.cached_property
    def as_json(self) -> bytes:
        """What a run folder stores. An object that JSON lacks is stored as its text."""
        return json.dumps(list(self), default=_plain, skipkeys=True).encode()

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self.as_json).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"<{len(self):,} rows>"


def _plain(value: Any) -> Any:
    if isinstance(value, Set):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", str(value))


def read_rows(path: str | os.PathLike[str]) -> list[Any]:
    """Read a file of JSON lines, or one JSON list. It may be compressed.

    Args:
        path: The file.

    Returns:
        A list with the value on each line.
    """
    from jaxrl_course.data.sheets.formats import read_json_rows  # It imports pandas.

    return read_json_rows(path)


def checked_rows(name: str, given: Any, convert: Callable[[Any], Row]) -> Rows:
    """`convert` of each row of a list, a table or a file. `name` is the setting's."""
    if isinstance(given, Rows):
        return given
    if isinstance(given, str | os.PathLike):
        name, given = os.fspath(given), read_rows(given)
    if hasattr(given, "columns") and hasattr(given, "iloc"):  # a pandas table
        given = given.to_dict("records")
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list of rows or a file, not a {type(given).__name__}.")
    rows = []
    for number, row in enumerate(listed(name, given, CHAT_ROWS), 1):
        try:
            rows.append(convert(row))
        except InputError as error:
            raise InputError(f"Row {number:,} of {name} {error}.") from None
    if not rows:
        raise InputError(f"{name} has no rows.")
    return Rows(rows)


def prompt_row(row: Any) -> Row:
    """A row of a `Chat` stays as it was given, for the reward function."""
    row = dict(row) if isinstance(row, Mapping) else {"prompt": row}
    prompt_of(row)
    return row


def prompt_of(row: Mapping[str, Any]) -> list[Message]:
    messages = as_messages(_field(row, "prompt", "messages"), "user")
    if messages[-1]["role"] == "assistant":
        raise InputError("has a prompt that ends with the assistant's own message")
    return messages


def conversation_row(row: Any) -> Row:
    """`messages`, of which the assistant's are learned from number `first` on."""
    row, prompt = row if isinstance(row, Mapping) else {"messages": row}, []
    if row.get("completion") is not None:
        prompt = prompt_of(row)
        messages = prompt + as_messages(row["completion"], "assistant")
    else:
        messages = as_messages(_field(row, "messages", "conversations", "completion"), "user")
    _check_has_reply(messages, len(prompt))
    return {"messages": messages, "first": len(prompt), "tools": _schemas(row)}


def pair_row(row: Any) -> Row:
    """Two whole conversations, `chosen` and `rejected`, which part at message number `first`."""
    if isinstance(row, list | tuple) and len(row) == 3:
        row = dict(zip(("prompt", "chosen", "rejected"), row, strict=True))
    if not isinstance(row, Mapping):
        raise InputError('must be a dictionary with "prompt", "chosen" and "rejected"')
    sides = [as_messages(_field(row, x), "assistant") for x in ("chosen", "rejected")]
    if any(x[0]["role"] == "assistant" for x in sides):  # Otherwise they begin with the prompt.
        sides = [prompt_of(row) + x if x[0]["role"] == "assistant" else x for x in sides]
    shortest = min(map(len, sides))
    first = next((i for i, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), shortest - 1)
    if not first or any(x[first]["role"] != "assistant" for x in sides):
        raise InputError("must have two replies to the same prompt")
    return {"chosen": sides[0], "rejected": sides[1], "first": first, "tools": _schemas(row)}


def as_messages(given: Any, role: str) -> list[Message]:
    """Text is one message of this `role`."""
    given = [{"role": role, "content": given}] if isinstance(given, str) else _as_list(given)
    given = [given] if isinstance(given, Mapping) else given
    if not (isinstance(given, list) and given and all(isinstance(x, Mapping) for x in given)):
        raise InputError(f"needs text or a list of messages, and has {given!r:.60}")
    return list(map(_message, given))


def _message(given: Mapping[str, Any]) -> Message:
    """OpenAI's form, or ShareGPT's."""
    role, calls = _field(given, "role", "from"), _as_list(given.get("tool_calls"))
    if (role := str(role).strip().lower()) not in _ROLES:
        raise InputError(f"has the role {role!r:.40}, and not system, user, assistant or tool")
    content = (given.get("content") or "") if calls else _field(given, "content", "value")
    if isinstance(content := _as_list(content), list):
        parts: list[Any] = [x.get("text") if isinstance(x, Mapping) else x for x in content]
        content = "".join(parts) if all(isinstance(x, str) for x in parts) else content
    if not isinstance(content, str):
        raise InputError(f"has a message whose content is not text: {content!r:.60}")
    message = {"role": _ROLES[role], "content": content}
    message |= {k: x for k in ("name", "reasoning_content") if isinstance(x := given.get(k), str)}
    return message | {"tool_calls": list(map(_call, _listed(calls)))} if calls else message


def _call(given: Mapping[str, Any]) -> dict[str, Any]:
    function = given.get("function", given)
    name = function.get("name") if isinstance(function, Mapping) else None
    arguments = _from_text(function.get("arguments") or {}) if name else None
    if not (isinstance(name, str) and isinstance(arguments, Mapping)):
        raise InputError(f"has a tool call without a name and arguments: {given!r:.60}")
    arguments = json.loads(json.dumps(arguments, default=_plain))
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _schemas(row: Mapping[str, Any]) -> list[Any]:
    return _listed(_from_text(_as_list(row.get("tools")) or []))


def _listed(given: Any) -> list[Any]:
    if not (isinstance(given, list) and all(isinstance(x, Mapping) for x in given)):
        raise InputError(f"needs its tools and calls as lists of objects, and has {given!r:.60}")
    return given


def _from_text(given: Any) -> Any:
    """Arguments and tools are often JSON within the JSON."""
    try:
        return from_json(given) if isinstance(given, str) else given
    except ValueError as error:
        raise InputError(f"has text that should be JSON, and is not: {given!r:.60}") from error


def _as_list(given: Any) -> Any:
    """A table that came from Parquet holds arrays where there were lists."""
    return list(given) if isinstance(given, tuple) or getattr(given, "ndim", 0) == 1 else given


def _field(row: Mapping[str, Any], *names: str) -> Any:
    for name in names:
        if row.get(name) is not None:
            return row[name]
    wanted = " or ".join(f'"{x}"' for x in names)
    held = ", ".join(str(name) for name, x in row.items() if x is not None)
    raise InputError(f"has no {wanted}, only: {held:.100}")


def _check_has_reply(messages: list[Message], first: int) -> None:
    if not any(x["role"] == "assistant" for x in messages[max(first, 1) :]):
        raise InputError("has no reply of the assistant's to learn from")
