"""Language models: a GRPO step beside TRL's, learning sums, and refilling beside waiting."""

import statistics
import sys
from typing import Any

import numpy as np
from peers.workloads import BARE_SUM, SUMS, TERSE_SUM, sum_reward, sum_rows
from sides import ROUNDS, TRL, Side, take_turns

import jaxrl_course as rl
from jaxrl_course.bench.generation import waiting_and_refilling


def beside_trl() -> dict[str, Any]:
    """The steps that follow each side's first, which compiles or warms up."""
    sides = {f"TRL, {x}": Side(TRL, "with_trl.py", "sums", x) for x in ("float32", "bfloat16")}
    sides["ours"] = ours = Side(sys.executable, "with_ours_language.py", "sums")
    take_turns(list(sides.values()), ROUNDS)
    return {
        label: {
            "first_step_seconds": side.compile_seconds,
            "seconds": side.times,
            "median_seconds": statistics.median(side.times),
            "ours_over_it": np.median(np.divide(side.times, ours.times)),
            "peak_gib": side.ask("stop") / 2**30,
        }
        for label, side in sides.items()
    }


def sums() -> dict[str, Any]:
    """Three seeds of 992 conversations, with the settings of `SUMS` and with the defaults."""
    model, found = rl.language.load(SUMS["model"]), {}
    chosen = {name: SUMS[name] for name in ("lora_targets", "learning_rate")}
    for question, settings in ((BARE_SUM, chosen), (BARE_SUM, {}), (TERSE_SUM, {})):
        rows, unseen = sum_rows(question)
        limit = SUMS["max_new_tokens"]
        task = rl.language.Chat(rows, sum_reward, eval_rows=unseen, max_new_tokens=limit)
        result = rl.run(rl.language.GRPO(model, **settings), task, 992, seeds=3, progress=False)
        policies = [result.policy(run) for run in range(3)]
        found[f"{question} {settings}"] = {
            "unseen_rows": len(unseen),
            "greedy_before": float(rl.evaluate(model, task)["episode_return"].mean()),
            "greedy_after": result.returns.tolist(),
            "sampled_before": rl.record(model, task, 2 * len(unseen)).returns.mean(),
            "sampled_after": [rl.record(x, task, 2 * len(unseen)).returns.mean() for x in policies],
            "seconds_a_seed": result.train_seconds / 3,
        }
    return found


def refilling() -> dict[str, Any]:
    model = rl.language.load(SUMS["model"])
    return {"rows": waiting_and_refilling(model, ["log-normal", "pareto"], [16], 1)}
