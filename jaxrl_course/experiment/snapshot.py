"""A batch of runs at one iteration, held on the host as named arrays. A checkpoint stores one."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_course.agents.agent import State, without_bulk
from jaxrl_course.compiled import loop
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Arrays, Tree
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.envs.success import SUCCESS_RATE
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.rollout.envs import RETURN
from jaxrl_course.rollout.stream import OUTSIDE
from jaxrl_course.storage import checkpoint

LOG_MEAN, LOG_COUNT, EVALUATION = "log.mean.", "log.count.", "evaluation."
BUDGET = "budget_steps"  # the experiment's steps when this was reached
# Evaluations during training have a column each.
EVALUATED_AT, SCORES = "evaluations.iteration", "evaluations.mean."
# Under BEST are also the best policy's "state." and its EVALUATION.
BEST, BEST_AT, BEST_SO_FAR = "best.", "best.iteration", "best.chosen_by"
_NO_BEST = "Train with evaluations=N, or --evaluations N."


def named(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names begin with `prefix`, without it."""
    return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}


def log_arrays(log: loop.Log) -> Arrays:
    """A log on the host, with an array for each metric so that stored logs name themselves."""
    arrays = {"log.diverged_at": np.asarray(log.diverged_at)}
    for prefix, table in ((LOG_MEAN, log.mean), (LOG_COUNT, log.count)):
        arrays |= {prefix + name: np.asarray(table)[..., i] for i, name in enumerate(log.names)}
    return arrays


