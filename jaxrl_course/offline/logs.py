"""Users' own logs, from a table with one step a row. docs/formats.md lists the columns."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd

from jaxrl_course.offline.dataset import Dataset
from jaxrl_course.sheets import Sheet, read_sheet

_COLUMN = re.compile(r"episode|step|reward|terminated|truncated|(next_obs|obs|action)(_.+)?")
_PROBABILITY = ("behaviour_prob", "behavior_prob")


def read_logs(path: str | os.PathLike[str], sheet: str | None = None) -> Dataset:
    """A dataset from a CSV or xlsx table of steps, in any order."""
    table = read_sheet(
        path, _COLUMN.fullmatch, "episode, step, obs, action and reward columns", sheet
    )
    obs_names, parts = _vector(table, "obs") or ["obs"], _vector(table, "action")
    discrete = "action" in table.columns or not parts
    names = [*obs_names, *(f"next_{x}" for x in obs_names), *(["action"] if discrete else parts)]
    values = table.numbers([*names, "reward", "step"])
    count = len(obs_names)
    obs, next_obs, action, reward, step = np.split(values, [count, 2 * count, -2, -1], axis=1)
    if obs_names == ["obs"]:
        obs, next_obs = obs[:, 0], next_obs[:, 0]
    if discrete:
        whole = (action[:, 0] >= 0) & (action[:, 0] % 1 == 0)
        _check(
            table,
            "action",
            whole,
            "must be a whole number from 0; name continuous ones action_0, action_1",
        )
        action = action[:, 0].astype(np.int32)
    terminated, truncated = _flag(table, "terminated"), _flag(table, "truncated")
    own = _flag(table, "from_policy") if "from_policy" in table.columns else np.ones(len(obs), bool)
    log_prob = np.full(len(obs), np.nan)
    for name in set(_PROBABILITY) & set(table.columns):
        probability = table.numbers([name])[:, 0]
        _check(
            table,
            name,
            (probability > 0) & ((probability <= 1) | (not discrete)),
            "must be above 0 and at most 1",
        )
        log_prob = np.log(probability)

    episode = pd.factorize(table.labels("episode"))[0]
    order = np.lexsort((step[:, 0], episode))
    last = np.append(np.diff(episode[order]) != 0, True)
    follows = np.append(True, last[:-1] | (np.diff(step[order, 0]) == 1))
    back = np.argsort(order)
    _check(table, "step", follows[back], "repeats or skips a step of its episode")
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        _check(table, name, ~flag | last[back], "is set, but the episode has a later step")
    ends = order[last]
    return Dataset(
        obs=obs[order].astype(np.float32),
        action=action[order] if discrete else action[order].astype(np.float32),
        reward=reward[order, 0].astype(np.float32),
        next_obs=next_obs[order].astype(np.float32),
        log_prob=log_prob[order].astype(np.float32),
        from_policy=own[order],
        length=np.bincount(episode).astype(np.int32),
        stop_reason=np.select([terminated[ends], truncated[ends]], [0, 1], 2).astype(np.int32),
        seconds=np.full(len(ends), np.nan, np.float32),
        notes=json.dumps(
            [{"file": Path(path).name, "episodes": len(ends), "observation_columns": obs_names}]
        ),
    )


def _vector(table: Sheet, name: str) -> list[str]:
    """The columns of a vector: by their numbers if all are numbered, and else as they stand."""
    found = [column for column in table.columns if column.startswith(f"{name}_")]
    numbers = [column.removeprefix(f"{name}_") for column in found]
    if all(number.isdecimal() for number in numbers):
        return [f"{name}_{number}" for number in sorted(numbers, key=int)]
    return found


def _flag(table: Sheet, name: str) -> np.ndarray:
    values = table.numbers([name], truth=True)[:, 0]
    _check(table, name, np.isin(values, (0, 1)), "must be true, false, 1 or 0")
    return values == 1


def _check(table: Sheet, name: str, good: np.ndarray, problem: str) -> None:
    if not good.all():
        position = int(good.argmin())
        raise table.fault(
            table.cells.index[position], name, f"{table.cells[name].iloc[position]} {problem}"
        )  # pyright: ignore[reportArgumentType]
