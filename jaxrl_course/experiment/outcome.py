"""What a wave of runs has reached, held on the host as named arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_course.agents.agent import State, without_bulk
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Tree
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.sizes import state_shapes
from jaxrl_course.storage import checkpoint
from jaxrl_course.storage.checkpoint import Arrays

LOG_MEAN, LOG_COUNT, EVALUATION = "log.mean.", "log.count.", "evaluation."


def log_arrays(log: loop.Log) -> Arrays:
    """A log on the host, with an array for each metric so that stored logs name themselves."""
    arrays = {"log.diverged_at": np.asarray(log.diverged_at)}
    for prefix, table in ((LOG_MEAN, log.mean), (LOG_COUNT, log.count)):
        arrays |= {prefix + name: np.asarray(table)[..., i] for i, name in enumerate(log.names)}
    return arrays


@dataclasses.dataclass
class Outcome:
    """The first axis of every array is over `runs`. The replay buffer is not among them."""

    experiment: Experiment
    runs: Sequence[int]
    iteration: int
    arrays: Arrays

    def named(self, prefix: str) -> Arrays:
        return {k.removeprefix(prefix): x for k, x in self.arrays.items() if k.startswith(prefix)}

    def part(self, runs: Sequence[int]) -> "Outcome":
        """For some of the runs, which lie together."""
        first = list(self.runs).index(runs[0])
        arrays = {name: x[first : first + len(runs)] for name, x in self.arrays.items()}
        return Outcome(self.experiment, runs, self.iteration, arrays)

    @property
    def finished(self) -> bool:
        return self.iteration == self.experiment.budget(self.runs[0]).iterations

    @property
    def steps(self) -> np.ndarray:
        nominal = self.iteration * self.experiment.steps_per_iteration(self.runs[0])
        return nominal + self.arrays.get("state.surplus", np.zeros(len(self.runs))).astype(np.int64)

    @property
    def diverged_at(self) -> np.ndarray:
        """The step by which each run had a value that is not finite, or NaN."""
        iteration = self.arrays["log.diverged_at"].astype(np.int64)
        last = [*self.named("state.params").values(), *self.named(EVALUATION).values()]
        finite = [np.isfinite(x).reshape(len(x), -1).all(1) for x in last]
        at_end = np.where(np.all(finite, axis=0), np.nan, self.steps)
        step = (iteration + 1) * self.experiment.steps_per_iteration(self.runs[0])
        return np.where(iteration >= 0, step, at_end)

    def overall(self, metric: str) -> np.ndarray:
        """Each run's mean of a metric over all of its training, or NaN."""
        blank = np.zeros((len(self.runs), 1))
        mean, count = (self.arrays.get(x + metric, blank) for x in (LOG_MEAN, LOG_COUNT))
        return (mean * count).sum(1) / np.where(count.any(1), count.sum(1), np.nan)

    def labels(self) -> dict[str, Any]:
        """The columns that say which run is which."""
        experiment = self.experiment
        swept = {k: [experiment.label(run)[k] for run in self.runs] for k in experiment.swept}
        return {"run": self.runs, "seed": [experiment.seed(run) for run in self.runs], **swept}

    def curves(self, rows: slice = slice(None)) -> Any:
        """A table with one row for each run and logging window."""
        import pandas as pd

        ends = self.experiment.budget(self.runs[0]).row_ends(self.iteration)
        chosen = np.arange(len(ends))[rows]
        table = pd.DataFrame(self.labels())
        table = table.iloc[np.repeat(np.arange(len(table)), len(chosen))].reset_index(drop=True)
        per_iteration = self.experiment.steps_per_iteration(self.runs[0])
        table["step"] = np.tile(ends[chosen] * per_iteration, len(self.runs))
        for name, mean in sorted(self.named(LOG_MEAN).items()):
            seen = self.arrays[LOG_COUNT + name][:, chosen] > 0
            column = f"metric.{name}" if name in table else name  # A swept setting keeps its name.
            table[column] = np.where(seen, mean[:, chosen], np.nan).ravel()
        return table

    def log(self, names: tuple[str, ...]) -> loop.Log:
        """The inverse of `log_arrays`. A metric that was not stored starts empty."""
        blank = np.zeros((len(self.runs), self.experiment.log_points), np.float32)
        mean, count = (
            np.stack([self.arrays.get(prefix + name, blank) for name in names], -1)
            for prefix in (LOG_MEAN, LOG_COUNT)
        )
        log = {"mean": mean, "count": count, "diverged_at": self.arrays["log.diverged_at"]}
        return loop.Log(names=names, **log)  # pyright: ignore[reportArgumentType]

    def state(self, position: int) -> State:
        """One run's state, without its replay buffer."""
        fields = {name: self._field(name, position) for name in self._template._fields}
        return self._template._replace(**fields)

    def acting_state(self, position: int) -> State:
        """What a policy is built from. Only the parameters and the normaliser have to fit.

        Any other field that does not fit is None. The rest are kept for users' own agents.
        """
        fields = dict.fromkeys(self._template._fields)
        for name in fields:
            try:
                fields[name] = self._field(name, position)
            except InputError:
                if name in ("params", "normalizer"):
                    raise
        return self._template._replace(**fields)

    def _field(self, name: str, position: int) -> Tree:
        stored = checkpoint.under(name, self.named("state."))
        own = {path: x[position] for path, x in stored.items()}
        restored = checkpoint.unflatten(own, {name: getattr(self._template, name)})[name]
        return jax.device_put(restored)

    @functools.cached_property
    def _template(self) -> Tree:
        _, agent, task = self.experiment.variant(self.runs[0])
        state = state_shapes(agent, task)
        return without_bulk(state)
