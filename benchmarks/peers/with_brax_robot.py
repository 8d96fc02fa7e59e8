"""The robot in Brax's trainer. Each request trains one stretch, and evaluates the policy."""

import functools
import json
import sys
from pathlib import Path
from typing import Any

from workloads import MENAGERIE, ROBOT

sys.stdout, answers = sys.stderr, sys.stdout  # These libraries print.
from brax.training.agents.ppo import networks, train  # noqa: E402
from mujoco_playground import registry, wrapper  # noqa: E402
from mujoco_playground._src import mjx_env  # noqa: E402
from mujoco_playground.config import locomotion_params  # noqa: E402


def main(name: str) -> None:
    mjx_env.MENAGERIE_PATH = Path(MENAGERIE)
    recipe = locomotion_params.brax_ppo_config(name).to_dict() | ROBOT["changes"]
    recipe["network_factory"] = functools.partial(
        networks.make_ppo_networks, **recipe["network_factory"]
    )
    # Its resets between stretches would cut every episode of so short a run.
    recipe |= {"num_evals": ROBOT["stretches"] + 1, "num_resets_per_eval": 0}
    before = [0.0]

    def report(steps: int, metrics: dict[str, Any]) -> None:
        found = 0.0
        if steps:
            before.append(metrics["training/walltime"])
            score = float(metrics["eval/episode_reward"])
            found = {"steps": steps, "seconds": before[-1] - before[-2], "return": score}
        print(json.dumps(found), file=answers, flush=True)
        sys.stdin.readline()

    env, other = (registry.load(name, config_overrides={"impl": "jax"}) for _ in range(2))
    train.train(
        env,
        **recipe,
        eval_env=other,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        num_eval_envs=ROBOT["episodes"],
        deterministic_eval=True,
        progress_fn=report,
        seed=ROBOT["seed"],
    )


if __name__ == "__main__":
    main(sys.argv[1])
