"""Simulators on the host: seeds in one program, and the memory of a replay of Atari's frames."""

import resource
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

import jaxrl_course as rl
from jaxrl_course.compiled.loop import state_shapes
from jaxrl_course.core.trees import nbytes

SEEDS, ROUNDS = range(1000, 1008), 5


def seeds_together() -> dict[str, Any]:
    """Whole calls of `rl.run`, with their evaluations, once both sides have been compiled."""
    found = {}
    for agent, steps in {"ppo": None, "dqn": 20_000}.items():

        def timed(groups: Any, steps: int | None = steps, agent: str = agent) -> Any:
            began, options = time.perf_counter(), {"eval_episodes": 16, "progress": False}
            runs = [rl.run(agent, "gymnasium/CartPole-v1", steps, x, **options) for x in groups]
            return time.perf_counter() - began, runs

        sides = [SEEDS], [[seed] for seed in SEEDS]
        for groups in sides:
            timed(groups[:1], 1)
        rounds = [[timed(groups) for groups in sides] for _ in range(ROUNDS)]
        (_, (together,)), (_, apart) = rounds[-1]
        curves = together.curves["episode_return"], [x.curves["episode_return"] for x in apart]
        found[agent] = {
            "ratio": statistics.median(b[0] / a[0] for a, b in rounds),
            "training_ratio": statistics.median(
                sum(x.train_seconds for x in b[1]) / a[1][0].train_seconds for a, b in rounds
            ),
            "seconds": [[a[0], b[0]] for a, b in rounds],
            "same_returns": together.returns.tolist() == [x.returns[0] for x in apart],
            "same_curves": np.allclose(curves[0], np.concatenate(curves[1]), equal_nan=True),
        }
    return found


def _peak_bytes(buffer_size: int) -> int:
    """Of a new process that trains DQN on Pong. A buffer is written whole when it is made."""
    command = [sys.executable, __file__, str(buffer_size)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


def atari_replay() -> dict[str, Any]:
    task, million = rl.make("atari/Pong-v5"), 10**6
    agent = rl.preset("dqn", task, buffer_size=million)
    plain = agent.replace(store_frames_once=False)
    return {
        "gigabytes": {
            "buffer": nbytes(state_shapes(agent, task).replay) / 1e9,
            "plain buffer": nbytes(state_shapes(plain, task).replay) / 1e9,
            "process": _peak_bytes(million) / 1e9,
            "process with a buffer of 64": _peak_bytes(64) / 1e9,
        }
    }


if __name__ == "__main__":
    agent = rl.preset("dqn", "atari/Pong-v5", buffer_size=int(sys.argv[1]), warmup_steps=1000)
    rl.run(agent, "atari/Pong-v5", 2000, eval_episodes=0)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
