"""jaxrl-course beside its peers and its own last release, at equal work on equal cores."""

import statistics
import sys
from typing import Any

import jax
from peers.workloads import sized
from sides import BRAX, REJAX, SB3, Side, ours, released, take_turns

from jaxrl_course.backends.cpu import library
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.startup import cpu_cores

HEADLINE = ("W1", "W2", "W3-small", "W4-small")
OTHERS = ("PPO-deep", "PPO-wide", "PQN", "TD3", "solved", "solved-tuned")


def beside(name: str, layouts: list[Side], rounds: int, **more: Side) -> dict[str, Any]:
    """The peer's two fastest layouts in a trial go on, and the better one then counts."""
    if len(layouts) > 2:
        layouts = sorted(layouts, key=lambda side: side.ask("train"))
        for side in layouts[2:]:
            side.process.communicate()
    sides, layouts = {"ours": more.pop("ours", None) or ours(name), **more}, layouts[:2]
    take_turns([*sides.values(), *layouts], rounds)
    found = {label: side.finish() for label, side in sides.items()}
    layouts.sort(key=lambda side: statistics.median(side.times))
    peer = layouts[0].finish()
    layouts[-1].process.kill()
    measure = "solved_seeds_per_second" if name.startswith("solved") else "steps_per_second"
    ratios = {label: x[measure] / peer[measure] for label, x in found.items()}
    print(name, ratios, file=sys.stderr, flush=True)
    return {"ratios": ratios, **found, "peer": peer}


def rejax_layouts(name: str) -> list[Side]:
    """With several seeds, all of our devices, and on a CPU each way to batch a device's share."""
    seeds, count = sized(name, jax.default_backend())["seeds"], jax.device_count()
    batches = Hardware.current().batches_runs
    if seeds < count or (batches and count == 1):
        return [Side(REJAX, "with_rejax.py", name, "vmap")]
    share = seeds // count
    blocks = [0, *(n for n in (1, 2, 4) if n < share and share % n == 0 and not batches)]
    devices = {"JAX_NUM_CPU_DEVICES": str(count)}
    return [Side(REJAX, "with_rejax.py", name, str(block), **devices) for block in blocks]


def held_to_avx2(name: str) -> dict[str, Side]:
    """Only the kernel is held. The peer's XLA still has all of this machine's instructions."""
    wider = Hardware.current().kernel and "avx2" in library.available()[:-1]
    return {"avx2": ours(name, JAXRL_KERNEL="avx2")} if wider else {}


def rejax() -> dict[str, Any]:
    return {name: beside(name, rejax_layouts(name), 5, **held_to_avx2(name)) for name in HEADLINE}


def rejax_others() -> dict[str, Any]:
    return {name: beside(name, rejax_layouts(name), 2) for name in OTHERS}


def sbx() -> dict[str, Any]:
    return {
        name: beside(name, [Side(SB3, "with_sbx.py", name, period) for period in ("1", "8")], 2)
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
    side = seed_by_seed("Playground")
    take_turns([side, *layouts], 1)
    best, *others = sorted(layouts, key=lambda layout: layout.times)
    for other in others:
        other.process.communicate()
    return {"Playground": beside("Playground", [best], 2, ours=side)}


def sb3() -> dict[str, Any]:
    found, cores = {}, str(cpu_cores())
    for name in ("Gymnasium-CartPole", "Gymnasium-LunarLander"):
        choices = ("dummy", "1"), ("dummy", cores), ("subprocess", "1")
        layouts = [Side(SB3, "with_sb3_ppo.py", name, *choice) for choice in choices]
        found[name] = beside(name, layouts, 3, ours=seed_by_seed(name))
    return found


def release() -> dict[str, Any]:
    """Our speed over the last release's: the median of five rounds' ratios, then their range."""
    found = {}
    with released() as old:
        for name in ("W1", "W2", "W3", "W4", "Breakout", "PQN", "TD3"):
            sides = {"ours": ours(name)}
            sides |= {"off": ours(name, JAXRL_KERNEL="off")} if Hardware.current().kernel else {}
            sides |= held_to_avx2(name) if name == "Breakout" else {}
            theirs = ours(name, **old)
            take_turns([theirs, *sides.values()], 5)
            found[name] = {}
            for label, side in sides.items():
                ratios = [a / b for a, b in zip(theirs.times, side.times, strict=True)]
                found[name][label] = [statistics.median(ratios), min(ratios), max(ratios)]
            for side in (theirs, *sides.values()):
                side.process.communicate()
    return found
