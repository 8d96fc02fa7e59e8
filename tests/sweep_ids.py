"""Say which of the libraries' ids load and step. Arguments choose libraries.

An id passes if it plays an episode of three steps, and every number is finite.
"""

import gc
import sys
import warnings

import jax
import numpy as np
from helpers import KEY, random_policy

import jaxrl_course as rl
from jaxrl_course.catalog import libraries
from jaxrl_course.envs.check import check_shapes


def downloads(id):
    prefix, _, name = id.partition("/")
    if prefix == "playground":
        suite = libraries.adapter(prefix).need("mujoco_playground").dm_control_suite
        return name not in suite.ALL_ENVS
    return id == "jumanji/Sokoban-v0"


def try_out(id):
    task = rl.make(id, max_steps_in_episode=3)
    check_shapes(task)
    steps = rl.collect(task, random_policy(task), KEY, episodes=1, record=True).steps
    assert steps.done.any(0).all(), "no episode ended"
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(steps)), "a number is not finite"


def sweep(prefix):
    outcomes = {"steps": 0, "needs a download": 0, "fails": 0}
    for id in libraries.ids(prefix):
        outcome, reason = "needs a download" if downloads(id) else "steps", ""
        try:
            if outcome == "steps":
                try_out(id)
        except Exception as error:
            outcome, reason = "fails", f": {type(error).__name__}: {str(error)[:200]!r}"
        outcomes[outcome] += 1
        print(f"{id} {outcome}{reason}", flush=True)
        jax.clear_caches()
    print(f"== {prefix}: {outcomes}", flush=True)


if __name__ == "__main__":
    gc.set_threshold(100_000, 50, 100)
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.simplefilter("ignore")
    for prefix in sys.argv[1:] or libraries.LIBRARIES:
        sweep(prefix)
