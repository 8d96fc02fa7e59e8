"""A workload of one seed in jaxrl-course. Each round trains the next seed."""

import statistics
import sys
from typing import Any

import jaxrl_course as rl  # isort: skip

from agents import agent_for
from workloads import WORKLOADS, serve


def main(work: dict[str, Any]) -> None:
    agent, task, results = agent_for(work), rl.make(work["env"]), []

    def train() -> float:
        results.append(rl.run(agent, task, work["steps"], [1000 + len(results)], eval_episodes=0))
        return results[-1].train_seconds

    def score() -> dict[str, Any]:
        each = [float(x.evaluate(32)["episode_return"][0]) for x in results]
        return {"returns": [statistics.median(each)], "steps": results[-1].steps, "each": each}

    serve(rl.run(agent, task, 1, eval_episodes=0).compile_seconds, train, score)


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]])
