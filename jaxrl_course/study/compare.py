"""Several results side by side."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxrl_course.analysis import across_tasks, stats
from jaxrl_course.analysis.named_results import by_name, check_evaluated
from jaxrl_course.experiment.result import Result

if TYPE_CHECKING:
    import pandas as pd

PROFILE_LEVELS = (0.25, 0.5, 0.75)


def compare(
    results: Mapping[str, Result | Sequence[Result] | Mapping[str, Result]]
    | Sequence[Result]
    | Result,
    *,
    references: across_tasks.References | None = None,
) -> "pd.DataFrame":
    """Compare results, with 95% bootstrap intervals over their runs.

    Args:
        results: A dictionary of results by name, or a list, which is named by its agents. If each
            name has a list of results or a dictionary of them by task, a row covers all its tasks,
            and they are resampled apart.
        references: For each task, the returns that count as 0 and as 1. Without them several tasks
            have no common scale, so only `beats_baseline` is given, and the rest is NaN. Atari
            games are human-normalised by default.

    Returns:
        A table with a row for each name and sweep setting. `iqm` is the interquartile mean return.
        `beats_baseline` is the probability that a run beats a run of the first row on the same
        task. Over tasks, `above_X` is the share of runs that score above X. A diverged run counts
        as worse than every other, and an interval is NaN if its runs are too few.

    References:
        Agarwal et al. (2021), Deep Reinforcement Learning at the Edge of the Statistical Precipice.
    """
    import pandas as pd

    references = across_tasks.references_for(results, references)
    if across_tasks.spans_tasks(results, references):
        scaled = across_tasks.scaled(results, references)
        table = pd.DataFrame(_over_tasks(scaled))
        table.insert(2, "scale", "none" if references is None else "references")
        if references is None:
            table[["iqm", "low", "high", *table.filter(like="above_")]] = float("nan")
        table.attrs["references"] = scaled.references
        return table
    rows, baselines = [], {}
    for name, result in by_name(results).items():
        check_evaluated(result, name)
        for label, runs in result.runs_by_setting(name).items():
            scores, task = result.returns[runs], result.task(runs[0]).name
            found = _statistics(scores, baselines.get(task), len(result.returns) // len(runs))
            rows.append({"name": label, "task": task, **found})
            baselines.setdefault(task, scores)
    return pd.DataFrame(rows)


def _over_tasks(scaled: across_tasks.Scaled) -> list[dict[str, Any]]:
    rows, baseline = [], next(iter(scaled.scores.values()))
    for name, scores in scaled.scores.items():
        row = {"name": name, "tasks": len(scores)}
        rows.append(row | _statistics(scores, None if scores is baseline else baseline))
        shares = stats.performance_profile(scores, PROFILE_LEVELS).value
        rows[-1] |= {f"above_{level}": x for level, x in zip(PROFILE_LEVELS, shares, strict=True)}
    order = list(rows[-1])  # The first has no columns for the baseline.
    return [{name: row.get(name, float("nan")) for name in order} for row in rows]


def _statistics(scores: Any, baseline: Any, settings: int = 1) -> dict[str, Any]:
    iqm = stats.iqm_among(settings, scores)
    row = {"runs": iqm.runs, "diverged": iqm.diverged}
    row |= {"iqm": iqm.value, "low": iqm.low, "high": iqm.high}
    if baseline is None:
        return row
    chance = stats.probability_of_improvement(scores, baseline)
    return row | {
        "beats_baseline": chance.value,
        "beats_low": chance.low,
        "beats_high": chance.high,
    }
