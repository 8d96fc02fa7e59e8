"""A batch's simulators, shared out among worker processes that step together.

Gymnasium's own `AsyncVectorEnv` takes a process for each one. It would also have to fork, which is
unsafe once JAX has started, or import the user's script again in every worker.
"""

import contextlib
import dataclasses
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import jax
import numpy as np

from jaxrl_course.core.errors import SimulatorError
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.host import worker
from jaxrl_course.envs.host.simulator import Misfit

_SECONDS_TO_CLOSE = 5


class Workers:
    """A `Share` of all simulators, which are dealt to `count` workers in turn.

    `busy` and `capacity` are worker-seconds in the latest call.
    """

    def __init__(
        self, count: int, make: Callable[[], Any], once: bool, options: Sequence[Any]
    ) -> None:
        recipe = cloudpickle.dumps((make, once, options))
        self.processes: list[Any] = []
        self._marks: list[Any] = []
        self._failed: int | None = None
        self.busy = self.capacity = 0.0
        try:
            for _ in range(count):
                self._start_one()
            opening = sys.path, list(_registered_here()), recipe
            self._ask("open", dict.fromkeys(range(count), opening))
        except BaseException:
            self.close()
            raise

    def _start_one(self) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(8)
            self._marks.append(mark := worker.at_work_mark(file.fileno()))
            mark[0], pipe = worker.NOBODY, subprocess.PIPE
            command = [sys.executable, worker.__file__, str(file.fileno())]
            # In a session of its own, it is spared the signals for the trainer's whole group.
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, start_new_session=True, pass_fds=[file.fileno()]
            )
            self.processes.append(process)

    def at_work(self) -> list[int]:
        """As for a `Share`. Once a worker has failed, only its own simulator counts."""
        marks = self._marks if self._failed is None else [self._marks[self._failed]]
        return [mark[0] for mark in marks if mark[0] != worker.NOBODY]

    def reset(self, numbers: range, seeds: np.ndarray) -> Tree:
        return self._over_envs("reset", numbers, seeds)

    def step(self, numbers: range, actions: Sequence[Tree], at_limit: np.ndarray) -> Tree:
        return self._over_envs("step", numbers, actions, at_limit)

    def goal_outcomes(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        parts = (np.array_split(x, len(self.processes)) for x in (achieved, desired))
        return np.concatenate(self._ask("goal_outcomes", dict(enumerate(zip(*parts, strict=True)))))

    def _over_envs(self, method: str, numbers: range, *arguments: Any) -> Tree:
        count = len(self.processes)
        shares = [slice(i, None, count) for i in range(min(count, len(numbers)))]
        asked = {numbers[x][0] % count: [y[x] for y in (numbers, *arguments)] for x in shares}
        order = np.argsort(np.concatenate([numbers[x] for x in shares]))
        return jax.tree.map(lambda *x: np.concatenate(x)[order], *self._ask(method, asked))

    def _ask(self, method: str, arguments: Mapping[int, Tree]) -> list[Any]:
        """Ask these workers, then wait for the slowest."""
        began = time.perf_counter()
        for number, own in arguments.items():
            with contextlib.suppress(OSError):  # It has died, as its answer will show.
                pickle.dump((method, own), self.processes[number].stdin)
                self.processes[number].stdin.flush()
        results, seconds = zip(*map(self._answer, arguments), strict=True)
        self.busy, self.capacity = sum(seconds), len(seconds) * (time.perf_counter() - began)
        return list(results)

    def _answer(self, number: int) -> tuple[Any, float]:
        process = self.processes[number]
        try:
            fault, result, seconds = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._failed, status = number, process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"had exit status {status}"
            raise SimulatorError(f"worker {number} died: it {how}") from None
        if fault:
            self._failed, (kind, message, trace) = number, fault
            if kind == Misfit.__name__:
                raise Misfit(message)
            error = SimulatorError(f"the environment in worker {number} raised {kind}: {message}")
            error.add_note(trace)
            raise error
        return result, seconds

    def close(self) -> None:
        """Let each worker close its environments, and kill one that takes too long."""
        for process in self.processes:
            with contextlib.suppress(OSError):
                process.stdin.close()
        deadline = time.perf_counter() + _SECONDS_TO_CLOSE
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.perf_counter()))
            process.kill()
            process.wait()
            process.stdout.close()


def _registered_here() -> Iterator[bytes]:
    """The ids that a new process may lack. A class in the script itself is sent whole."""
    for spec in gymnasium.registry.values():
        if not (entry := str(spec.entry_point)).startswith("gymnasium."):
            with contextlib.suppress(Exception):  # One that is needed fails by name in the worker.
                if entry.startswith("__main__:"):
                    spec = dataclasses.replace(spec, entry_point=pkgutil.resolve_name(entry))
                yield cloudpickle.dumps(spec)
