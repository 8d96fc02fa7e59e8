"""What happens between chunks of training: evaluations, the bar, the callback and checkpoints.

Each is a `Hook` of `trainer.train_batch`. A hook sees the batch, and knows of no other hook.
"""

import dataclasses
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrl_course.backends.hardware import describe_devices
from jaxrl_course.backends.hosts import agree, to_host
from jaxrl_course.compiled import loop
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.stopping import Stop
from jaxrl_course.core.types import Arrays
from jaxrl_course.experiment import manifest
from jaxrl_course.experiment import snapshot as keys
from jaxrl_course.experiment.batch import Batch
from jaxrl_course.experiment.result import Result
from jaxrl_course.experiment.snapshot import Snapshot
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.language.conversation import in_brief
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import RETURN
from jaxrl_course.storage.folder import EVALUATIONS, METRICS, RUNS, Folder

_SECONDS_BETWEEN_SAMPLES = 15


class Hook:
    """The moments at which a hook is called, in their order. Each does nothing by default."""

    def on_load(self, saved: Snapshot) -> None:
        """Earlier training of a batch has been found. The batch may need no more."""

    def on_compile(self) -> None:
        """The batch's program is about to be compiled, which may take seconds."""

    def on_start(self, batch: Batch) -> None:
        """The batch is on the devices, new or restored."""

    def next_due(self, batch: Batch) -> int:
        """The iteration that the next chunk must not pass."""
        return batch.budget.iterations

    def after_chunk(self, batch: Batch) -> None:
        """A chunk has been trained. This is the time to read the batch."""

    def report(self) -> None:
        """Do what needs no state. On an accelerator, the next chunk is training meanwhile."""

    def on_end(self, batch: Batch, last: Snapshot) -> None:
        """The batch has finished, paused, been stopped or failed, and `last` is where it was."""


class ChunkTimer(Hook):
    """Sizes the chunks so that each takes about `aim` seconds, and adds up their time."""

    def __init__(self, aim: float, seconds: dict[str, float]) -> None:
        self._aim, self._seconds = aim, seconds
        self._sizes: dict[int, int] = {}  # iterations in a chunk, for each group of like runs

    def on_start(self, batch: Batch) -> None:
        self._group, self._reached = batch.experiment.group_of[batch.runs[0]], batch.iteration
        self._seconds["train_seconds"] += batch.seconds

    def next_due(self, batch: Batch) -> int:
        return batch.iteration + self._sizes.get(self._group, 1)

    def after_chunk(self, batch: Batch) -> None:
        trained = batch.iteration - self._reached
        size = np.clip(trained * self._aim / batch.seconds, 1, min(32 * trained, 2**30))
        (self._sizes[self._group],) = agree(int(size))
        self._reached = batch.iteration
        self._seconds["train_seconds"] += batch.seconds


