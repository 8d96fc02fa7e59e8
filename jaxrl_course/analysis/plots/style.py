"""What all the pictures share."""

import re
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from jaxrl_course.analysis import stats
from jaxrl_course.analysis.named_results import by_name

MOST_COLOURS, _HIGHLIGHTED = 10, 5


def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4.0), **options: Any
) -> Any:
    """A flat list of new axes, each of `size` inches."""
    size = (size[0] * columns, size[1] * rows)
    _, grid = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    return [tidy(ax) for ax in grid.flat]


def tidy(ax: Any) -> Any:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)
    return ax


def axes(ax: Any) -> Any:
    return panels()[0] if ax is None else ax


def plain(text: Any) -> str:
    """A user's text, which Matplotlib must not read as mathematics or as a hidden label."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def short(value: Any) -> str:
    """A setting's value, with no float noise such as 0.30000000000000004."""
    return str(float(f"{value:.6g}")) if isinstance(value, float) else str(value)


class Series(NamedTuple):
    """The runs of one sweep setting, and how to draw their line."""

    result: Any
    runs: range
    style: dict[str, Any]

    def band(self, line: Any) -> dict[str, Any]:
        """How to draw the band around `line`. Lines in the background have none."""
        return {"color": line.get_color(), "alpha": 0.2 * ("color" not in self.style), "lw": 0}


def series(results: Any) -> list[Series]:
    """Each sweep setting of one or several results. Of many, all but the best few are grey."""
    found = []
    for name, result in by_name(results, alone="").items():
        for label, runs in result.runs_by_setting(str(name)).items():
            label = re.sub(r"(?<==)-?\d+\.\d{7,}(e-?\d+)?", lambda x: short(float(x[0])), label)
            diverged = int(np.sum(result.diverged[runs]))
            note = f" ({diverged} of {len(runs)} diverged)" if diverged else ""
            found.append(Series(result, runs, {"label": plain(label + note).rstrip()}))
    if len(found) > MOST_COLOURS:
        scores = np.array([stats.iqm(x.result.returns[x.runs]).value for x in found])
        others = np.argsort(-scores, kind="stable")[_HIGHLIGHTED:]
        for place in others:
            label = f"{len(others)} others" if place == others.max() else None
            found[place].style.update(label=label, color="0.8", linewidth=0.6, zorder=0.9)
    return found


def legend(ax: Any, place: str | None = None) -> None:
    if ax.get_legend_handles_labels()[1]:
        crowded = sum(line.get_linestyle() != "--" for line in ax.lines) > MOST_COLOURS
        place = place or ("lower right" if crowded else "best")
        ax.legend(frameon=crowded, fontsize="small", loc=place)
