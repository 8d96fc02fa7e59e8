"""The results that a table or a picture is asked to show, each with a name."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxrl_course.core.errors import InputError


def only(result: Any) -> Any:
    if not hasattr(result, "runs_by_setting"):
        raise InputError(f"Expected a Result, as rl.run returns, not a {type(result).__name__}.")
    return result


def by_name(results: Any, alone: str | None = None) -> dict[str, Any]:
    """A dictionary of results as it is. Others are named by agent, or `alone` if not in a list."""
    if isinstance(results, Mapping):
        named = {name: only(result) for name, result in results.items()}
    elif isinstance(results, str) or not isinstance(results, Iterable):
        named = {_agent(results) if alone is None else alone: only(results)}
    else:
        listed = list(results)
        named = dict(zip(numbered(map(_agent, listed)), listed, strict=True))
    return named


def numbered(names: Iterable[str]) -> list[str]:
    """A name that has come before gets a number, from 2."""
    found, seen = [], Counter[str]()
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return found


def _agent(result: Any) -> str:
    return type(only(result).agent()).__name__


def check_evaluated(result: Any, name: str) -> None:
    if np.isnan(result.returns[~result.diverged]).any():
        advice = "Train with eval_episodes above 0" if result.finished else "Resume it"
        raise InputError(f"{name} has runs with no evaluation. {advice}.")
