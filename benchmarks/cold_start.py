"""One solved CartPole seed from a new process: ours, our last release's and Stable-Baselines3's."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from sides import PEERS, ROUNDS, SB3, SOLVED, released

TRAIN = ("train", "ppo", "CartPole-v1", "--first-seed", "1000", "--json")


def cold_and_cached(**variables: str) -> list[float]:
    """Seconds until the command has ended, with an empty compilation cache and then a full one."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            began = time.perf_counter()
            output = subprocess.run(
                [sys.executable, "-m", "jaxrl_course", *TRAIN],
                env=os.environ
                | variables
                | {"XDG_CACHE_HOME": cache, "PYTHONDONTWRITEBYTECODE": ""},
                cwd=cache,  # In the checkout, `-m` would find today's code for both sides.
                capture_output=True,
                check=True,
            )
            seconds.append(time.perf_counter() - began)
            if json.loads(output.stdout)["returns"][0] < SOLVED:
                raise RuntimeError(f"The seed was not solved: {output.stdout}")
    return seconds


def cold_start() -> dict[str, Any]:
    rounds = []
    with released() as old:
        for side in ({}, old):  # Python compiles its source once, as an install does.
            cold_and_cached(**side)
        for _ in range(ROUNDS):
            ours, theirs = cold_and_cached(), cold_and_cached(**old)
            sb3 = subprocess.check_output([SB3, PEERS / "with_sb3.py", str(time.time())])
            names = ("cold", "cached", "release cold", "release cached", "sb3")
            rounds.append(dict(zip(names, [*ours, *theirs, json.loads(sb3)], strict=True)))
    pairs = [(x, y) for x in ("cold", "cached") for y in (f"release {x}", "sb3")]
    return {
        "seconds": {name: statistics.median(x[name] for x in rounds) for name in rounds[0]},
        **{f"{a} over {b}": statistics.median(x[a] / x[b] for x in rounds) for a, b in pairs},
    }
