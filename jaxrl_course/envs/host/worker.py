"""Some lanes as one Gymnasium vector environment, in this process or in a worker.

A worker runs this file as a script. It imports nothing of ours, and so starts without JAX.
"""

import copy
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np


class OneEpisode(gymnasium.Wrapper):
    """Rests after its episode, at no cost, until it is given another seed."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.resting = seed is None
        if not self.resting:
            self.obs = self.env.reset(seed=seed)[0]
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        if self.resting:
            return self.obs, 0.0, False, False, {}
        self.obs, *rest = self.env.step(action)
        return self.obs, *rest  # pyright: ignore[reportReturnType]


class Share:
    """Each method returns arrays over its lanes."""

    def __init__(
        self, make: Callable[[], Any], lanes: int, once: bool, measures: Sequence[str]
    ) -> None:
        each = (lambda: OneEpisode(make())) if once else make
        # By default a lane would spend the step after an episode's last on its reset.
        by_hand = gymnasium.vector.AutoresetMode.DISABLED
        self.envs = gymnasium.vector.SyncVectorEnv([each] * lanes, False, autoreset_mode=by_hand)
        self.measures = measures

    def reset(self, seeds: np.ndarray) -> Any:
        return self.envs.reset(seed=seeds.tolist())[0]

    def step(self, actions: Any, at_limit: np.ndarray) -> tuple[Any, ...]:
        """The step's own observation, the one to act on next, and what else the step gave."""
        obs, reward, terminated, truncated, info = self.envs.step(actions)
        following, done = obs, terminated | truncated | at_limit
        measures = {name: info.get(name, np.zeros(len(done))) for name in self.measures}
        if done.any():
            obs = copy.deepcopy(obs)
            following = self.envs.reset(options={"reset_mask": done})[0]
        return obs, following, reward, terminated, truncated, measures

    def render(self) -> Any:
        env = self.envs.envs[0]
        return env.render() if env.render_mode == "rgb_array" else None

    def close(self) -> None:
        self.envs.close()


def serve() -> None:
    """Answer the process that started this one, until it closes the pipe or is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer hears Ctrl-C, and saves first.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # An environment may print.
    share = None
    while requests.peek():
        method, arguments = pickle.load(requests)
        began = time.perf_counter()
        try:
            if method == "open":
                sys.path[:], recipe = arguments
                share, result = Share(*pickle.loads(recipe)), None
            else:
                result = getattr(share, method)(*arguments)
            answer = pickle.dumps((None, result, time.perf_counter() - began))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}", traceback.format_exc()
            answer = pickle.dumps((fault, None, 0.0))
        answers.write(answer)
        answers.flush()
    if share:
        share.close()


if __name__ == "__main__":
    serve()
