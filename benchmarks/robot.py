"""A robot beside Brax's trainer. The two take turns, a stretch of training at a time."""

import statistics
import sys
from typing import Any

import jax
from peers.workloads import ROBOT
from sides import BRAX, Side


def beside_brax() -> dict[str, Any]:
    """Brax compiles in its first two stretches, so those are left out of both sides' speed."""
    devices = {"JAX_NUM_CPU_DEVICES": str(jax.device_count())}
    sides = {
        "peer": Side(BRAX, "with_brax_robot.py", ROBOT["env"], **devices),
        "ours": Side(sys.executable, "with_ours_robot.py", ROBOT["env"]),
    }
    for stretch in range(ROBOT["stretches"]):
        for name in sorted(sides, reverse=bool(stretch % 2)):
            sides[name].times.append(found := sides[name].ask("train"))
            print(name, found, file=sys.stderr, flush=True)
    for side in sides.values():
        side.process.communicate()
    seconds = {name: [x["seconds"] for x in side.times[2:]] for name, side in sides.items()}
    each = sides["ours"].times[0]["steps"]
    return {
        "ratio": statistics.median(a / b for a, b in zip(*seconds.values(), strict=True)),
        "steps_per_second": {name: each / statistics.median(x) for name, x in seconds.items()},
        **{name: side.times for name, side in sides.items()},
    }
