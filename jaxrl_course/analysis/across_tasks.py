"""Results on several tasks, put on one scale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_course.analysis.named_results import check_evaluated, numbered, only
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import numbers
from jaxrl_course.envs.task import Task

References = Mapping[str, tuple[float, float]]  # by task, the returns that count as 0 and as 1


class Scaled(NamedTuple):
    scores: dict[str, list[Float[np.ndarray, "runs"]]]  # by name, and in the order of `references`
    references: dict[str, tuple[float, float]]  # NaN if there are none: the scores are returns


def spans_tasks(results: Any, references: Any) -> bool:
    """Whether each name has several results, or else the user has asked for a scale."""
    values = results.values() if isinstance(results, Mapping) else ()
    return references is not None or any(isinstance(x, list | tuple | Mapping) for x in values)


def by_task(results: Any) -> dict[str, dict[str, Any]]:
    """For each name, its results by task, all in one order."""
    if not isinstance(results, Mapping) or not results:
        raise InputError('To compare over tasks, give results as {"name": [one for each task]}.')
    named = {name: _of_one_name(name, given) for name, given in results.items()}
    first, tasks = next(iter(named.items()))
    for name, own in named.items():
        if own.keys() != tasks.keys():
            raise InputError(
                f"Every name needs the same tasks: {first} has {list(tasks)}, and {name} has "
                f"{list(own)}."
            )
    return {name: {task: own[task] for task in tasks} for name, own in named.items()}


def _of_one_name(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        given = dict(zip(numbered(only(x).task().name for x in listed), listed, strict=True))
    if not given:
        raise InputError(f"{name} has no result.")
    for task, result in given.items():
        check_evaluated(only(result), f"{name} on {task}")
        if len(result.runs_by_setting()) > 1:
            raise InputError(f"{name} on {task} is a sweep. Give one setting for each task.")
    return dict(given)


def scaled(results: Any, references: References | None) -> Scaled:
    named = by_task(results)
    tasks = list(next(iter(named.values())))
    if references is None:
        returns = {name: [x.returns for x in own.values()] for name, own in named.items()}
        return Scaled(returns, dict.fromkeys(tasks, (np.nan, np.nan)))
    used = checked_references(references, tasks)
    scores = {
        name: [(own[task].returns - low) / (high - low) for task, (low, high) in used.items()]
        for name, own in named.items()
    }
    return Scaled(scores, used)


def published(tasks: Mapping[str, Task]) -> References | None:
    """The scores of a random player and of a human, if every task has them, as Atari's do."""
    found = {name: pair for name, task in tasks.items() if (pair := task._references)}
    return found if len(found) == len(tasks) else None


def references_for(results: Any, references: References | None) -> References | None:
    """Those given or, for results on several tasks, any that are `published`."""
    if references is not None or not spans_tasks(results, None):
        return references
    return published({name: x.task() for name, x in next(iter(by_task(results).values())).items()})


def checked_references(references: Any, tasks: list[str]) -> dict[str, tuple[float, float]]:
    if not isinstance(references, Mapping):
        raise InputError(f"references must map each task to (low, high), got {references!r}.")
    found = {}
    for task in tasks:
        if task not in references:
            raise InputError(f"references has no (low, high) for {task}. It has {[*references]}.")
        pair = numbers(f"The references of {task}", references[task])
        if pair.shape != (2,) or not np.isfinite(pair).all() or pair[0] >= pair[1]:
            raise InputError(
                f"The references of {task} must be (low, high), finite and with low < high, got "
                f"{references[task]!r}."
            )
        found[task] = float(pair[0]), float(pair[1])
    return found