@dataclasses.dataclass
class Snapshot:
    """The state, the log and the evaluations of `runs`, which are the first axis of every array."""

    experiment: Experiment
    runs: Sequence[int]
    iteration: int
    arrays: Arrays
    replay: dict[str, Any] | None = None  # the buffers, which only training needs; None if left out

    def named(self, prefix: str) -> Arrays:
        """A simulator on the host always has a success rate, which is left out while undefined."""
        found = named(prefix, self.arrays)
        if SUCCESS_RATE in found and isinstance(self.experiment.task, HostTask):
            rates = [self.arrays.get(x + SUCCESS_RATE, np.nan) for x in (EVALUATION, SCORES)]
            logged = np.any(self.arrays.get(LOG_COUNT + SUCCESS_RATE, 0))
            if not logged and all(np.isnan(x).all() for x in rates):
                del found[SUCCESS_RATE]
        return found

    @staticmethod
    def of_runs(
        runs: Sequence[int], held_in: Mapping[int, "Snapshot"], with_replay: bool
    ) -> "Snapshot":
        """One snapshot of these runs, cut and joined from those that hold them at one iteration."""
        first = held_in[runs[0]]
        if list(first.runs) == list(runs):
            return first
        parts = []
        for _, own in itertools.groupby(runs, lambda run: id(held_in[run])):
            whole = held_in[(own := list(own))[0]]
            places = np.flatnonzero(np.isin(whole.runs, own))
            parts.append(take((whole.arrays, whole.replay if with_replay else None), places))
        arrays, replay = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        return Snapshot(first.experiment, runs, first.iteration, arrays, replay)

    def evaluation_history(self) -> Arrays:
        """The evaluations during training, and the policies that they chose."""
        kept = (EVALUATED_AT, SCORES, BEST_AT, BEST_SO_FAR, BEST + "state.")
        return {name: x for name, x in self.arrays.items() if name.startswith(kept)}

    def best(self) -> "Snapshot":
        """With each run's best policy in place of its last."""
        if BEST_AT not in self.arrays:
            advice = "None has been made yet." if self.experiment.evaluations else _NO_BEST
            raise InputError(f"The best policy is chosen by evaluations during training. {advice}")
        return dataclasses.replace(self, arrays=self.arrays | self.named(BEST))

    def best_step(self) -> np.ndarray:
        """When each run's best policy was found, or NaN."""
        iteration = self.arrays.get(BEST_AT, np.full(len(self.runs), np.nan)).astype(float)
        return iteration * self.experiment.steps_per_iteration(self.runs[0])

    @property
    def finished(self) -> bool:
        ended = self.iteration == self.experiment.budget(self.runs[0]).iterations
        scored = EVALUATION + RETURN in self.arrays or not self.experiment.eval_episodes
        return ended and scored and not self.cut_short

    @property
    def budget_steps(self) -> int:
        return int(self.arrays[BUDGET][0])

    @property
    def cut_short(self) -> bool:
        """Whether an earlier, smaller budget may have ended part way through the last iteration."""
        experiment, steps = self.experiment, self.budget_steps
        extended = experiment.agent._plays_episodes and steps < experiment.steps
        return extended and self.iteration == experiment.budget(self.runs[0], steps).iterations

    @property
    def steps(self) -> np.ndarray:
        nominal = self.iteration * self.experiment.steps_per_iteration(self.runs[0])
        return nominal + self.arrays.get("state.surplus", np.zeros(len(self.runs))).astype(np.int64)

    @property
    def diverged_at(self) -> np.ndarray:
        """The step by which each run had diverged, or NaN.

        One has if what it learned, or a return, is not finite. A metric alone may be undefined,
        so it only says when.
        """
        iteration = self.arrays["log.diverged_at"].astype(np.int64)

        def in_any(fault: Any, *paths: str) -> np.ndarray:
            arrays = [x for path in paths for x in checkpoint.under(path, self.arrays).values()]
            return np.any([fault(x).reshape(len(x), -1).any(1) for x in arrays], axis=0)

        returns = LOG_MEAN + RETURN, EVALUATION + RETURN
        diverged = in_any(lambda x: ~np.isfinite(x), "state.params", *returns)
        diverged = diverged | (iteration >= 0) & in_any(np.isnan, "state.extra", "state.normalizer")
        step = (iteration + 1) * self.experiment.steps_per_iteration(self.runs[0])
        return np.where(diverged, np.where(iteration >= 0, step, self.steps), np.nan)

    def with_todays_windows(self) -> "Snapshot":
        """The log has a fixed number of rows, so a run that is given more steps merges them."""
        budget, run = self.experiment.budget, self.runs[0]
        merged = budget(run).window // budget(run, self.budget_steps).window
        if merged == 1:
            return self

        def summed(rows: np.ndarray) -> np.ndarray:
            sums = np.add.reduceat(rows, np.arange(0, rows.shape[1], merged), axis=1)
            return np.pad(sums, [(0, 0), (0, rows.shape[1] - sums.shape[1])])

        arrays = dict(self.arrays)
        for name, mean in self.named(LOG_MEAN).items():
            count = arrays[LOG_COUNT + name].astype(np.float64)
            total, count = summed(mean * count), summed(count)
            arrays[LOG_MEAN + name] = (total / np.maximum(count, 1)).astype(mean.dtype)
            arrays[LOG_COUNT + name] = count.astype(mean.dtype)
        return dataclasses.replace(self, arrays=arrays)

    def overall(self, metric: str) -> np.ndarray:
        """Each run's mean of a metric over all of its training, or NaN."""
        blank = np.zeros((len(self.runs), 1))
        mean, count = (self.arrays.get(x + metric, blank) for x in (LOG_MEAN, LOG_COUNT))
        return (mean * count).sum(1) / np.where(count.any(1), count.sum(1), np.nan)

    def curves(self, rows: slice = slice(None)) -> Any:
        """A table with one row for each run and logging window."""
        ends = self.experiment.budget(self.runs[0]).row_ends(self.iteration)
        chosen = np.arange(len(ends))[rows]
        means = {
            name: np.where(self.arrays[LOG_COUNT + name][:, chosen] > 0, mean[:, chosen], np.nan)
            for name, mean in self.named(LOG_MEAN).items()
            if name != OUTSIDE
        }
        return self._table(ends[chosen], means)

    def evaluations(self, after: int = 0) -> Any:
        """A table with one row for each run and each evaluation later than iteration `after`."""
        ends = self.arrays.get(EVALUATED_AT, np.zeros((1, 0)))[0].astype(np.int64)
        scores = self.named(SCORES) or {RETURN: np.zeros((len(self.runs), 0), np.float32)}
        return self._table(ends[ends > after], {k: x[:, ends > after] for k, x in scores.items()})

    def _table(self, iterations: np.ndarray, metrics: Arrays) -> Any:
        import pandas as pd

        table = pd.DataFrame(self.experiment.columns_of(self.runs))
        table = table.iloc[np.repeat(np.arange(len(table)), len(iterations))].reset_index(drop=True)
        per_iteration = self.experiment.steps_per_iteration(self.runs[0])
        table["step"] = np.tile(iterations * per_iteration, len(self.runs))
        for name, values in sorted(metrics.items()):
            table[self.experiment.column(name)] = values.ravel()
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
        restored = checkpoint.unflatten(own, {name: getattr(self._template, name)}, "lanes")[name]
        return restored if self.experiment.agent._holds_weights else jax.device_put(restored)

    @functools.cached_property
    def _template(self) -> Tree:
        return without_bulk(loop.state_shapes(*self.experiment.variant(self.runs[0])))
