"""Double Q-learning lowers overestimation, in a table and in a network.

From the start, action 0 leads to a casino whose eight bets each pay 1 or -1.2 with equal odds.
Its true value is -0.1, and the maximum over eight noisy estimates is higher.

Double DQN's second opinion is its target network, so that must be old enough to have errors of its
own. With a `target_period` of 64, it overestimates as much as DQN does.
"""

import numpy as np

import jaxrl_course as rl


def casino():
    transitions, rewards = np.zeros((4, 8, 4)), np.zeros((4, 8, 4))
    transitions[0, 0, 1] = transitions[0, 1:, 2] = 1
    transitions[1:, :, 2:] = 0.5
    rewards[1, :, 2], rewards[1, :, 3] = 1.0, -1.2
    return rl.TableTask(transitions, rewards, terminal=[False, False, True, True])


def main():
    task = casino()
    truth = rl.planning.value_iteration(task, 1.0).action_values[0, 0]
    deep = {
        "hidden": (32,),
        "gamma": 1.0,
        "batch_size": 16,
        "learning_rate": 0.02,
        "target_period": 1024,
    }
    deep |= {"epsilon_end": 1.0, "anneal_learning_rate": False, "normalize_rewards": False}
    agents = {
        "Q-learning": rl.QLearning(gamma=1.0, epsilon=1.0),
        "double Q-learning": rl.DoubleQLearning(gamma=1.0, epsilon=1.0),
        "DQN": rl.DQN(double=False, **deep),
        "double DQN": rl.DQN(double=True, **deep),
    }
    found = {}
    for name, agent in agents.items():
        result = rl.run(agent, task, steps=10_000, seeds=96, eval_episodes=0, progress=False)
        found[name] = rl.stats.mean([result.policy(i).outputs(0)[0][0] - truth for i in range(96)])
        print(f"{name:18} overestimates by {found[name]}")
    return found


if __name__ == "__main__":
    main()
