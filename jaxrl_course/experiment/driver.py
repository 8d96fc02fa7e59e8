"""The host loop: it calls the compiled program in chunks, and does everything impure between."""

import contextlib
import functools
import gc
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import jax
import numpy as np

from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.hosts import agree, to_host
from jaxrl_course.core.errors import InputError, SimulatorError
from jaxrl_course.envs.host.session import Session
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.experiment import loop, memory
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.hosting import Hosted
from jaxrl_course.experiment.keeper import Keeper
from jaxrl_course.experiment.layout import Arguments, Layout
from jaxrl_course.experiment.outcome import Outcome
from jaxrl_course.experiment.program import Program, program_for
from jaxrl_course.experiment.reporter import Reporter
from jaxrl_course.experiment.result import Result
from jaxrl_course.experiment.stopping import Stop
from jaxrl_course.experiment.stored import stored_outcome
from jaxrl_course.storage import checkpoint
from jaxrl_course.storage.folder import Folder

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
        room: memory.Room,
        folder: Folder | None,
        checkpoint_seconds: float,
        callback: Callable[[Any], None] | None,
        progress: bool,
    ) -> None:
        self.experiment, self.waves, self.room, self.folder = experiment, list(waves), room, folder
        self.aim = min(CHUNK_SECONDS, checkpoint_seconds) if folder else CHUNK_SECONDS
        self.stop, self.keeper = Stop(), Keeper(experiment, folder, checkpoint_seconds)
        self.reporter = Reporter(
            experiment, callback, self.stop, progress and not jax.process_index()
        )
        self.launcher = ThreadPoolExecutor(1)
        self.group_of = {run: i for i, runs in enumerate(experiment.groups) for run in runs}
        # For each group of runs that share a program:
        self.most = [len(runs) for runs in experiment.groups]  # runs in a wave, as far as is known
        self.chunks = [1] * len(experiment.groups)  # iterations in a chunk

    def run(self) -> Result:
        signals = (signal.SIGINT, signal.SIGTERM) if self.folder else ()
        try:
            with self.reporter.bar, self.stop.holding(*signals), self.keeper.writer:
                # A wave that is narrowed adds its other parts to the end of the list.
                finished = all(self._train_wave(number) for number, _ in enumerate(self.waves))
                result = self.keeper.publish("finished" if finished else "interrupted")
            if agree(self.stop.requested)[0]:
                self._raise_stop()
        except BaseException as error:
            if self.keeper.outcomes:
                vars(error).setdefault("result", self.keeper.result())
                error.add_note(_WHERE_THE_RESULT_IS)
            raise
        finally:
            self.launcher.shutdown(wait=False)
        return result

    def _train_wave(self, number: int) -> bool:
        """Returns False if it was stopped."""
        while True:
            try:
                if (finished := self._try_wave(number)) is not None:
                    return finished
                continue
            except Exception as error:
                # Other hosts may be waiting inside the program, and could not be told.
                if not memory.ran_out(error) or jax.process_count() > 1:
                    raise
                self._halve(self.waves[number], error)
            gc.collect()  # An error and its frames hold each other, and the old wave's buffers.

    def _halve(self, runs: Sequence[int], error: Exception) -> None:
        self.keeper.wait()
        group = self.group_of[runs[0]]
        if (widest := min(self._widest(runs), self.most[group])) == 1:
            settings = memory.work_settings(self.experiment.variant(runs[0]).agent)
            raise InputError(f"One run ran out of memory. Lower {settings}.") from error
        half = self.most[group] = (widest + 1) // 2
        message = f"Ran out of memory with {widest} runs at once, and goes on with {half}."
        warnings.warn(message, stacklevel=1)

    def _widest(self, runs: Sequence[int]) -> int:
        """All waves of a group are padded to one width, so that they share a program."""
        group = self.group_of[runs[0]]
        sizes = (len(wave) for wave in self.waves if self.group_of[wave[0]] == group)
        return max((size for size in sizes if size <= self.most[group]), default=len(runs))

    def _try_wave(self, number: int) -> bool | None:
        """Returns False if it was stopped, and None if the wave is narrower now or must be."""
        experiment, runs = self.experiment, self.waves[number]
        saved = self.folder and stored_outcome(self.folder, number, experiment, with_replay=True)
        done, group = saved[0].iteration if saved else 0, self.group_of[runs[0]]
        self.reporter.move_to(runs, done)
        if saved:
            self.keeper.outcomes[number] = saved[0]
        if done == experiment.budget(runs[0]).iterations:
            return True
        if agree(self.stop.requested)[0]:
            return False
        if len(runs) > self.most[group]:
            del saved
            return self._narrow(number, memory.evenly(runs, self.most[group]))

        widest = self._widest(runs)
        layout = Layout.of(experiment, runs[0], widest)
        self.reporter.bar.set_postfix_str("compiling")
        with self._timed("compile_seconds"):
            program = program_for(experiment, runs[0], layout)
        if agree(self.stop.requested)[0]:
            return False
        _, agent, task = experiment.variant(runs[0])
        if (most := memory.most_runs(agent, program, layout, widest, self.room)) < widest:
            self.most[group] = most
            return None

        with self._timed("train_seconds"):
            run = layout.fill(self._restore(program, *saved)) if saved else None
        del saved
        if isinstance(task, HostTask):
            return self._advance_on_host(number, program, layout, run, done)
        arguments = layout.arguments(experiment, runs)
        if run is None:
            with self._timed("train_seconds"):
                run = jax.block_until_ready(program.begin(arguments, None))
        with self.stop.holding_ctrl_c():
            return self._advance(number, program, layout, arguments, run, done)

    def _advance_on_host(
        self, number: int, program: Program, layout: Layout, saved: loop.Run | None, done: int
    ) -> bool:
        """`_advance` with simulators. One that fails stops training, as a signal would."""
        runs = self.waves[number]
        with self.stop.holding_ctrl_c(), Session(self.experiment.task.name, done) as session:
            hosted = Hosted(program, layout, self.experiment, runs[0], session)
            with self._timed("train_seconds"):
                run = hosted.begin(saved, done)
            try:
                return self._advance(number, program, layout, hosted.arguments, run, done, hosted)
            except SimulatorError as error:
                self.stop.reason = error
                hosted.keep_sound(self.keeper, number, runs)
                return False

    def _narrow(self, number: int, parts: list[list[int]]) -> None:
        """Replace a wave by its parts. In a folder, each goes on from the wave's checkpoint."""
        if self.folder:
            self.folder.narrow(number, parts)
            agree(0)  # The other hosts wait until it is written.
        self.waves[number], *rest = parts
        self.waves += rest
        if whole := self.keeper.outcomes.pop(number, None):
            places = [number, *range(len(self.waves) - len(rest), len(self.waves))]
            self.keeper.outcomes |= dict(zip(places, map(whole.part, parts), strict=True))

    def _advance(
        self,
        number: int,
        program: Program,
        layout: Layout,
        arguments: Arguments,
        run: loop.Run,
        done: int,
        hosted: Hosted | None = None,
    ) -> bool:
        """Train a wave in chunks from iteration `done`. Returns False if it was stopped."""
        runs, trainer = self.waves[number], hosted or program
        budget, group = self.experiment.budget(runs[0]), self.group_of[runs[0]]
        ahead, unreported = Hardware.current().works_ahead, []  # A CPU has no core to spare.
        on_device = ahead and jax.process_count() == 1
        on_device = on_device and memory.has_room_for_a_copy(program, layout, self.room)

        def chunk(run: loop.Run, start: int) -> tuple[loop.Run, int, int]:
            began, stop = time.perf_counter(), min(start + self.chunks[group], budget.iterations)
            run, stop = trainer.advance(arguments, run, budget, start, stop)
            jax.block_until_ready(run.log.mean)
            return run, stop, self._next_chunk(stop - start, time.perf_counter() - began)

        def report() -> None:
            while unreported:
                self.reporter.report(runs, *unreported.pop())

        while done < budget.iterations:
            with self._timed("train_seconds"):
                train = functools.partial(chunk, run, done)
                finish = self.launcher.submit(train).result if ahead else train
                report()
                run, done, size = finish()
                unreported.append((to_host(run.log, len(runs)), done))
                (due,) = agree(self.keeper.due())
                if not ahead or due or done == budget.iterations:
                    report()
                self.chunks[group], stop = agree(size, self.stop.requested)
                if stop and done < budget.iterations:
                    report()
                    self.keeper.keep(number, runs, run, done)
                    return False
                if due and done < budget.iterations:
                    self.keeper.keep_meanwhile(number, runs, run, done, on_device)
        evaluate = trainer.evaluate and functools.partial(trainer.evaluate, arguments)
        self.keeper.keep(number, runs, run, done, evaluate)
        return True

    def _next_chunk(self, iterations: int, seconds: float) -> int:
        return int(np.clip(iterations * self.aim / seconds, 1, min(32 * iterations, 2**30)))

    def _restore(self, program: Program, outcome: Outcome, replay: checkpoint.Arrays) -> loop.Run:
        def shape(x: Any) -> Any:
            return jax.ShapeDtypeStruct((len(outcome.runs), *x.shape[1:]), x.dtype)

        template = {"state": jax.tree.map(shape, program.template.state)}
        stored = checkpoint.under("state", outcome.arrays | replay)
        state = checkpoint.unflatten(stored, template)["state"]
        return loop.Run(state, outcome.log(program.template.log.names))

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.keeper.seconds[name] += time.perf_counter() - began

    def _raise_stop(self) -> NoReturn:
        if self.folder:
            path = shlex.quote(str(self.folder.path))
            print(f"Saved. Run the same call again, or: jaxrl resume {path}", file=sys.stderr)
        raise self.stop.reason or KeyboardInterrupt()  # Without a reason, another host had one.
