"""The table of returns by setting, and how it is printed."""

import html
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxrl_course.analysis import stats

if TYPE_CHECKING:
    import pandas as pd


def by_setting(
    settings: list[tuple[dict[str, Any], slice]],
    every_return: Float[np.ndarray, "runs"],
    diverged_at: Float[np.ndarray, "runs"],
) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for values, runs in settings:
        returns, at = every_return[runs], diverged_at[runs]
        diverged = ~np.isnan(at)
        scored = returns[diverged | ~np.isnan(returns)]
        row = {**values, "runs": len(returns), "diverged": int(diverged.sum())}
        if diverged.any():
            row["first_diverged_at_step"] = int(at[diverged].min())
        if len(scored) < len(returns):
            row["not_evaluated"] = len(returns) - len(scored)
        if len(scored):
            estimate = stats.iqm_among(len(settings), scored)
            ranked = np.nan_to_num(scored, nan=-np.inf)
            row |= {"iqm": estimate.value, "low": estimate.low, "high": estimate.high}
            row |= {"median": np.median(ranked), "min": ranked.min(), "max": ranked.max()}
        rows.append(row)
    return pd.DataFrame(rows)


def as_text(title: str, table: "pd.DataFrame") -> str:
    table, note = _shown(table)
    text = table.to_string(index=False, float_format="{:.4g}".format)
    return f"{title}\n{text}\n{note}".rstrip()


def as_html(title: str, table: "pd.DataFrame") -> str:
    table, note = _shown(table)
    text = table.to_html(index=False, float_format="{:.4g}".format)
    return f"<p>{html.escape(title)}</p>{text}" + f"<p>{note}</p>" * bool(note)


def _shown(table: "pd.DataFrame") -> tuple["pd.DataFrame", str]:
    """The table, with a note in place of intervals that are missing."""
    if "iqm" not in table or min(table["runs"]) >= stats.FEWEST_RUNS:
        return table, ""
    note = f"Too few seeds for an interval: it takes {stats.FEWEST_RUNS}."
    return table.drop(columns=["low", "high"]), note
