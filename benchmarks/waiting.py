"""What waiting costs, and what not waiting costs."""

from typing import Any

import jax
import numpy as np

import jaxrl_course as rl
from jaxrl_course.analysis.plots.style import legend, panels
from jaxrl_course.bench import figures, straggler
from jaxrl_course.rollout.episodes import play_new

LAGS = [0, 1, 4, 16, 64]


def first_finishers(name: str) -> dict[str, str]:
    """256 environments refill, and only the first 256 episodes to finish are kept."""
    task, policy = straggler.workload(name)
    play = jax.jit(lambda key: play_new(task, policy, key, 2048, 256, explore=True))
    kept, every = [], []
    for seed in range(16):
        episodes = play(jax.random.key(seed))
        length = np.asarray(episodes.totals["episode_length"])
        kept.append(length[np.argsort(episodes.finished_at, stable=True)[:256]].mean())
        every.append(length.mean())
    return {"first to finish": str(rl.stats.mean(kept)), "all": str(rl.stats.mean(every))}


def collectors() -> dict[str, Any]:
    rows = straggler.on_device(list(straggler.DISTRIBUTIONS), [4, 32, 256], 3)
    rows += straggler.on_device(list(straggler.DISTRIBUTIONS), [4096], 1)
    rows += straggler.on_device(list(straggler.HALF_TRAINED), [32, 256], 1)
    uneven = np.random.default_rng(0).lognormal(0, 1, 32)
    timelines = {
        f"real workers, {mode}": rl.stragglers.run_workers(0.1 * uneven, 4, mode)
        for mode in ("barrier", "refill")
    }
    return {
        "device": rows,
        "host, 1 1 2 8": straggler.on_host([1, 1, 2, 8], 4, 2.0),
        "host, 32 log-normal": straggler.on_host(uneven, 4, 2.0),
        "mean length of episodes": {
            name: first_finishers(name) for name in ("log-normal", "CartPole-v1")
        },
        "pictures": {
            "collectors": figures.collectors(rows),
            "timeline": rl.plotting.timelines(timelines),
        },
    }


def lag() -> dict[str, Any]:
    sweep = {"vtrace": [True, False], "policy_lag": LAGS}
    plain = {"layer_norm": False, "stagger_episodes": False, "gamma": 0.99, "entropy_coef": 0.01}
    table = rl.run(
        rl.preset("impala", "CartPole-v1", **plain),
        "CartPole-v1",
        400_000,
        range(1000, 1016),
        sweep=sweep,
        eval_episodes=32,
        progress=False,
    ).summary()
    (ax,) = panels()
    for vtrace, part in table.groupby("vtrace"):
        label = "V-trace" if vtrace else "no correction"
        ax.plot(range(len(LAGS)), part["iqm"], "o-", label=label)
        ax.fill_between(range(len(LAGS)), part["low"], part["high"], alpha=0.2)
    ax.set(
        xticks=range(len(LAGS)),
        xticklabels=LAGS,
        xlabel="policy lag (updates)",
        ylabel="final return: IQM and 95% interval",
        ylim=(0, 520),
    )
    legend(ax)
    return {"final return": table.to_dict("records"), "pictures": {"lag": ax.figure}}
