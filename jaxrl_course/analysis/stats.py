"""Statistics over runs, after Agarwal et al. (2021).

Scores are one list of runs, or a list of such lists, one for each task. Resampling keeps the
tasks apart. NaN marks a diverged run: it is counted, and ranks below every other.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import numbers

RESAMPLES = 2000
# A resample never leaves the range of the runs, and the range of n runs misses the median with
# chance 2^(1 - n). Below five runs that is far more than 5%.
FEWEST_RUNS = 5
TOO_FEW = "too few runs for an interval"
Samples = list[Float[np.ndarray, "... runs"]]


class Estimate(NamedTuple):
    """A statistic of some runs, with its confidence interval.

    Args:
        value: The statistic.
        low: The interval's lower end; NaN if the runs are too few.
        high: Its upper end.
        runs: How many runs there were.
        diverged: How many of them had diverged.
    """

    value: Any
    low: Any
    high: Any
    runs: int
    diverged: int

    def __str__(self) -> str:
        if np.ndim(self.value):
            return repr(self)
        diverged = f", {self.diverged} diverged" if self.diverged else ""
        interval = TOO_FEW if np.isnan(self.low) else f"{self.low:.4g}, {self.high:.4g}"
        return f"{self.value:.4g} [{interval}] ({self.runs} runs{diverged})"


def iqm(scores: Any, confidence: float = 0.95) -> Estimate:
    """Estimate the interquartile mean: the mean of the middle half of all runs.

    Args:
        scores: One for each run, such as `result.returns`; or such a list for each task. NaN marks
            a diverged run, which ranks below every other.
        confidence: The level of the bootstrap interval.

    Returns:
        An `Estimate`.

    References:
        Agarwal et al. (2021), Deep Reinforcement Learning at the Edge of the Statistical Precipice.
    """
    return _bootstrap(lambda xs: middle_mean(np.concatenate(xs, -1)), _tasks(scores), confidence)


def iqm_among(settings: int, scores: Any) -> Estimate:
    """`iqm` for one of several settings, with an interval that holds even if it is picked as best.

    It is widened so that all of them hold at once (Bonferroni). So far out a bootstrap is too
    narrow, and Tukey and McLaughlin's interval for a trimmed mean takes over.
    """
    estimate = iqm(scores)
    if settings == 1 or np.isnan(estimate.low) or not np.isfinite(estimate.value):
        return estimate
    from scipy.special import stdtrit

    ranked = np.sort(_tasks(scores)[0])
    kept = len(ranked) - 2 * (cut := len(ranked) // 4)
    spread = ranked.clip(ranked[cut], ranked[-1 - cut]).var() * len(ranked)
    reach = stdtrit(kept - 1, 1 - 0.025 / settings) * np.sqrt(spread / (kept * (kept - 1)))
    low, high = float(estimate.value - reach), float(estimate.value + reach)
    return estimate._replace(low=min(estimate.low, low), high=max(estimate.high, high))


def middle_mean(scores: Float[np.ndarray, "... runs"]) -> Float[np.ndarray, "..."]:
    """`iqm` without its interval. A diverged run must be minus infinity here."""
    ranked, cut = np.sort(scores, -1), scores.shape[-1] // 4
    return ranked[..., cut : ranked.shape[-1] - cut].mean(-1)


def mean(scores: Any, confidence: float = 0.95) -> Estimate:
    """Estimate the mean over tasks of the mean over runs.

    Args:
        scores: One for each run, such as `result.returns`; or such a list for each task. NaN marks
            a diverged run, which ranks below every other.
        confidence: The level of the bootstrap interval.

    Returns:
        An `Estimate`.
    """
    return _bootstrap(lambda xs: np.mean([x.mean(-1) for x in xs], 0), _tasks(scores), confidence)


def probability_of_improvement(scores: Any, baseline: Any, confidence: float = 0.95) -> Estimate:
    """Estimate the chance that a run beats a run of a baseline on the same task. A tie is half.

    Args:
        scores: One for each run, such as `result.returns`; or such a list for each task. NaN marks
            a diverged run, which ranks below every other.
        baseline: The baseline's scores, in the same form.
        confidence: The level of the bootstrap interval.

    Returns:
        An `Estimate`.
    """
    from scipy.stats import mannwhitneyu

    ours, theirs = _tasks(scores), _tasks(baseline)
    if len(ours) != len(theirs):
        raise InputError(f"scores has {len(ours)} tasks, and baseline has {len(theirs)}.")

    def wins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        test: Any = mannwhitneyu(x, y, axis=-1, method="asymptotic")
        return test.statistic / (x.shape[-1] * y.shape[-1])

    def statistic(both: Samples) -> np.ndarray:
        return np.mean(list(map(wins, both[: len(ours)], both[len(ours) :])), 0)

    # Between equals, n runs against m vary a little less than this many tosses of a coin.
    tosses = [
        3 * len(x) * len(y) / (len(x) + len(y) + 2) for x, y in zip(ours, theirs, strict=True)
    ]
    return _as_a_share(_bootstrap(statistic, ours + theirs, confidence), tosses, confidence)


def performance_profile(
    scores: Any, thresholds: Sequence[float], confidence: float = 0.95
) -> Estimate:
    """Estimate, for each threshold, the share of runs that score above it.

    Args:
        scores: One for each run, such as `result.returns`; or such a list for each task. NaN marks
            a diverged run, which ranks below every other.
        thresholds: The scores to compare with.
        confidence: The level of the bootstrap interval.

    Returns:
        An `Estimate` of arrays, with an entry for each threshold.
    """

    def statistic(tasks: Samples) -> np.ndarray:
        shares = [np.stack([(x > level).mean(-1) for level in thresholds], -1) for x in tasks]
        return np.mean(shares, 0)

    tasks = _tasks(scores)
    return _as_a_share(_bootstrap(statistic, tasks, confidence), list(map(len, tasks)), confidence)


def _as_a_share(estimate: Estimate, trials: Sequence[float], confidence: float) -> Estimate:
    """Widen an interval to hold Wilson's. When all runs agree, a bootstrap alone is certain."""
    from scipy.special import ndtri

    share, count = estimate.value, len(trials) ** 2 / sum(1 / n for n in trials)
    pull = ndtri((1 + confidence) / 2) ** 2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low, high = np.minimum(estimate.low, middle - half), np.maximum(estimate.high, middle + half)
    return estimate._replace(low=_plain(low.clip(0, 1)), high=_plain(high.clip(0, 1)))


