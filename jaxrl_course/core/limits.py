"""The stated limits on what a user may ask for. docs/limits.md has the table."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, Rule, checked

RUNS = 2_000_000  # seeds times settings
SETTINGS = 100_000  # in a sweep, or the trials of a search
EPISODES = 10_000_000  # in one evaluation or recording
POINTS = 1_000_000  # of a learning curve
CELLS = 1_000_000  # of a map
STATES = 100_000  # numbered ones, in a table of logs
EPISODE_STEPS = 1_000_000  # of a whole episode, where no time limit was set
PADDED_STEPS = 10_000  # the same, for methods that pad every episode to one length
CHAT_ROWS = 10_000_000  # prompts, conversations or pairs for a language model
WORKERS = 1_024
NESTING = 100  # levels of JSON
_BYTES = {RUNS: 2048, SETTINGS: 2048, EPISODES: 256}  # that each takes at least


def within(name: str, value: Any, most: int, rule: Rule = POSITIVE) -> int:
    """`value` as a whole number, or an error that names the setting and its limit."""
    value = checked(name, value, "int", rule)
    if value > most:
        size = value * _BYTES.get(most, 0) // 2**30
        memory = f" That many need over {size:,} GiB of memory. Lower {name}." if size else ""
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}.{memory}")
    return value


def listed(name: str, values: Iterable[Any], most: int) -> list[Any]:
    """`list(values)`, which stops at the limit and not at the end of memory."""
    found = list(itertools.islice(values, most + 1))
    if len(found) > most:
        raise InputError(f"{name} has more values than the limit, which is {most:,}.")
    return found


def from_json(text: str | bytes) -> Any:
    """`json.loads`, for text whose nesting would later overflow the stack."""
    too_deep = InputError(f"its JSON is nested past the limit of {NESTING} levels")
    try:
        level = [data := json.loads(text)]
    except RecursionError:
        raise too_deep from None
    for _ in range(NESTING + 1):
        inner = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        if not (level := list(itertools.chain.from_iterable(inner))):
            return data
    raise too_deep
