"""Some of a run's simulators, stepped in turn in this process or in a worker.

A worker loads this file and simulator.py alone, and so starts without JAX. Gymnasium's own vector
environments would cast each one's `info` to the first one's types, and fail on what is ragged.
"""

import contextlib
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


class Share:
    """Each method returns arrays over its simulators. With `once`, each rests after its episode."""

    def __init__(self, make: Callable[[], Any], num_envs: int, once: bool, options: Any) -> None:
        self.once, chosen = once, simulator.Options(*options)
        with contextlib.ExitStack() as closing:
            self.envs = [simulator.Simulator(make, chosen, closing) for _ in range(num_envs)]
            self.close = closing.pop_all().close
        self.idle = [0.0] * (5 + len(chosen.measures))

    def reset(self, seeds: np.ndarray) -> list[np.ndarray]:
        self.resting = np.zeros(len(self.envs), bool)
        return _stacked([x.reset(seed) for x, seed in zip(self.envs, seeds.tolist(), strict=True)])

    def step(self, actions: Sequence[Any], at_limit: np.ndarray) -> tuple[Any, ...]:
        """The step's own observation, the one to act on next, and the step's numbers."""
        each = []
        for i, env in enumerate(self.envs):
            obs, numbers = (env.obs, self.idle) if self.resting[i] else env.step(actions[i])
            done = numbers[0] or numbers[1] or at_limit[i]
            self.resting[i] |= done and self.once
            each.append((obs, env.reset(None) if done and not self.once else obs, numbers))
        obs, following, numbers = zip(*each, strict=True)
        return _stacked(obs), _stacked(following), np.array(numbers, float)

    def goal_outcomes(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """A row of the reward and the termination, for each pair of goals."""
        each = [self.envs[0].goal_outcome(*pair) for pair in zip(achieved, desired, strict=True)]
        return np.array(each, float).reshape(-1, 2)

    def render(self) -> Any:
        env = self.envs[0].env
        return env.render() if env.render_mode == "rgb_array" else None


def _stacked(each: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.array(arrays) for arrays in zip(*each, strict=True)]


def _open(path: list[str], specs: list[bytes], recipe: bytes) -> Share:
    """`specs` are the ids that the trainer's script has registered."""
    sys.path[:] = path
    for spec in specs:
        with contextlib.suppress(Exception):  # One that is needed fails by name, when it is made.
            gymnasium.registry.setdefault((found := pickle.loads(spec)).id, found)
    return Share(*pickle.loads(recipe))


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
