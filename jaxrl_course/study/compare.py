"""Several results side by side."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxrl_course.analysis import stats
from jaxrl_course.analysis.named_results import by_name, check_evaluated
from jaxrl_course.experiment.result import Result

if TYPE_CHECKING:
    import pandas as pd


def compare(results: Mapping[str, Result] | Sequence[Result] | Result) -> "pd.DataFrame":
    """One row for each named result and sweep setting, with 95% bootstrap intervals.

    `iqm` is the interquartile mean return. `beats_baseline` is the probability that a run beats
    a run of the first row on the same task. A diverged run counts as worse than every other.
    An interval is NaN if its runs are too few. Results in a list are named by their agents.
    """
    import pandas as pd

    rows, baselines = [], {}
    for name, result in by_name(results).items():
        check_evaluated(result, name)
        for label, runs in result.runs_by_setting(name).items():
            scores, task = result.returns[runs], result.task(runs[0]).name
            iqm = stats.iqm(scores)
            row = {"name": label, "task": task, "runs": iqm.runs, "diverged": iqm.diverged}
            row |= {"iqm": iqm.value, "low": iqm.low, "high": iqm.high}
            if task in baselines:
                chance = stats.probability_of_improvement(scores, baselines[task])
                row |= {
                    "beats_baseline": chance.value,
                    "beats_low": chance.low,
                    "beats_high": chance.high,
                }
            baselines.setdefault(task, scores)
            rows.append(row)
    return pd.DataFrame(rows)
