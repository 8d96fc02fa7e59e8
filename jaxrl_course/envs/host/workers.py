"""A run's simulators, shared out among worker processes that step together.

Gymnasium's own `AsyncVectorEnv` takes a process for each one. It would also have to fork, which is
unsafe once JAX has started, or import the user's script again in every worker.
"""

import contextlib
import dataclasses
import pickle
import pkgutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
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
    """A `Share` of all simulators. `busy` and `capacity` are worker-seconds in the latest call."""

    def __init__(
        self, count: int, make: Callable[[], Any], num_envs: int, once: bool, options: Sequence[Any]
    ) -> None:
        self.shares = np.array_split(np.arange(num_envs), min(count, num_envs))
        recipes = [cloudpickle.dumps((make, len(x), once, options)) for x in self.shares]
        self.processes: list[Any] = []
        self.busy = self.capacity = 0.0
        try:
            for _ in self.shares:
                # In a session of its own, it is spared the signals for the trainer's whole group.
                command, pipe = [sys.executable, worker.__file__], subprocess.PIPE
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
                self.processes.append(process)
            specs = list(_registered_here())
            self._ask("open", [(sys.path, specs, recipe) for recipe in recipes])
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: np.ndarray) -> Tree:
        return self._over_envs("reset", seeds)

    def step(self, actions: Sequence[Tree], at_limit: np.ndarray) -> Tree:
        return self._over_envs("step", actions, at_limit)

    def goal_outcomes(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        parts = (np.array_split(x, len(self.processes)) for x in (achieved, desired))
        return np.concatenate(self._ask("goal_outcomes", list(zip(*parts, strict=True))))

    def _over_envs(self, method: str, *arguments: Any) -> Tree:
        parts = self._ask(method, [[x[i[0] : i[-1] + 1] for x in arguments] for i in self.shares])
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)

    def _ask(self, method: str, arguments: Sequence[Tree]) -> list[Any]:
        """Ask every worker, then wait for the slowest."""
        began = time.perf_counter()
        for process, own in zip(self.processes, arguments, strict=True):
            with contextlib.suppress(OSError):  # It has died, as its answer will show.
                pickle.dump((method, own), process.stdin)
                process.stdin.flush()
        results, seconds = zip(*map(self._answer, range(len(self.processes))), strict=True)
        self.busy, self.capacity = sum(seconds), len(seconds) * (time.perf_counter() - began)
        return list(results)

    def _answer(self, number: int) -> tuple[Any, float]:
        process = self.processes[number]
        try:
            fault, result, seconds = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"had exit status {status}"
            raise SimulatorError(f"worker {number} died: it {how}") from None
        if fault:
            kind, message, trace = fault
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
