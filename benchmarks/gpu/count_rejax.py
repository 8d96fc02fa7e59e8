"""Print the counts for one workload in rejax, which must be on the path with its own gymnax."""

import json
import sys

import card
import jax
from with_rejax import algorithm_for
from workloads import sized

ITERATIONS = 50_000  # so many that starting and warming up count for nothing

if __name__ == "__main__":
    work = sized(sys.argv[1], "gpu")
    steps = ITERATIONS * work["num_envs"] * work.get("rollout_length", 1)
    keys = jax.random.split(jax.random.PRNGKey(0), work["seeds"])
    compiled = card.over_seeds(algorithm_for(work | {"steps": steps}).train, keys)
    print(json.dumps(card.per_iteration(compiled, ITERATIONS)))
