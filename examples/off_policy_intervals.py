"""How often each off-policy estimator's 95% interval holds the exact value, over many logs."""

import warnings

import pandas as pd

import jaxrl_course as rl

TASK, GAMMA = rl.make("GridWorld-v0", slip=0.1), 0.95
LOGS = [(3000, 0.2), (3000, 0.3), (3000, 0.5), (1000, 0.3)]  # episodes, and the logger's epsilon


def policies():
    """One that makes the logs, and one that IQL learns, which differs in rarely visited states."""
    logger = rl.run(rl.QLearning(gamma=GAMMA, epsilon=0.3), TASK, 50_000, progress=False).policy()
    logs = rl.Dataset.concatenate(
        [rl.record(logger, TASK, 30, epsilon=0.2), rl.record(logger, TASK, 600, 1, epsilon=1.0)]
    )
    return logger, rl.run(rl.preset("iql", TASK, dataset=logs), TASK, 2000, progress=False).policy()


def main(seeds=range(100, 160)):
    logger, policy = policies()
    exact = float(rl.planning.policy_evaluation(TASK, policy, GAMMA, horizon=60).start_value)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The logs do not cover")  # Those intervals are NaN.
        estimates = pd.concat(
            rl.evaluate_offline(rl.record(logger, TASK, size, seed, epsilon=epsilon), policy, GAMMA)
            for size, epsilon in LOGS
            for seed in seeds
        ).dropna(subset="low")
    held = (estimates["low"] <= exact) & (exact <= estimates["high"])
    table = held.groupby("estimator").agg(intervals="size", held="sum", share="mean")
    print(table.round(2).to_string())
    return table


if __name__ == "__main__":
    main()
