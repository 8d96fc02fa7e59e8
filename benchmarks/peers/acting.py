"""The time of `policy.act`, for an agent with its default settings. The release runs this too."""

import sys
import time

import numpy as np
from workloads import serve

import jaxrl_course as rl

CALLS = 500

agent, task = rl.preset(sys.argv[1]), rl.make(sys.argv[2])
policy = rl.run(agent, task, 1, eval_episodes=0, progress=False).policy()
obs = np.zeros(task.observation_space.shape, np.float32)


def microseconds() -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        np.asarray(policy.act(obs))
    return 1e6 * (time.perf_counter() - began) / CALLS


serve(microseconds(), microseconds, dict)
