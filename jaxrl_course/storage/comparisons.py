"""Tables of comparisons."""

import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_course.core.errors import InputError

_COLUMN = re.compile(r"(chosen|rejected)_(.+)")


class Comparisons(NamedTuple):
    chosen: Float[np.ndarray, "N features"]
    rejected: Float[np.ndarray, "N features"]
    features: list[str]


def read_comparisons(path: str | os.PathLike[str], sheet: str | None = None) -> Comparisons:
    """The `chosen_<feature>` and `rejected_<feature>` columns of a table file.

    True and false are 1 and 0. Columns of text are left out, with a warning.
    """
    from jaxrl_course.storage.sheets import read_sheet

    table = read_sheet(
        path, _COLUMN.fullmatch, "chosen_<feature> and rejected_<feature> columns", sheet
    )
    columns: dict[str, list[str]] = {}
    for match in filter(None, map(_COLUMN.fullmatch, table.columns)):
        columns.setdefault(match[2], []).append(match[0])
    features = [feature for feature, names in columns.items() if not table.is_text(names)]
    text = ", ".join(name for x in columns if x not in features for name in columns[x])
    if not features:
        raise InputError(f"{table.source} has no features that are numbers, only text: {text}.")
    names = [f"{side}_{feature}" for side in ("chosen", "rejected") for feature in features]
    values = table.numbers(names, truth=True)
    table.check_totals(values)
    if text:
        warnings.warn(f"{table.source}: columns of text are left out: {text}.", stacklevel=2)
    chosen, rejected = np.split(values, 2, axis=1)
    return Comparisons(chosen, rejected, features)


def sample_file() -> Path:
    """A table of synthetic comparisons, made from known weights by examples/make_sample.py."""
    return Path(__file__).parent.parent / "samples" / "synthetic_preferences.csv"
