"""The host loop: it calls the compiled program in chunks, and does everything impure between."""

import contextlib
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrl_course.agents.agent import bulk_of, without_bulk
from jaxrl_course.backends.hardware import describe_devices
from jaxrl_course.backends.hosts import agree, to_host
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.layout import Arguments, Layout
from jaxrl_course.experiment.outcome import EVALUATION, Outcome, log_arrays
from jaxrl_course.experiment.program import Program, program_for
from jaxrl_course.experiment.result import Result
from jaxrl_course.experiment.stopping import Stop
from jaxrl_course.experiment.stored import stored_outcome
from jaxrl_course.rollout.lanes import RETURN
from jaxrl_course.storage import checkpoint
from jaxrl_course.storage.folder import METRICS, RUNS, Folder

CHUNK_SECONDS = 1.0
_WHERE_THE_RESULT_IS = (
    "The runs so far are this exception's `result`; in a notebook, `sys.last_value.result`."
)


class Driver:
    """Trains the waves of one experiment, one after another."""

    def __init__(
        self,
        experiment: Experiment,
        waves: Sequence[Sequence[int]],
        folder: Folder | None,
        checkpoint_seconds: float,
        callback: Callable[[Any], None] | None,
        progress: bool,
    ) -> None:
        self.experiment, self.waves, self.folder = experiment, waves, folder
        self.checkpoint_seconds, self.callback = checkpoint_seconds, callback
        self.progress = progress and jax.process_index() == 0
        self.outcomes: dict[int, Outcome] = {}
        earlier = folder.manifest if folder else {}
        self.seconds = {k: earlier.get(k, 0.0) for k in ("compile_seconds", "train_seconds")}
        self.started = time.perf_counter() - earlier.get("duration_seconds", 0.0)
        self.saved_at = self.published_at = time.perf_counter()
        self.stop = Stop()
        self.group_of = {run: i for i, runs in enumerate(experiment.groups) for run in runs}
        self.chunks: dict[int, int] = {}  # the iterations in a chunk, for each group

    def run(self) -> Result:
        experiment = self.experiment
        total = sum(self._work(runs, experiment.budget(runs[0]).iterations) for runs in self.waves)
        if self.progress:
            runs = f"{experiment.size:,} run{'s' * (experiment.size > 1)}"
            what = f"{type(experiment.agent).__name__} on {experiment.task.name}"
            print(f"{what}: {runs}, using {describe_devices()}", file=sys.stderr)
        self.bar = tqdm(total=total, unit="step", unit_scale=True, disable=not self.progress)
        signals = (signal.SIGINT, signal.SIGTERM) if self.folder else ()
        try:
            with self.bar, self.stop.holding(*signals):
                finished = all(self._train_wave(number) for number in range(len(self.waves)))
                result = self._publish("finished" if finished else "interrupted")
            if agree(self.stop.requested)[0]:
                self._raise_stop()
        except BaseException as error:
            if self.outcomes:
                vars(error).setdefault("result", self._result())
                error.add_note(_WHERE_THE_RESULT_IS)
            raise
        return result

    def _train_wave(self, number: int) -> bool:
        """Returns False if it was stopped."""
        experiment, runs = self.experiment, self.waves[number]
        saved = self.folder and stored_outcome(self.folder, number, experiment, with_replay=True)
        done = saved[0].iteration if saved else 0
        self.bar.update(self._work(runs, done))
        if saved:
            self.outcomes[number] = saved[0]
        if done == experiment.budget(runs[0]).iterations:
            return True
        if agree(self.stop.requested)[0]:
            return False

        group = self.group_of[runs[0]]
        widest = max(len(wave) for wave in self.waves if self.group_of[wave[0]] == group)
        layout = Layout.of(experiment, runs[0], widest)
        arguments = layout.arguments(experiment, runs)
        self.bar.set_postfix_str("compiling")
        with self._timed("compile_seconds"):
            program = program_for(experiment, runs[0], layout, arguments)
        if agree(self.stop.requested)[0]:
            return False
        with self._timed("train_seconds"):
            if saved:
                run = layout.fill(self._restore(program, *saved))
            else:
                run = jax.block_until_ready(program.begin(arguments, None))
        del saved
        with self.stop.holding_ctrl_c():
            return self._advance(number, program, arguments, run, done)

    def _advance(
        self, number: int, program: Program, arguments: Arguments, run: loop.Run, done: int
    ) -> bool:
        """Train a wave in chunks from iteration `done`. Returns False if it was stopped."""
        runs = self.waves[number]
        budget, group = self.experiment.budget(runs[0]), self.group_of[runs[0]]
        numbers = loop.Budget(*map(np.int32, budget))
        while done < budget.iterations:
            start, done = done, min(done + self.chunks.get(group, 1), budget.iterations)
            with self._timed("train_seconds"):
                began = time.perf_counter()
                run = program.advance(arguments, run, numbers, np.int32(start), np.int32(done))
                jax.block_until_ready(run.log.mean)
                chunk = self._next_chunk(done - start, time.perf_counter() - began)
                self._report(runs, run.log, start, done)
                self.chunks[group], due, stop = agree(chunk, self._due(), self.stop.requested)
                if (due or stop) and done < budget.iterations:
                    self._keep(number, run, done, {})
                    if stop:
                        return False
        state = without_bulk(run.state)
        scores = program.evaluate(arguments, state) if program.evaluate else {}
        self._keep(number, run, done, scores)
        return True

    def _work(self, runs: Sequence[int], iterations: int) -> int:
        return len(runs) * iterations * self.experiment.steps_per_iteration(runs[0])

    def _next_chunk(self, iterations: int, seconds: float) -> int:
        aim = min(CHUNK_SECONDS, self.checkpoint_seconds) if self.folder else CHUNK_SECONDS
        return int(np.clip(iterations * aim / seconds, 1, min(32 * iterations, 2**30)))

    def _due(self) -> bool:
        return bool(self.folder) and time.perf_counter() - self.saved_at >= self.checkpoint_seconds

    def _restore(self, program: Program, outcome: Outcome, replay: checkpoint.Arrays) -> loop.Run:
        def shape(x: Any) -> Any:
            return jax.ShapeDtypeStruct((len(outcome.runs), *x.shape[1:]), x.dtype)

        template = {"state": jax.tree.map(shape, program.template.state)}
        stored = checkpoint.under("state", outcome.arrays | replay)
        state = checkpoint.unflatten(stored, template)["state"]
        return loop.Run(state, outcome.log(program.template.log.names))

    def _report(self, runs: Sequence[int], log: loop.Log, start: int, done: int) -> None:
        """Move the bar, and give the callback the windows that this chunk completed."""
        log, budget = to_host(log, len(runs)), self.experiment.budget(runs[0])
        self.bar.set_postfix_str("", refresh=False)
        if RETURN in log.names:
            column, rows = log.names.index(RETURN), (done - 1) // budget.window + 1
            seen = np.flatnonzero(log.count[:, :rows, column].any(0))
            if len(seen):
                latest = log.mean[:, seen[-1], column][log.count[:, seen[-1], column] > 0]
                self.bar.set_postfix_str(f"return {np.median(latest):.4g}", refresh=False)
        self.bar.update(self._work(runs, done - start))
        rows = slice(
            start // budget.window, None if done == budget.iterations else done // budget.window
        )
        if self.callback and rows.start != rows.stop:
            table = Outcome(self.experiment, runs, done, log_arrays(log)).curves(rows)
            with self.stop.holding_errors():
                self.callback(table)

    def _keep(self, number: int, run: loop.Run, done: int, scores: dict[str, Any]) -> None:
        """Bring a wave's state to the host and, with a folder, save it."""
        runs = self.waves[number]
        arrays = checkpoint.flatten({"state": without_bulk(run.state)})
        arrays |= {EVALUATION + name: x for name, x in scores.items()}
        arrays = to_host(arrays, len(runs)) | log_arrays(to_host(run.log, len(runs)))
        self.outcomes[number] = Outcome(self.experiment, runs, done, arrays)
        if self.folder is None:
            return
        replay = to_host(checkpoint.flatten({"state": bulk_of(run.state)}), len(runs))
        self._note(self.folder, "running")  # First, so that no checkpoint lacks its times.
        self.folder.save(number, done, arrays, replay)
        if time.perf_counter() - self.published_at >= self.checkpoint_seconds:
            self._publish("running")
        self.saved_at = time.perf_counter()

    def _result(self) -> Result:
        outcomes = list(self.outcomes.values())
        return Result(self.experiment, outcomes, jax.default_backend(), **self.seconds)

    def _publish(self, status: str) -> Result:
        """The result so far. With a folder, its tables and manifest are brought up to date."""
        result = self._result()
        if self.folder:
            if self.outcomes:
                self.folder.write_table(METRICS, result.curves)
                self.folder.write_table(RUNS, result.runs)
            self._note(self.folder, status)
            self.published_at = time.perf_counter()
        return result

    def _note(self, folder: Folder, status: str) -> None:
        duration = time.perf_counter() - self.started
        folder.update(status=status, duration_seconds=duration, **self.seconds)

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began

    def _raise_stop(self) -> NoReturn:
        if self.folder:
            path = shlex.quote(str(self.folder.path))
            print(f"Saved. Run the same call again, or: jaxrl resume {path}", file=sys.stderr)
        raise self.stop.reason or KeyboardInterrupt()  # Without a reason, another host had one.
