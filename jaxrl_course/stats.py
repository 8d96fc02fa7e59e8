"""Statistics over runs, after Agarwal et al. (2021).

Scores are one list of runs, or a list of such lists, one for each task. Resampling keeps the
tasks apart. NaN marks a diverged run: it is counted, and ranks below every other.
"""

from jaxrl_course.analysis.stats import (
    Estimate,
    iqm,
    mean,
    performance_profile,
    probability_of_improvement,
)

__all__ = ["Estimate", "iqm", "mean", "performance_profile", "probability_of_improvement"]
