"""Pictures. Each function returns a Matplotlib figure, and most draw on `ax` if it is given."""

from jaxrl_course.analysis.plots.animation import render
from jaxrl_course.analysis.plots.curves import diagnostics, learning_curves
from jaxrl_course.analysis.plots.grids import gridworld
from jaxrl_course.analysis.plots.scores import (
    calibration,
    performance_profiles,
    reward_against_kl,
    sweep_heatmap,
)
from jaxrl_course.analysis.plots.workers import timelines, utilization

__all__ = [
    "calibration",
    "diagnostics",
    "gridworld",
    "learning_curves",
    "performance_profiles",
    "render",
    "reward_against_kl",
    "sweep_heatmap",
    "timelines",
    "utilization",
]