class Evaluator(Hook):
    """Scores the policies at even intervals of training, and keeps each run's best."""

    def __init__(self, count: int) -> None:
        self._count = count

    def on_start(self, batch: Batch) -> None:
        self._checked = _last_evaluated(batch)
        self.after_chunk(batch)  # A run may have stopped just before an evaluation.

    def next_due(self, batch: Batch) -> int:
        total = batch.budget.iterations
        intervals = min(self._count, total) or 1
        return -(-(self._checked * intervals // total + 1) * total // intervals)

    def after_chunk(self, batch: Batch) -> None:
        if self._count and self.next_due(batch) <= batch.iteration:
            at_the_end = batch.iteration == batch.budget.iterations
            scores = batch.evaluate(loop.FINAL if at_the_end else loop.DURING_TRAINING)
            batch.evaluations = batch.evaluations | _history(batch, scores) | _best(batch, scores)
        self._checked = batch.iteration


def final_scores(batch: Batch) -> Arrays:
    """The scores of the last policies, and of the best on episodes that did not choose them."""
    if not batch.experiment.eval_episodes:
        return {}
    held = batch.evaluations
    if _last_evaluated(batch) == batch.iteration == batch.budget.iterations:  # That was this one.
        found = {keys.EVALUATION: {k: x[:, -1] for k, x in keys.named(keys.SCORES, held).items()}}
    else:
        found = {keys.EVALUATION: batch.evaluate(loop.FINAL)}
    if keys.BEST_AT in held:
        best = {name: held[keys.BEST + name] for name in batch.policy_arrays()}
        found[keys.BEST + keys.EVALUATION] = batch.evaluate(loop.FOR_THE_BEST, best)
    return {prefix + name: x for prefix, scores in found.items() for name, x in scores.items()}


def _last_evaluated(batch: Batch) -> int:
    return int(batch.evaluations.get(keys.EVALUATED_AT, [[0]])[0][-1])


def _history(batch: Batch, scores: Arrays) -> Arrays:
    """The scores so far, with these as the last column. A resume may replace one."""
    held, now = batch.evaluations, np.full(len(batch.runs), batch.iteration, np.int32)
    columns = {keys.EVALUATED_AT: now} | {keys.SCORES + name: x for name, x in scores.items()}
    earlier = held.get(keys.EVALUATED_AT, np.zeros((1, 0)))[0] < batch.iteration
    return {
        name: np.column_stack([held[name][:, earlier], x]) if name in held else x[:, None]
        for name, x in columns.items()
    }


def _best(batch: Batch, scores: Arrays) -> Arrays:
    """Each run's best policy, now that the latest has these scores. The latest wins a tie."""
    held, count = batch.evaluations, len(batch.runs)
    score = np.where(np.isfinite(scores[RETURN]), scores[RETURN], -np.inf)
    better = score >= held.get(keys.BEST_SO_FAR, -np.inf)
    if not better.any():
        return {}
    latest: Arrays = {
        keys.BEST + name: x for name, x in to_host(batch.policy_arrays(), count).items()
    }
    latest |= {keys.BEST_AT: np.full(count, batch.iteration, np.int32), keys.BEST_SO_FAR: score}
    return {
        name: np.where(better.reshape(-1, *[1] * (x.ndim - 1)), x, held.get(name, latest[name]))
        for name, x in latest.items()
    }


class _Reporter(Hook):
    """Remembers how far each run has been reported, so that nothing is reported twice."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._reported = experiment, np.zeros(experiment.size, np.int64)

    def on_load(self, saved: Snapshot) -> None:
        self._move_to(saved.runs, saved.iteration)

    def _move_to(self, runs: Sequence[int], iteration: int) -> int:
        """Returns the iteration that these runs had been reported to before."""
        before = int(self._reported[runs[0]])
        self._reported[runs] = max(before, iteration)
        return before


class ProgressBar(_Reporter):
    """Shows the devices, the steps of all runs, the median of the latest returns, and samples."""

    def __init__(self, experiment: Experiment, shown: bool) -> None:
        super().__init__(experiment)
        if shown:
            runs = f"{experiment.size:,} run{'s' * (experiment.size > 1)}"
            what = f"{type(experiment.agent).__name__} on {experiment.task.name}"
            print(f"{what}: {runs}, using {describe_devices()}", file=sys.stderr)
        total = sum(self._steps(x, experiment.budget(x[0]).iterations) for x in experiment.groups)
        self.bar = tqdm(total=total, unit="step", unit_scale=True, disable=not shown)
        self._next_sample = 0.0 if shown else math.inf

    def on_compile(self) -> None:
        self.bar.set_postfix_str("compiling")

    def after_chunk(self, batch: Batch) -> None:
        log, text = batch.log, ""
        if RETURN in log.names:
            mean, count = (x[..., log.names.index(RETURN)] for x in (log.mean, log.count))
            for row in np.flatnonzero(count.any(0))[-1:]:
                text = f"return {np.median(mean[count[:, row] > 0, row]):.4g}"
        self.bar.set_postfix_str(text, refresh=False)
        self._move_to(batch.runs, batch.iteration)
        if batch.samples and time.perf_counter() >= self._next_sample:
            self._next_sample = time.perf_counter() + _SECONDS_BETWEEN_SAMPLES
            self.bar.write("\n\n".join(map(in_brief, batch.samples)), sys.stderr)

    def _move_to(self, runs: Sequence[int], iteration: int) -> int:
        before = super()._move_to(runs, iteration)
        self.bar.update(self._steps(runs, max(0, iteration - before)))
        return before

    def _steps(self, runs: Sequence[int], iterations: int) -> int:
        return len(runs) * iterations * self._experiment.steps_per_iteration(runs[0])


class UserCallback(_Reporter):
    """Gives a user's callback, such as a logger, the new rows of the curves and the evaluations."""

    def __init__(self, experiment: Experiment, callback: Callable[[Any], None], stop: Stop) -> None:
        super().__init__(experiment)
        self._callback, self._stop, self._failed = callback, stop, False
        self._pending: list[tuple[Batch, Snapshot, dict[str, Any]]] = []

    def after_chunk(self, batch: Batch) -> None:
        arrays = keys.log_arrays(batch.log) | batch.evaluations
        # After an evaluation the callback may want to stop, so then training waits for it.
        later = batch.works_ahead and _last_evaluated(batch) < batch.iteration
        # The next chunk overwrites the policies.
        policies = jax.device_put(batch.policy_arrays(), may_alias=False) if later else {}
        now = Snapshot(self._experiment, batch.runs, batch.iteration, arrays)
        self._pending.append((batch, now, policies))
        if not later:
            self.report()

    def report(self) -> None:
        while self._pending:
            batch, now, policies = self._pending.pop()
            before, window = self._move_to(now.runs, now.iteration), batch.budget.window
            end = None if now.iteration == batch.budget.iterations else now.iteration // window
            is_new = before // window != end or _last_evaluated(batch) == now.iteration
            if before < now.iteration and is_new and not self._failed:
                self._call(batch, now, policies, slice(before // window, end), before)

    def _call(
        self, batch: Batch, now: Snapshot, policies: dict[str, Any], rows: slice, before: int
    ) -> None:
        from jaxrl_course.experiment.callbacks import Progress  # It imports pandas.

        @functools.cache
        def result() -> Result:
            arrays = now.arrays | to_host(policies or batch.policy_arrays(), len(now.runs))
            return Result(self._experiment, [dataclasses.replace(now, arrays=arrays)], "", 0.0, 0.0)

        def policy(run: int, best: bool) -> Policy:
            if run not in now.runs:
                message = f"Run {run} is not training now. The column `run` has those that are."
                raise InputError(message)
            return result().policy(run, best=best)

        def stop() -> None:
            batch.stopped_early = True

        progress, reason = Progress(now.curves(rows)), self._stop.reason
        with (
            progress._live(now.evaluations(after=before), policy, stop),
            self._stop.holding_errors(),
        ):
            self._callback(progress)
        self._failed = self._stop.reason is not reason  # If it raised, it is not called again.


class Checkpointer(Hook):
    """Keeps each run's latest snapshot and, with a folder, saves one every `interval` seconds.

    One checkpoint at a time is written, in a thread. Nothing else touches the folder then.
    """

    def __init__(
        self, experiment: Experiment, folder: Folder | None, interval: float, seconds: Any
    ) -> None:
        self._experiment, self._folder, self._interval = experiment, folder, interval
        self._seconds, self._latest = seconds, dict[int, Snapshot]()  # by run
        earlier = folder.manifest.get("duration_seconds", 0.0) if folder else 0.0
        self._saved_at = self._published_at = time.perf_counter()
        self._started = self._saved_at - earlier
        self._writing: Future[None] | None = None

    def __enter__(self) -> None:
        self._writer = ThreadPoolExecutor(1)

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()

    def load(self, number: int, runs: Sequence[int]) -> Snapshot | None:
        """What a batch can go on from: its checkpoint, or else where its runs were paused."""
        self.wait()
        if self._folder:
            return manifest.read_snapshot(self._folder, number, self._experiment, with_replay=True)
        held, end = [self._latest.get(run) for run in runs], self._experiment.budget(runs[0])
        paused = all(x and (x.replay is not None or x.iteration == end.iterations) for x in held)
        return Snapshot.of_runs(runs, self._latest, with_replay=True) if paused else None

    def on_load(self, saved: Snapshot) -> None:
        self._keep(saved)

    def after_chunk(self, batch: Batch) -> None:
        if not self._folder:
            return
        # The interval begins when the last checkpoint is whole. With none, every chunk gets one.
        busy = bool(self._interval and self._writing and not self._writing.done())
        if not busy:
            self.wait()
        due = not busy and time.perf_counter() - self._saved_at >= self._interval
        if agree(due)[0] and batch.iteration < batch.budget.iterations:
            self.wait()
            self._keep(snapshot := batch.snapshot(with_replay=True, training_goes_on=True))
            self._writing = self._writer.submit(self._save, self._folder, batch.number, snapshot)

    def on_end(self, batch: Batch, last: Snapshot) -> None:
        self._keep(last)
        if self._folder:
            self.wait()
            self._save(self._folder, batch.number, last)

    def wait(self) -> None:
        """Wait until the checkpoint that is being written is whole, and raise its error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def result(self) -> Result:
        """The runs so far."""
        latest = dict(self._latest)
        groups = itertools.groupby(sorted(latest), lambda run: id(latest[run]))
        snapshots = [Snapshot.of_runs(list(runs), latest, with_replay=False) for _, runs in groups]
        result = Result(self._experiment, snapshots, jax.default_backend(), **self._seconds)
        result._directory = self._folder and self._folder.path
        return result

    def publish(self, status: str) -> Result:
        """The runs so far. With a folder, its tables and its manifest are brought up to date."""
        result = self.result()
        if folder := self._folder:
            if self._latest:
                folder.write_table(METRICS, result.curves)
                folder.write_table(RUNS, result.runs)
                if self._experiment.evaluations:
                    folder.write_table(EVALUATIONS, result.evaluations)
            self._write_status(folder, status)
            self._published_at = time.perf_counter()
        return result

    def _keep(self, snapshot: Snapshot) -> None:
        """A folder has the replay buffers, so the host need not hold them too."""
        kept = dataclasses.replace(snapshot, replay=None) if self._folder else snapshot
        self._latest |= dict.fromkeys(snapshot.runs, kept)

    def _save(self, folder: Folder, number: int, snapshot: Snapshot) -> None:
        replay, snapshot.replay = snapshot.replay or {}, None
        if any(isinstance(x, jax.Array) for x in replay.values()):  # This frees the devices' copy.
            replay = to_host(replay, len(snapshot.runs))
        self._write_status(folder, "running")  # First, so that no checkpoint lacks its times.
        folder.save(number, snapshot.iteration, snapshot.arrays, replay)
        if time.perf_counter() - self._published_at >= self._interval:
            self.publish("running")
        self._saved_at = time.perf_counter()

    def _write_status(self, folder: Folder, status: str) -> None:
        duration = time.perf_counter() - self._started
        folder.update(status=status, duration_seconds=duration, **self._seconds)