def _plain(x: Any) -> Any:
    return float(x) if np.ndim(x) == 0 else x


def _tasks(scores: Any) -> Samples:
    if not hasattr(scores, "__len__"):
        kind = type(scores).__name__
        raise InputError(f"scores must be numbers, such as result.returns, not a {kind}.")
    nested = len(scores) > 0 and np.ndim(next(iter(scores))) > 0
    tasks = [numbers("scores", x) for x in (scores if nested else [scores])]
    if any(x.ndim != 1 or not x.size for x in tasks):
        raise InputError("scores must be a list of runs, or one for each task, and none empty.")
    return [np.where(np.isfinite(x), x, -np.inf) for x in tasks]


def _bootstrap(statistic: Callable[[Samples], Any], tasks: Samples, confidence: float) -> Estimate:
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, got {confidence}.")
    value, sizes = statistic(tasks), [len(x) for x in tasks]
    low = high = np.full(np.shape(value), np.nan)
    if (freedom := sum(sizes) - len(sizes)) >= FEWEST_RUNS - 1:
        from scipy.special import ndtr, stdtrit  # It is slow to import, and one run needs none.

        random, block = np.random.default_rng(0), int(np.clip(2**22 // sum(sizes), 1, RESAMPLES))
        draws = np.concatenate(
            [
                statistic([random.choice(x, (block, len(x))) for x in tasks])
                for _ in range(-(-RESAMPLES // block))
            ]
        )
        # Plain percentiles are too narrow for few runs. Widen them as Student's t widens a normal.
        deviations = np.sqrt(sum(sizes) / freedom) * stdtrit(freedom, (1 + confidence) / 2)
        low, high = np.quantile(draws, ndtr([-deviations, deviations]), axis=0, method="nearest")
        if min(sizes) < FEWEST_RUNS and np.isfinite(draws).all():  # Even their range is too narrow.
            reach = deviations * draws.std(0)
            low, high = np.minimum(low, value - reach), np.maximum(high, value + reach)
    diverged = int(sum(np.isinf(x).sum() for x in tasks))
    return Estimate(_plain(value), _plain(low), _plain(high), sum(sizes), diverged)
