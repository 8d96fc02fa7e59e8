"""What all the pictures share."""

from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np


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


def series(results: Any) -> Iterator[tuple[str, Any, range]]:
    """A label, a result and its runs, for each sweep setting of one or several results."""
    for name, result in (results if isinstance(results, Mapping) else {"": results}).items():
        for label, runs in result.runs_by_setting(str(name)).items():
            diverged = int(np.sum(result.diverged[runs]))
            note = f" ({diverged} of {len(runs)} diverged)" if diverged else ""
            yield plain(label + note).rstrip(), result, runs


def legend(ax: Any) -> None:
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False, fontsize="small")
