"""A workload in jaxrl-course, through rl.run with its progress bar and metrics."""

import sys
from typing import Any

import jaxrl_course as rl  # isort: skip

import jax
from agents import agent_for
from workloads import serve, sized


def main(work: dict[str, Any], *variant: str) -> None:
    agent, seeds, latest = agent_for(work, *variant), range(1000, 1000 + work["seeds"]), {}
    steps = work.get("steps") or rl.preset_steps(work["agent"], work["env"])

    def train() -> float:
        latest["result"] = rl.run(agent, work["env"], steps, seeds, eval_episodes=0)
        return latest["result"].train_seconds

    def score() -> dict[str, Any]:
        result = latest["result"]
        return {"returns": result.evaluate(32)["episode_return"].tolist(), "steps": result.steps}

    serve(rl.run(agent, work["env"], 1, seeds, eval_episodes=0).compile_seconds, train, score)


if __name__ == "__main__":
    main(sized(sys.argv[1], jax.default_backend()), *sys.argv[2:])
