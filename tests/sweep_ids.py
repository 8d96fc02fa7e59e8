"""Say which of the libraries' ids load and step. Arguments choose libraries or ids.

An id passes if it plays an episode of three steps, and every number is finite. A robot of
Playground's must instead train with its randomiser, resume from its folder and export to ONNX.
"""

import gc
import sys
import tempfile
import warnings

import jax
import numpy as np
from helpers import KEY, MENAGERIE, random_policy

import jaxrl_course as rl
from jaxrl_course.catalog import libraries
from jaxrl_course.envs.check import check_shapes


def is_robot(id):
    prefix, _, name = id.partition("/")
    need = libraries.adapter(prefix).need
    return (
        prefix == "playground" and name not in need("mujoco_playground").dm_control_suite.ALL_ENVS
    )


def train_robot(id):
    randomize = id.partition("/")[2] in libraries.adapter("playground").randomizers()
    task = rl.make(id, max_steps_in_episode=3, randomize=randomize, menagerie=MENAGERIE)
    small = {"num_envs": 2, "rollout_length": 4, "epochs": 1, "minibatches": 1}
    agent = rl.preset("ppo", task, accelerator=True, **small)
    with tempfile.TemporaryDirectory() as folder:
        rl.run(agent, task, 8, directory=f"{folder}/run", eval_episodes=0, progress=False)
        result = rl.resume(f"{folder}/run", steps=16, progress=False)
        assert np.isfinite(result.curves["episode_return"].iloc[-1]), "no finite return"
        assert not result.diverged.any(), "it diverged"
        result.policy().export(f"{folder}/policy.onnx")


def try_out(id):
    task = rl.make(id, max_steps_in_episode=3)
    check_shapes(task)
    steps = rl.collect(task, random_policy(task), KEY, episodes=1, record=True).steps
    assert steps.done.any(0).all(), "no episode ended"
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(steps)), "a number is not finite"


def sweep(chosen):
    outcomes = {"steps": 0, "needs a download": 0, "fails": 0}
    for id in [chosen] if "/" in chosen else libraries.ids(chosen):
        outcome, reason = "needs a download" if id == "jumanji/Sokoban-v0" else "steps", ""
        try:
            if outcome == "steps":
                (train_robot if is_robot(id) else try_out)(id)
        except Exception as error:
            outcome, reason = "fails", f": {type(error).__name__}: {str(error)[:200]!r}"
        outcomes[outcome] += 1
        print(f"{id} {outcome}{reason}", flush=True)
    print(f"== {chosen}: {outcomes}", flush=True)


if __name__ == "__main__":
    gc.set_threshold(100_000, 50, 100)
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.simplefilter("ignore")
    for chosen in sys.argv[1:] or libraries.LIBRARIES:
        sweep(chosen)
