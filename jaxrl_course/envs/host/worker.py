"""Some of a batch's simulators, stepped in turn in this process or in a worker.

A worker loads this file and simulator.py alone, and so starts without JAX. Gymnasium's own vector
environments would cast each one's `info` to the first one's types, and fail on what is ragged.
"""

import contextlib
import mmap
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

if __package__:
    from jaxrl_course.envs.host import simulator
else:
    simulator: Any = __import__("simulator")

NOBODY = -1


def at_work_mark(descriptor: int = -1) -> Any:
    """One shared number: the environment that is being called now, or NOBODY."""
    return memoryview(mmap.mmap(descriptor, 8)).cast("q")


class Share:
    """Simulators by their numbers, each opened when it is first reset.

    A method takes some of those `numbers`, and returns arrays over them. With `once`, a simulator
    rests after its episode.
    """

    def __init__(self, make: Callable[[], Any], once: bool, options: Any, mark: Any = None) -> None:
        self.make, self.once, self.options = make, once, simulator.Options(*options)
        self.envs: dict[int, Any] = {}
        self.resting: set[int] = set()
        self.idle = [0.0] * (5 + len(self.options.measures))
        self._closing, self._mark = contextlib.ExitStack(), mark or at_work_mark()
        self._mark[0] = NOBODY

    def at_work(self) -> list[int]:
        """The simulators that have been called and have not returned. One that raised is so."""
        return [number for number in self._mark if number != NOBODY]

    def reset(self, numbers: range, seeds: np.ndarray) -> list[np.ndarray]:
        each = []
        for number, seed in zip(numbers, seeds.tolist(), strict=True):
            self._mark[0] = number
            if number not in self.envs:
                self.envs[number] = simulator.Simulator(self.make, self.options, self._closing)
            each.append(self.envs[number].reset(seed))
        self._mark[0] = NOBODY
        self.resting.difference_update(numbers)
        return _stacked(each)

    def step(self, numbers: range, actions: Any, at_limit: np.ndarray) -> tuple[Any, ...]:
        """The step's own observation, the one to act on next, and the step's figures."""
        seen, figures, restarted, mark = [], [], {}, self._mark
        if type(actions) is np.ndarray:  # all at once, to the dtype of their space
            actions = actions.astype(self.envs[numbers[0]].actions.dtype)
        for number, action, last in zip(numbers, actions, at_limit.tolist(), strict=True):
            mark[0], env = number, self.envs[number]
            obs, own = (env.obs, self.idle) if number in self.resting else env.step(action)
            if own[0] or own[1] or last:
                if self.once:
                    self.resting.add(number)
                else:
                    restarted[len(seen)] = env.reset(None)
            seen.append(obs)
            figures.append(own)
        mark[0] = NOBODY
        obs = _stacked(seen)
        following = (
            _stacked([restarted.get(i, x) for i, x in enumerate(seen)]) if restarted else obs
        )
        return obs, following, np.array(figures, float)

    def goal_outcomes(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """A row of the reward and the termination, for each pair of goals."""
        env = next(iter(self.envs.values()))
        each = [env.goal_outcome(*pair) for pair in zip(achieved, desired, strict=True)]
        return np.array(each, float).reshape(-1, 2)

    def render(self) -> Any:
        env = self.envs[0].env
        return env.render() if env.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._closing.close()


def _stacked(each: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.array(arrays) for arrays in zip(*each, strict=True)]


def _open(path: list[str], specs: list[bytes], recipe: bytes) -> Share:
    """`specs` are the ids that the trainer's script has registered."""
    sys.path[:] = path
    for spec in specs:
        with contextlib.suppress(Exception):  # One that is needed fails by name, when it is made.
            gymnasium.registry.setdefault((found := pickle.loads(spec)).id, found)
    make, once, options = pickle.loads(recipe)
    return Share(make, once, options, at_work_mark(int(sys.argv[1])))


def _end_with(trainer: int) -> None:
    """Even if a step never returns. A worker between steps has time to close its simulators."""
    while os.getppid() == trainer:
        time.sleep(0.5)
    time.sleep(2)
    os._exit(1)


def serve() -> None:
    """Answer the process that started this one, until it closes the pipe or is gone."""
    for number in (signal.SIGINT, signal.SIGTERM):  # The trainer hears these too, and saves first.
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # An environment may print.
    share = None
    while requests.peek():
        method, arguments = pickle.load(requests)
        began = time.perf_counter()
        try:
            if method == "open":
                share, result = _open(*arguments), None
            else:
                result = getattr(share, method)(*arguments)
            answer = pickle.dumps((None, result, time.perf_counter() - began))
        except Exception as error:
            fault = type(error).__name__, str(error), traceback.format_exc()
            answer = pickle.dumps((fault, None, 0.0))
        answers.write(answer)
        answers.flush()
    if share:
        share.close()


if __name__ == "__main__":
    serve()
