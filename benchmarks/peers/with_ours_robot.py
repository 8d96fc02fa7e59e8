"""The robot in jaxrl-course. Each request trains one stretch, and evaluates the policy."""

import sys
from typing import Any

import jaxrl_course as rl  # isort: skip

from workloads import MENAGERIE, ROBOT, serve

from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.experiment.trainer import Trainer


def main(name: str) -> None:
    task, changes = rl.make(f"playground/{name}", menagerie=MENAGERIE), ROBOT["changes"]
    agent = rl.preset("ppo", task, accelerator=True, num_envs=changes["num_envs"])
    sizes = changes["num_timesteps"], [ROBOT["seed"]], None, ROBOT["episodes"], 100
    trainer, before = Trainer(Experiment.of(agent, task, *sizes), progress=False), [0.0]

    def train() -> Any:
        result = trainer.train(fraction=len(before) / ROBOT["stretches"])
        before.append(result.train_seconds)
        score = float(result.returns[0])
        return {"steps": result.steps, "seconds": before[-1] - before[-2], "return": score}

    serve(0.0, train, dict)


if __name__ == "__main__":
    main(sys.argv[1])
