"""The engine against itself: each figure is a ratio of timings that took turns."""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl_course as rl
from jaxrl_course.backends.layers import convolve, stock_convolution
from jaxrl_course.bench import figures, measure, throughput
from jaxrl_course.compiled import program

TASK = "CartPole-v1"


def seconds(*args: Any, **options: Any) -> Callable[[], float]:
    return lambda: rl.run(*args, **{"eval_episodes": 0, "progress": False, **options}).train_seconds


def ratio(
    first: Callable[[], float], second: Callable[[], float], rounds: int = 9
) -> dict[str, float]:
    times = [(first(), second()) for _ in range(rounds)]
    a, b = map(statistics.median, zip(*times, strict=True))
    return {"ratio": a / b, "first_seconds": a, "second_seconds": b}


def convolution() -> dict[str, Any]:
    """A small convolution's gradient as XLA has it, over patches times a matrix."""
    images, kernel = jnp.ones((256, 10, 10, 4)), jnp.ones((3, 3, 4, 16))

    def timing(convolve: Callable[..., Any]) -> Callable[[], float]:
        gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(convolve(x, w, (1, 1))).sum()))
        return lambda: measure.timed(lambda: gradient(kernel, images))[0]

    return {"stock over ours": ratio(timing(stock_convolution), timing(convolve), 99)}


def overhead() -> dict[str, Any]:
    agent, task, steps = rl.preset("ppo", TASK), rl.make(TASK), rl.preset_steps("ppo", TASK)
    devices = jax.device_count()
    keys = jax.random.split(jax.random.key(0), (devices, 32))
    bare = jax.pmap(jax.vmap(lambda key: rl.train(agent, task, key, steps))).lower(keys).compile()
    sweep = {"learning_rate": [1e-3 * (i + 1) for i in range(16)]}
    found = {
        "run over pmap(vmap(train))": ratio(
            seconds(agent, task, steps, 32 * devices, progress=True),
            lambda: measure.timed(lambda: bare(keys))[0],
        )
    }
    before = program._compile.cache_info().misses
    found["16 x 16 sweep over 256 seeds"] = ratio(
        seconds(agent, task, steps // 4, 16, sweep=sweep), seconds(agent, task, steps // 4, 256)
    )
    found["programs compiled for both"] = program._compile.cache_info().misses - before

    def wall(saves: bool) -> float:
        """A whole call of some seconds, which saves far more often than once a minute."""
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            seconds(agent, task, steps, 256, directory=folder if saves else None)()
            return time.perf_counter() - began

    return found | {
        "with a run folder over without": ratio(lambda: wall(True), lambda: wall(False))
    }


def scaling() -> dict[str, Any]:
    agent, found = rl.preset("ppo", TASK), {}
    base = {"agent": agent, "task": TASK, "steps": 32_768, "seeds": 12}
    wider = {"agent": agent.replace(num_envs=10 * agent.num_envs), "steps": 327_680}
    for name, change in {
        "seeds": {"seeds": 120},
        "environments": wider,
        "steps": {"steps": 327_680},
    }.items():
        large, small = (
            measure.training_mib(rl.run(**x | {"steps": 1}, eval_episodes=0, progress=False))
            for x in (base | change, base)
        )
        found[f"ten times the {name}"] = ratio(seconds(**base | change), seconds(**base)) | {
            "memory_ratio": large / small
        }
    return found


def replay() -> dict[str, Any]:
    """With 1,024 environments even the large buffer fills, so that its draws miss the cache.

    A run of one iteration measures the allocation, which is no part of a step's cost.
    """
    found = {}
    for name, (agent, steps) in {
        "W3's 8 environments": (rl.DQN(), 100_000),
        "1,024 environments": (rl.DQN(num_envs=1024), 10_240_000),
        "1,024 environments, prioritised": (rl.DQN(num_envs=1024, prioritized=True), 10_240_000),
    }.items():
        pair = [agent.replace(buffer_size=size) for size in (5_120_000, 51_200)]
        whole, setup = (ratio(*(seconds(x, TASK, n, 2) for x in pair), 5) for n in (steps, 1))
        large, small = (whole[k] - setup[k] for k in ("first_seconds", "second_seconds"))
        found[f"{name}: 100 times the buffer"] = {
            "ratio": large / small,
            "ratio_with_allocation": whole["ratio"],
            "allocation_seconds": setup["first_seconds"],
        }
    return found


def curves() -> dict[str, Any]:
    """`jaxrl bench throughput` and `jaxrl bench seeds`."""
    rates = throughput.throughput(
        ["environment", "ppo", "dqn", "sac"], None, [1, 16, 256, 16_384], 0.3, 3
    )["rows"]
    seeds = throughput.seeds("ppo", TASK, [1, 16, 128, 1024], None, None, 2)["rows"]
    pictures = {"throughput": figures.throughput(rates), "seeds": figures.seeds(seeds)}
    return {"throughput": rates, "seeds": seeds, "pictures": pictures}
