"""An Atari workload in jaxrl-course, timed from the end of the iteration that opens the games."""

import sys
import time
from typing import Any

import jaxrl_course as rl  # isort: skip

from workloads import WORKLOADS, serve


def main(work: dict[str, Any]) -> None:
    sizes = {x: work[x] for x in ("num_envs", "rollout_length", "epochs", "minibatches")}
    agent = rl.preset(work["agent"], work["env"], **sizes)
    steps = work["steps"] + agent.num_envs * agent.rollout_length

    def train() -> float:
        times = []  # The first chunk is always one iteration.
        options = {"eval_episodes": 0, "callback": lambda _: times.append(time.perf_counter())}
        rl.run(agent, work["env"], steps, **options)
        return times[-1] - times[0]

    serve(0.0, train, lambda: {"returns": [float("nan")], "steps": work["steps"]})


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]])
