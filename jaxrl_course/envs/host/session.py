"""The live simulators behind a compiled program, which knows each run's only by a number."""

import atexit
import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrl_course.core.errors import InputError, SimulatorError, SimulatorHang, UnfitSimulator
from jaxrl_course.core.types import Tree

BY_HAND = 0  # the number of a user's own calls of `reset` and `step`
PADDING = -1  # that of a place in a batch which holds no run, and so has no simulators
_SECONDS_TO_CLOSE = 10  # after a hang
_numbers = itertools.count(1)
_sessions: dict[int, tuple["Session", int]] = {}  # with the run's place in the session
_by_hand: dict[int, "Session"] = {}  # one for each function that builds environments


class Recipe(NamedTuple):
    make: Callable[[], Any]
    num_envs: int  # of each run
    once: bool  # whether each environment plays one episode, and then rests
    options: tuple[Any, ...]  # the fields of `simulator.Options`


class Session:
    """Holds the simulators of some `runs`, and closes them on leaving a `with`.

    An exception cannot leave a compiled program whole. So the first is kept for `check`, and from
    then on the simulators are left alone. `timeout` is the seconds that one of them may take.
    """

    def __init__(self, name: str, runs: Sequence[int] = (0,), timeout: float | None = None) -> None:
        self.name, self.runs, self.timeout = name, runs, timeout
        self.numbers, self.resumed_at = [BY_HAND], 0
        self.recipe: Recipe | None = None
        self.envs: Any = None
        self.error: BaseException | None = None
        self._calls, self._in_a_call = 0, threading.Lock()
        self._abandoned = False  # whether a program was left running, which may still call

    def __enter__(self) -> Self:
        self.numbers = [next(_numbers) for _ in self.runs]
        _sessions.update({number: (self, place) for place, number in enumerate(self.numbers)})
        return self

    def __exit__(self, *_: object) -> None:
        for number in () if self._abandoned else self.numbers:
            del _sessions[number]
        self._close()

    def run(self, program: Callable[..., Tree], *arguments: Any) -> Tree:
        """Call it in a thread, so that a simulator that never returns can be left behind."""
        outcome = Future()

        def call() -> None:
            try:
                outcome.set_result(jax.block_until_ready(program(*arguments)))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        try:
            self._watch(outcome)
        except (KeyboardInterrupt, SimulatorHang) as error:
            self.error, self._abandoned = error, True
            atexit.register(_leave, outcome, 130 if isinstance(error, KeyboardInterrupt) else 1)
            # This kills a worker that is stuck. A simulator in this process may never close.
            closing = threading.Thread(target=self._close, daemon=True)
            closing.start()
            closing.join(_SECONDS_TO_CLOSE)
            raise
        results = outcome.result()
        self.check()
        return results

    def _watch(self, outcome: Future[Tree]) -> None:
        """Wait for it. Only the time between looks is counted, so a suspended process is spared."""
        pause, looks, before = min(1.0, (self.timeout or 1.0) / 4), 0, None
        while not wait([outcome], pause).done:
            now = self._in_a_call.locked() and (self._calls, self._at_work())
            looks, before = looks + 1 if now and now == before else 0, now
            if self.timeout and looks * pause >= self.timeout:
                error = SimulatorHang(
                    f"{self.name} hangs: an environment has not returned for {self.timeout:g} "
                    "seconds. If it needs longer, raise the task's step_timeout."
                )
                raise self._blamed(error)

    @staticmethod
    def find(number: int, name: str, make: Callable[[], Any]) -> tuple["Session", int]:
        """The session that has a run's number, and the run's place in it."""
        if number == BY_HAND:
            return _by_hand.setdefault(id(make), Session(name)), 0
        if number not in _sessions:
            raise InputError(f"{name} runs on the host, so this call cannot be under `jit`.")
        return _sessions[number]

    def begin(
        self, recipe: Recipe, open: Callable[[], Any], numbers: range, keys: np.ndarray
    ) -> Tree:
        """Start an episode in these environments, each from the data of its key."""
        if recipe != self.recipe:
            self._close()
            self.envs, self.recipe = open(), recipe
        # A resumed run must not meet its first episodes again.
        return self.envs.reset(numbers, seeds_of(keys, 0 if recipe.once else self.resumed_at))

    def attempt(self, work: Callable[[], Tree]) -> Tree:
        """`work()`, or None once any has failed. Simulators are called by one thread at a time."""
        if self.numbers == [BY_HAND]:
            return work()
        with self._in_a_call:
            self._calls += 1
            try:
                return None if self.error else work()
            except BaseException as error:
                self.error = self.error or error
        return None

    def check(self) -> None:
        """Raise what went wrong, if anything has."""
        from jaxrl_course.envs.host.simulator import Misfit

        if isinstance(self.error, Misfit | InputError):
            raise UnfitSimulator(f"Task {self.name}: {self.error}.")
        if isinstance(self.error, SimulatorError):
            error = SimulatorError(f"{self.name} failed: {self.error}.")
            vars(error).update(vars(self.error))  # A note holds the worker's traceback.
            raise self._blamed(error)
        if isinstance(self.error, Exception | SystemExit):
            reason = f"the environment raised {type(self.error).__name__}: {self.error}"
            raise self._blamed(SimulatorError(f"{self.name} failed: {reason}.")) from self.error
        if self.error:
            raise self.error

    def _at_work(self) -> list[int]:
        return envs.at_work() if (envs := self.envs) else []

    def _blamed(self, error: SimulatorError) -> SimulatorError:
        """`error`, with the run whose simulator was being called."""
        if self.recipe and (numbers := self._at_work()) and len(self.runs) > 1:
            error.run = self.runs[numbers[0] // self.recipe.num_envs]
            error.args = (f"{error} That was in run {error.run}.",)
        return error

    def _close(self) -> None:
        envs, self.envs, self.recipe = self.envs, None, None
        # A simulator that has failed may fail to close as well.
        with contextlib.suppress(Exception) if self.error else contextlib.nullcontext():
            if envs:
                envs.close()


def _leave(outcome: Future[Tree], status: int) -> None:
    """At exit, JAX would wait for a program that is stuck."""
    if not outcome.done():
        sys.stdout.flush()
        os._exit(status)


def seeds_of(keys: np.ndarray, resumed_at: int = 0) -> np.ndarray:
    """Gymnasium's seed for each key's data. Some simulators take no more than 31 bits."""
    mixed = [np.random.SeedSequence([*key, resumed_at]) for key in keys.tolist()]
    return np.array([x.generate_state(1)[0] >> 1 for x in mixed])
