"""Options reach the goal sooner than single moves do, while little has been learned.

A random option crosses a room, and a random move goes nowhere. Each method has its best step size.
The measure is the mean length of a run's first ten episodes, of at most 1,000 steps each.
"""

import jaxrl_course as rl

SEEDS, EPISODES = 100, 10


def main():
    agents = {
        "Q-learning": rl.QLearning(gamma=0.9),
        "SMDP": rl.Options(gamma=0.9, intra_option=False),
        "intra-option": rl.Options(gamma=0.9),
    }
    # With a point for every step, no two episodes share one.
    steps = 1000 * EPISODES
    options = {"log_points": steps, "eval_episodes": 0, "progress": False}

    def first_episodes(agent, seeds):
        curves = rl.run(agent, "FourRooms-v0", steps, seeds, **options).curves
        first = curves.dropna(subset="episode_length").groupby("run").head(EPISODES)
        return rl.stats.mean(first.groupby("run")["episode_length"].mean())

    found = {}
    for name, agent in agents.items():
        tried = [agent.replace(learning_rate=rate) for rate in (0.125, 0.25, 0.5, 1.0)]
        best = min(tried, key=lambda agent: first_episodes(agent, SEEDS).value)
        found[name] = first_episodes(best, range(1000, 1000 + SEEDS))
        print(f"{name:12} step size {best.learning_rate:<5}  steps to the goal {found[name]}")
    return found


if __name__ == "__main__":
    main()
