"""A workload in jaxrl-course, through rl.run with its progress bar and metrics."""

import sys
from typing import Any

import jaxrl_course as rl  # isort: skip

import jax
from workloads import serve, sized

PLAIN = {"normalize_observations": False, "normalize_rewards": False, "anneal_learning_rate": False}


def agent_for(work: dict[str, Any]) -> rl.Agent:
    if work.get("preset"):
        return rl.preset(work["agent"], work["env"])
    settings = {k: x for k, x in work.items() if k not in ("agent", "env", "seeds", "steps")}
    more = {"dqn": {"target_period": 256, "reward_scale": 0.1}}.get(work["agent"], {})
    return rl.preset(work["agent"], **{"hidden": (64, 64), "gamma": 0.99} | PLAIN | settings | more)


def main(work: dict[str, Any]) -> None:
    agent, seeds, latest = agent_for(work), range(1000, 1000 + work["seeds"]), {}
    steps = work.get("steps") or rl.preset_steps(work["agent"], work["env"])

    def train() -> float:
        latest["result"] = rl.run(agent, work["env"], steps, seeds, eval_episodes=0)
        return latest["result"].train_seconds

    def score() -> dict[str, Any]:
        result = latest["result"]
        return {"returns": result.evaluate(32)["episode_return"].tolist(), "steps": result.steps}

    serve(rl.run(agent, work["env"], 1, seeds, eval_episodes=0).compile_seconds, train, score)


if __name__ == "__main__":
    main(sized(sys.argv[1], jax.default_backend()))
