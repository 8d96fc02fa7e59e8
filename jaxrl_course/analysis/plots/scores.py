"""Final scores: across a sweep, across runs, and against a reward model."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxrl_course.analysis import across_tasks, stats
from jaxrl_course.analysis.named_results import by_name, check_evaluated, only
from jaxrl_course.analysis.plots.curves import by_task
from jaxrl_course.analysis.plots.style import Series, axes, legend, panels, plain, series, short
from jaxrl_course.core.errors import InputError


def sweep_heatmap(result: Any, *, ax: Any = None) -> Figure:
    """Draw the interquartile mean return of each point of a sweep.

    Args:
        result: The `Result` of a sweep over one or two settings.
        ax: The Matplotlib axes to draw on. By default, new ones.

    Returns:
        The Matplotlib figure.
    """
    result = only(result)
    names = result.swept
    if len(names) not in (1, 2):
        raise InputError(f"A heat map needs a sweep over one or two settings, got {len(names)}.")
    table = result.summary()
    if "iqm" not in table:
        check_evaluated(result, "The sweep")
    columns = [[plain(short(x)) for x in table[name]] for name in names]
    ticks = [[plain(short(x)) for x in table[name].unique()] for name in names]
    if list(zip(*columns, strict=True)) != list(itertools.product(*ticks)):
        raise InputError("A heat map needs a grid of settings, and this sweep is a list.")
    ax = axes(ax)
    scores = table["iqm"].to_numpy(float).reshape(-1, len(ticks[-1]))
    image = ax.imshow(np.ma.masked_invalid(scores), aspect="auto", origin="lower")
    size = min(10, 70 / len(ticks[-1]))  # points, so that the numbers fit their cells
    cells = zip(np.ndenumerate(scores), table["diverged"], strict=True)
    for ((row, column), score), diverged in cells if size >= 4 else ():
        text = f"{score:.4g}" * bool(np.isfinite(score)) + f"\n{diverged} diverged" * bool(diverged)
        colour = "white" if np.isfinite(score) and image.norm(score) < 0.6 else "black"
        ax.text(column, row, text.strip(), ha="center", va="center", color=colour, size=size)
    ax.set_yticks([])
    for axis, name, labels in zip((ax.xaxis, ax.yaxis), names[::-1], ticks[::-1], strict=False):
        every = -(-len(labels) // 10)
        axis.set_ticks(range(0, len(labels), every), labels[::every])
        axis.set_label_text(plain(name))
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, label="interquartile mean return")
    return ax.figure


def performance_profiles(results: Any, *, references: Any = None, ax: Any = None) -> Figure:
    """Draw, for each return, the share of runs above it, in a 95% bootstrap band.

    Args:
        results: As for `compare`.
        references: As for `compare`. Without them, each task has a panel of its own.
        ax: The Matplotlib axes to draw on. By default, new ones.

    Returns:
        The Matplotlib figure.
    """
    references = across_tasks.references_for(results, references)
    if across_tasks.spans_tasks(results, references) and references is None:
        if ax is not None:
            raise InputError("One profile over several tasks needs references, to scale them.")
        return by_task(across_tasks.by_task(results), performance_profiles)
    if references is not None:
        scaled = across_tasks.scaled(results, references)
        lines = [Series(None, range(0), {"label": plain(name)}) for name in scaled.scores]
        scores, label = list(scaled.scores.values()), "return, scaled by the references"
    else:
        for name, result in by_name(results).items():
            check_evaluated(result, name)
        lines = series(results)
        scores, label = [[x.result.returns[x.runs]] for x in lines], "final return"
    ax, every = axes(ax), np.concatenate([x for tasks in scores for x in tasks])
    low, high = (
        np.percentile(every[np.isfinite(every)], [0, 100]) if np.isfinite(every).any() else (0, 1)
    )
    margin = 0.03 * (high - low) or 1.0
    levels = np.linspace(low - margin, high + margin, 120)
    for drawn, tasks in zip(lines, scores, strict=True):
        profile = stats.performance_profile(tasks, levels.tolist())
        (line,) = ax.step(levels, profile.value, where="mid", **drawn.style)
        ax.fill_between(levels, profile.low, profile.high, step="mid", **drawn.band(line))
    ax.set(xlabel=label, ylabel="share of runs above it", ylim=(-0.02, 1.02))
    legend(ax, "lower left")
    return ax.figure


def intervals(table: Any) -> Figure:
    """From `compare` over tasks: each interquartile mean, and its chance of beating the first."""
    names, rival = [plain(name) for name in table["name"]], "beats_baseline" in table
    scaled = table["scale"][0] == "references" or not rival
    shown = [(("iqm", "low", "high"), "interquartile mean, scaled by the references")] * scaled
    shown += [
        (("beats_baseline", "beats_low", "beats_high"), f"chance of beating {names[0]}")
    ] * rival
    grid = panels(1, len(shown), (4.8, 1.0 + 0.4 * len(names)), sharey=True)
    for ax, (columns, label) in zip(grid, shown, strict=True):
        for place, (value, low, high) in enumerate(table[list(columns)].to_numpy()):
            ax.plot(
                [low, high], [place] * 2, color=f"C{place}", lw=8, alpha=0.35, solid_capstyle="butt"
            )
            ax.plot(value, place, "o", color=f"C{place}")
        ax.set_yticks(range(len(names)), names)
        ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    if rival:
        grid[-1].axvline(0.5, color="0.6", linestyle="--")
        grid[-1].set_xlim(-0.02, 1.02)
    return grid[0].figure


def calibration(fit: Any, *, ax: Any = None) -> Figure:
    """Draw how often a reward model's favourite was chosen, against how sure it was.

    Args:
        fit: What `preferences.fit_reward_model` returned.
        ax: The Matplotlib axes to draw on. By default, new ones.

    Returns:
        The Matplotlib figure.
    """
    ax, chosen = axes(ax), np.asarray(fit.probabilities)
    confidence, right = np.maximum(chosen, 1 - chosen), (np.sign(chosen - 0.5) + 1) / 2
    bins = np.array_split(np.argsort(confidence), int(np.clip(len(chosen) // 25, 1, 10)))
    sure, share = (np.array([x[rows].mean() for rows in bins]) for x in (confidence, right))
    error = 1.96 * np.sqrt(sure * (1 - sure) / [len(rows) for rows in bins])
    ax.plot([0.5, 1], [0.5, 1], "--", color="0.6", label="perfect calibration")
    rows = "held-out" if fit.held_out_count else "fitted"
    ax.errorbar(
        sure, share, error, fmt="o-", capsize=3, label=f"{len(chosen):,} {rows} comparisons"
    )
    ax.set(xlabel="predicted probability of the favourite", ylabel="share in which it was chosen")
    legend(ax)
    return ax.figure


def reward_against_kl(measures: Sequence[Mapping[str, float]], *, ax: Any = None) -> Figure:
    """Draw the learned and the true reward against the KL from the reference policy.

    Args:
        measures: What `preferences.measure_policy` returned for each of several policies.
        ax: The Matplotlib axes to draw on. By default, new ones.

    Returns:
        The Matplotlib figure.
    """
    ax, points = axes(ax), sorted(measures, key=lambda point: point["kl"])
    for name in ("learned_reward", "true_reward"):
        ax.plot(
            [p["kl"] for p in points], [p[name] for p in points], "o-", label=name.replace("_", " ")
        )
    ax.set(xlabel="KL from the reference policy (nats)", ylabel="gain over the reference")
    legend(ax)
    return ax.figure
