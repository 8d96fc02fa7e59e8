"""Metrics against steps."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.special import stdtrit

from jaxrl_course.analysis.named_results import only
from jaxrl_course.analysis.plots.style import axes, legend, panels, plain, series
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import unknown

_PPO_METRICS = (
    "episode_return",
    "approx_kl",
    "clip_fraction",
    "entropy",
    "explained_variance",
    "value_loss",
)


def learning_curves(
    results: Any, metric: str = "episode_return", *, average: str = "median", ax: Any = None
) -> Figure:
    """A metric for one `Result` or several, one line for each sweep setting.

    The `average` over runs is the median, in a band between the quartiles, or the mean, in its
    95% interval. A run that diverged is drawn until it did, and counted in the legend.
    Of more than ten lines, the five with the best final returns are named, and the rest are grey.
    """
    if average not in ("median", "mean"):
        raise InputError(f"average must be median or mean, got {average!r}.")
    lines, ax = series(results), axes(ax)
    for drawn in lines:
        result, runs, style = drawn
        rows = result.curves[result.curves["run"].between(runs[0], runs[-1])]
        name = f"metric.{metric}" if metric in result.swept else metric
        if name not in rows:
            raise unknown("metric", metric, rows.columns)
        died = result.runs["diverged_at_step"].to_numpy(float, na_value=float("inf"))[rows["run"]]
        values = rows[rows["step"] < died].dropna(subset=name).groupby("step")[name]
        if average == "median":
            middle, low, high = values.median(), values.quantile(0.25), values.quantile(0.75)
        else:
            middle, half = values.mean(), stdtrit(values.count() - 1, 0.975) * values.sem()
            low, high = middle - half, middle + half
        (line,) = ax.plot(middle.index, middle, marker="o" if len(middle) == 1 else None, **style)
        ax.fill_between(middle.index, low, high, **drawn.band(line))
    band = "median and quartiles" if average == "median" else "mean and 95% interval"
    ax.set(xlabel="steps", ylabel=plain(metric.replace("_", " ")))
    ax.set_title(f"{band} over runs", loc="right", fontsize="small", color="0.4")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend(ax)
    return ax.figure


def diagnostics(result: Any) -> Figure:
    """A panel of PPO's health: return, KL, clip fraction, entropy, explained variance, value loss.

    For another agent it shows the first six metrics that it reports.
    """
    result = only(result)
    columns = list(result.curves.columns)
    own = [name.removeprefix("metric.") for name in columns[columns.index("step") + 1 :]]
    names = sorted(own, key=lambda name: (*_PPO_METRICS, name).index(name))[:6]
    grid = panels(-(-len(names) // 3), 3, (3.8, 2.8))
    for ax in grid[len(names) :]:
        ax.set_visible(False)
    for ax, name in zip(grid, names, strict=False):
        learning_curves(result, name, ax=ax)
        if name == "explained_variance":
            ax.set_ylim(max(ax.get_ylim()[0], -1), 1.02)
        if ax is not grid[0]:
            ax.set_title("", loc="right")
            ax.legend([], frameon=False)
    return grid[0].figure
