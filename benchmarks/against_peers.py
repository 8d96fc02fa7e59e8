"""jaxrl-course beside its peers and its own last release, at equal work on equal cores."""

import functools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from peers.workloads import sized
from processor import instruction_sets
from sides import (
    BRAX,
    REJAX,
    SB3,
    Side,
    compared,
    flops_of,
    on_each_instruction_set,
    ours,
    released,
    take_turns,
)

from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.startup import cpu_cores

HEADLINE = ("W1", "W2", "W3-small", "W4-small")
OTHERS = ("PPO-deep", "PPO-wide", "PQN", "TD3", "solved", "solved-tuned")


def fastest(layouts: list[Side]) -> Side:
    """The peer's best layout. The two that are fastest in a first trial get two more."""
    for keep, rounds in ((2, 1), (1, 2)):
        if len(layouts) > keep:
            take_turns(layouts, rounds)
            layouts.sort(key=lambda side: min(side.times))
            while len(layouts) > keep:
                layouts.pop().process.communicate()
    layouts[0].times.clear()
    return layouts[0]


def beside(name: str, layouts: list[Side], side: Side | None = None) -> dict[str, Any]:
    """Ours beside a peer, where the networks are too small a part for the peak to matter."""
    return compared({"peer": fastest(layouts), "ours": side or ours(name)}, ["peer"], "", None)


def jax_layouts(script: str, name: str, **variables: str) -> list[Side]:
    """With several seeds, all of our devices, and on a CPU each way to batch a device's share."""
    seeds, count = sized(name, jax.default_backend())["seeds"], jax.device_count()
    batches = Hardware.current().batches_runs
    if seeds < count or (batches and count == 1):
        return [Side(REJAX, script, name, "vmap", **variables)]
    share = seeds // count
    blocks = [0, *(n for n in (1, 2, 4) if n < share and share % n == 0 and not batches)]
    start = functools.partial(
        Side, REJAX, script, name, JAX_NUM_CPU_DEVICES=str(count), **variables
    )
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, map(str, blocks)))


def at_equal_work(
    script: str | None, names: Sequence[str], instructions: str, **variables: str
) -> dict[str, Any]:
    """Ours, our last release and the peer that `script` runs, all on the same instructions."""
    found = {}
    with released() as old:
        for name in names:
            sides = {"peer": fastest(jax_layouts(script, name, **variables))} if script else {}
            sides |= {"ours": ours(name, **variables), "release": ours(name, **variables, **old)}
            baselines = [label for label in sides if label != "ours"]
            found[name] = compared(sides, baselines, instructions, flops_of(name))
            print(name, instructions, found[name]["ours"], file=sys.stderr, flush=True)
    return found


rejax = on_each_instruction_set(functools.partial(at_equal_work, "with_rejax.py", HEADLINE))
memorax = on_each_instruction_set(
    functools.partial(at_equal_work, "with_memorax.py", ["recurrent"])
)


def rejax_others() -> dict[str, Any]:
    return at_equal_work("with_rejax.py", OTHERS, next(iter(instruction_sets())))


def release() -> dict[str, Any]:
    """Other sizes and tasks, beside the last release alone."""
    names = "PPO-deep", "Breakout", "SAC-wide"
    return at_equal_work(None, names, next(iter(instruction_sets())))


def sbx() -> dict[str, Any]:
    return {
        name: beside(name, [Side(SB3, "with_sbx.py", name, period) for period in ("1", "8")])
        for name in ("SAC-one", "SAC-wide")
    }


def seed_by_seed(name: str) -> Side:
    return Side(sys.executable, "with_ours_seed_by_seed.py", name)


def brax() -> dict[str, Any]:
    """Brax's trainer tries one device, and as many as we have. The faster goes on."""
    layouts = [
        Side(BRAX, "with_brax.py", "Playground", count, JAX_NUM_CPU_DEVICES=count)
        for count in sorted({"1", str(jax.device_count())} if Hardware.current().kernel else {"1"})
    ]
    return {"Playground": beside("Playground", layouts, seed_by_seed("Playground"))}


def sb3() -> dict[str, Any]:
    found, cores = {}, str(cpu_cores())
    for name in ("Gymnasium-CartPole", "Gymnasium-LunarLander"):
        choices = ("dummy", "1"), ("dummy", cores), ("subprocess", "1")
        layouts = [Side(SB3, "with_sb3_ppo.py", name, *choice) for choice in choices]
        found[name] = beside(name, layouts, seed_by_seed(name))
    return found


def pong() -> dict[str, Any]:
    formats = "channels_last", "contiguous_format"
    layouts = [Side(SB3, "with_sb3_atari.py", "Pong", x) for x in formats]
    return {"Pong": beside("Pong", layouts, Side(sys.executable, "with_ours_atari.py", "Pong"))}
