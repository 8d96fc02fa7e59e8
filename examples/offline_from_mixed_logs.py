"""CQL and IQL against behaviour cloning, on logs that are mostly of a poor policy."""

import jaxrl_course as rl

POOR_EPISODES = {"GridWorld-v0": 400, "Pendulum-v1": 160}


def mixed_logs(task):
    """A fifth or less from a trained policy; the rest from an untrained one."""
    agent = "dqn" if task == "GridWorld-v0" else "sac"
    good = rl.run(agent, task, eval_episodes=0, progress=False).policy()
    poor = rl.run("ppo", task, steps=1, eval_episodes=0, progress=False).policy()
    return rl.Dataset.concatenate(
        [rl.record(good, task, 40), rl.record(poor, task, POOR_EPISODES[task], seed=1)]
    )


def main(seeds=range(1000, 1008)):
    tables = {}
    for task in POOR_EPISODES:
        logs = mixed_logs(task)
        results = {
            name: rl.run(
                rl.preset(name, task, dataset=logs),
                task,
                rl.preset_steps(name, task),
                seeds,
                progress=False,
            )
            for name in ("bc", "cql", "iql")
        }
        tables[task] = rl.compare(results).set_index("name")
        print(
            f"{logs}, mean return {logs.returns.mean():.4g}\n{tables[task].round(2).to_string()}\n"
        )
    return tables


if __name__ == "__main__":
    main()
