"""Callbacks for `run`."""

import os
from collections.abc import Callable
from typing import Any

from jaxrl_course.errors import InputError


def tensorboard(directory: str | os.PathLike[str]) -> Callable[[Any], None]:
    """A callback that writes each run's metrics for TensorBoard, under the tag `metric/run-N`."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError(
            "TensorBoard logging needs the extra: pip install '.[tensorboard]'."
        ) from error

    def write(rows: Any) -> None:
        metrics = rows.columns[list(rows.columns).index("step") + 1 :]
        # A file's name holds only the second it was made, so each needs its own suffix.
        suffix = f".{rows['run'].iloc[0]}.{rows['step'].iloc[0]}"
        with SummaryWriter(os.fspath(directory), filename_suffix=suffix) as writer:
            for name in metrics:
                for run, step, value in (
                    rows[["run", "step", name]].dropna().itertuples(index=False)
                ):
                    writer.add_scalar(f"{name}/run-{run}", value, step)

    return write
