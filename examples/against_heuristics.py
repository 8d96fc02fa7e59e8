"""PPO against the best tuned heuristic, on the warehouse and on routing.

Each heuristic is tuned by a grid search on seed 0. All are then scored on the same fresh seeds.
"""

import pandas as pd

import jaxrl_course as rl

GRIDS = {
    "Warehouse-v0": {
        "nearest-order": {
            "charge_below": [0.05, 0.1, 0.2, 0.3],
            "charge_until": [0.6, 0.8, 0.95],
            "deliver_at": [1.0, 2.0, 3.0, 4.0],
            "congestion_penalty": [0.0, 3.0, 6.0, 12.0],
            "queue_bonus": [0.0, 1.0, 2.0, 4.0],
        }
    },
    "Routing-v0": {
        "round-robin": {},
        "shortest-queue": {
            "by_latency": [False, True],
            "cost_weight": [0.0, 3.0, 10.0, 20.0, 30.0],
            "failure_weight": [0.0, 3.0, 10.0, 20.0, 30.0],
            "reject_above": [10.0, 20.0, 30.0, 45.0, 1e6],
        },
    },
}


def main(seeds=range(1000, 1008)):
    tables = {}
    for task, grids in GRIDS.items():
        results = {}
        for name, grid in grids.items():
            best = rl.run(name, task, steps=1, sweep=grid, progress=False).best()
            print(f"{name}, tuned: {best}")
            results[name] = rl.run(
                rl.preset(name, **best), task, steps=1, seeds=seeds, progress=False
            )
        results["ppo"] = rl.run("ppo", task, seeds=seeds, progress=False)
        means = {
            name: x.runs.loc[:, "episode_return":"diverged"].iloc[:, :-1]
            for name, x in results.items()
        }
        tables[task] = pd.DataFrame(
            {name: {k: rl.stats.mean(x[k]) for k in x} for name, x in means.items()}
        )
        print(tables[task].drop("episode_length").map(str).to_string(), end="\n\n")
    return tables


if __name__ == "__main__":
    main()
