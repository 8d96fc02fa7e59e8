"""Callbacks for `run`."""

import functools
import os
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from jaxrl_course.core.errors import InputError


def tensorboard(directory: str | os.PathLike[str]) -> Callable[[Any], None]:
    """A callback that writes each run's metrics for TensorBoard, under the tag `metric/run-N`.

    All that one callback writes goes into one event file.
    """
    try:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event  # pyright: ignore
        from tensorboardX.record_writer import directory_check
        from tensorboardX.summary import scalar
    except ImportError as error:
        raise InputError(
            "TensorBoard logging needs the extra: pip install '.[tensorboard]'."
        ) from error

    # Unlike SummaryWriter this has no thread, so all is on disk when the callback returns.
    @functools.cache
    def writer() -> Any:
        directory_check(os.fspath(directory))
        # A file's name holds only the second it was made, so each needs its own suffix.
        events = EventsWriter(os.path.join(directory, "events"), f".{uuid.uuid4().hex[:8]}")
        weakref.finalize(write, events.close)
        return events

    def write(rows: Any) -> None:
        for name in rows.columns[list(rows.columns).index("step") + 1 :]:
            for run, step, value in rows[["run", "step", name]].dropna().itertuples(index=False):
                summary = scalar(f"{name}/run-{run}", value)
                writer().write_event(Event(wall_time=time.time(), step=step, summary=summary))
        writer().flush()

    return write
