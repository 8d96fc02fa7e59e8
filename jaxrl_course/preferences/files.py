"""Tables of comparisons."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_COLUMN = re.compile(r"(chosen|rejected)_(.+)")


class Comparisons(NamedTuple):
    chosen: Float[np.ndarray, "N features"]
    rejected: Float[np.ndarray, "N features"]
    features: list[str]


def read_comparisons(path: str | os.PathLike[str], sheet: str | None = None) -> Comparisons:
    """The `chosen_<feature>` and `rejected_<feature>` columns of a CSV or xlsx file."""
    from jaxrl_course.sheets import read_sheet

    table = read_sheet(
        path, _COLUMN.fullmatch, "chosen_<feature> and rejected_<feature> columns", sheet
    )
    features = list(dict.fromkeys(m[2] for m in map(_COLUMN.fullmatch, table.columns) if m))
    names = [f"{side}_{feature}" for side in ("chosen", "rejected") for feature in features]
    chosen, rejected = np.split(table.numbers(names), 2, axis=1)
    return Comparisons(chosen, rejected, features)


def sample_file() -> Path:
    """A table of synthetic comparisons, made from known weights by examples/make_sample.py."""
    return Path(__file__).parent.parent / "samples" / "synthetic_preferences.csv"
