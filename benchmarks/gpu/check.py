"""Compile every agent for H100s, with no card present, and hold the counts to their limits.

Arguments choose among the cases. These are the compiler's counts, and not timings.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
PEERS, RESULTS = HERE.parent / "peers", HERE.parent.parent / "runs" / "bench" / "gpu-check.json"
REJAX = Path(sys.prefix, "rejax")  # with the older gymnax that it needs
COMPARED = ("W1", "W2", "W3", "W4")
MOST_LAUNCHES = {"W1": 1770, "W3": 75, "W4": 200, "ppo:recurrent": 17_000}
# One loop plays batches until the steps are spent, and one ticks until the episodes have ended.
WHOLE_EPISODES = {"reinforce": 2, "grpo": 2, "monte-carlo": 2}
LANGUAGE_MODELS = {"1.5B": 1, "1.5B:all-weights": 1, "8B": 8, "8B:all-weights": 8}  # and cards
CARD_MIB = 0.75 * 80 * 1024  # what JAX takes of an H100 by default
PLANNED_OVER_XLA = (1.0, 1.5)


class Case(NamedTuple):
    name: str
    way: str  # "run" for rl.run, "train" for vmap(rl.train), "language", or "rejax"
    cards: int = 1


def cases() -> list[Case]:
    from count_ours import VARIANTS

    from jaxrl_course.catalog.registry import AGENTS

    in_train = (*COMPARED, "q-learning", "dqn:quarter", "td3:one-update")
    return [
        *(Case(name, "run", cards) for name in (*COMPARED, *AGENTS) for cards in (1, 4)),
        *(Case(name, "run") for name in VARIANTS),
        *(Case(name, "train") for name in in_train),
        *(Case(name, "language", cards) for name, cards in LANGUAGE_MODELS.items()),
        *(Case(name, "rejax") for name in COMPARED),
    ]


def measure(case: Case) -> dict[str, Any]:
    """In a process of its own, which gives its memory back and cannot stop the others."""
    script = f"count_{case.way if case.way in ('rejax', 'language') else 'ours'}.py"
    path = [REJAX] if case.way == "rejax" else []
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [*path, PEERS])),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, HERE / script, *map(str, case)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        return {"error": done.stderr[-2000:]}
    return json.loads(done.stdout.splitlines()[-1])


def faults(case: Case, found: dict[str, Any]) -> list[str]:
    if "error" in found:
        return [f"it does not compile:\n{found['error']}"]
    if case.way == "rejax":
        return []
    limits = {
        "launches": MOST_LAUNCHES.get(case.name, float("inf")),
        "open_loops": WHOLE_EPISODES.get(case.name, 0),
        "branches": 0,
        "mib": CARD_MIB,
    }
    over = [f"{k} is {found[k]:g}, over {most}" for k, most in limits.items() if found[k] > most]
    if found.get("copies_replay"):
        over.append("it copies its replay buffer")
    if found.get("copies_cache"):
        over.append("it copies its key-value cache")
    low, high = PLANNED_OVER_XLA
    if not low <= (ratio := found.get("planned_over_xla", low)) <= high:
        over.append(f"planned memory is {ratio:.2f} of XLA's")
    return over


def row(case: Case, found: dict[str, Any]) -> str:
    forms = {"launches": ",.1f", "open_loops": ".3g", "branches": ".3g", "mib": ",.0f"}
    forms["planned_over_xla"] = ".2f"
    cells = [format(found[k], form) if k in found else "" for k, form in forms.items()]
    return f"| {' | '.join([*map(str, case), *cells])} |"


def main(names: list[str]) -> None:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    sys.path.append(str(PEERS))
    from jaxrl_course.backends.startup import cpu_cores

    known = dict.fromkeys(case.name for case in cases())
    if strange := [name for name in names if name not in known]:
        sys.exit(f"Unknown cases {strange}. Known: {', '.join(known)}.")
    chosen, results, failed = [x for x in cases() if x.name in (names or known)], [], []
    print("For one iteration. The host is waited for at each open loop and each branch.\n")
    print("| Case | In | Cards | Launches | Open loops | Branches | MiB a card | Planned / XLA |")
    print("|---" * 8 + "|")
    with ThreadPoolExecutor(min(cpu_cores(), 8)) as pool:
        for case, found in zip(chosen, pool.map(measure, chosen), strict=True):
            print(row(case, found), flush=True)
            results.append(case._asdict() | found)
            failed += [f"{' '.join(map(str, case))}: {fault}" for fault in faults(case, found)]
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1))
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main(sys.argv[1:])
