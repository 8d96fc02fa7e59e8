"""What a user sees during training: the progress bar, and the rows that a callback is given."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxrl_course.backends.hardware import describe_devices
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.outcome import Outcome, log_arrays
from jaxrl_course.experiment.stopping import Stop
from jaxrl_course.rollout.lanes import RETURN


class Reporter:
    def __init__(
        self,
        experiment: Experiment,
        callback: Callable[[Any], None] | None,
        stop: Stop,
        shown: bool,
    ) -> None:
        self.experiment, self.callback, self.stop = experiment, callback, stop
        self.reached = np.zeros(experiment.size, np.int64)  # so that nothing is reported twice
        if shown:
            runs = f"{experiment.size:,} run{'s' * (experiment.size > 1)}"
            what = f"{type(experiment.agent).__name__} on {experiment.task.name}"
            print(f"{what}: {runs}, using {describe_devices()}", file=sys.stderr)
        total = sum(self._steps(x, experiment.budget(x[0]).iterations) for x in experiment.groups)
        self.bar = tqdm(total=total, unit="step", unit_scale=True, disable=not shown)

    def move_to(self, runs: Sequence[int], done: int) -> int:
        """Move the bar. Returns the iteration that these runs had reached before."""
        start = int(self.reached[runs[0]])
        if done > start:
            self.reached[runs] = done
            self.bar.update(self._steps(runs, done - start))
        return start

    def report(self, runs: Sequence[int], log: loop.Log, done: int) -> None:
        """Move the bar, and give the callback the windows that are newly complete."""
        budget = self.experiment.budget(runs[0])
        self.bar.set_postfix_str("", refresh=False)
        if RETURN in log.names:
            column, rows = log.names.index(RETURN), (done - 1) // budget.window + 1
            seen = np.flatnonzero(log.count[:, :rows, column].any(0))
            if len(seen):
                latest = log.mean[:, seen[-1], column][log.count[:, seen[-1], column] > 0]
                self.bar.set_postfix_str(f"return {np.median(latest):.4g}", refresh=False)
        start = self.move_to(runs, done)
        rows = slice(
            start // budget.window, None if done == budget.iterations else done // budget.window
        )
        if self.callback and start < done and rows.start != rows.stop:
            table = Outcome(self.experiment, runs, done, log_arrays(log)).curves(rows)
            before = self.stop.reason
            with self.stop.holding_errors():
                self.callback(table)
            if self.stop.reason is not before:  # It asked to stop, so it is not called again.
                self.callback = None

    def _steps(self, runs: Sequence[int], iterations: int) -> int:
        return len(runs) * iterations * self.experiment.steps_per_iteration(runs[0])
