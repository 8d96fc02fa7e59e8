"""To an independent learner, the task keeps changing, because the other agent is learning too.

In matching pennies, agent 0 wins if the coins match and agent 1 wins if they differ. If agent 1
shows heads with chance q, heads is worth 2q - 1 to agent 0. That value keeps changing its sign, so
what agent 0 has learned keeps going stale. It settles if agent 1 simply likes heads.
"""

import numpy as np

import jaxrl_course as rl

MATCH = np.array([[1.0, -1.0], [-1.0, 1.0]])
GAMES = {
    "an opponent who adapts": np.stack([MATCH, -MATCH]),
    "an opponent who likes heads": np.stack([MATCH, [[1.0, 0.0], [1.0, 0.0]]]),
}


def main():
    # With no hidden layer, the two agents share only a bias.
    agent = rl.IPPO(hidden=(), rollout_length=16, learning_rate=0.01, anneal_learning_rate=False)
    found = {}
    for name, payoffs in GAMES.items():
        game = rl.make("MatrixGame-v0", payoffs=payoffs)
        curves = rl.run(agent, game, 102_400, seeds=32, log_points=400, progress=False).curves
        value = 2 * curves.pivot(index="step", columns="run", values="agent_1_chose_0") - 1
        clear = np.sign(value[value.abs() > 0.25]).ffill()  # Sampling noise is about 0.06.
        found[name] = rl.stats.mean((clear.diff().abs() == 2).sum())
        print(f"Against {name}, agent 0's best action changes {found[name]} times")
    return found


if __name__ == "__main__":
    main()
