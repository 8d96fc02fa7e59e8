"""Population-based training (Jaderberg et al., 2017), from a list sweep and `start_from`.

Sixteen agents train side by side, with learning rates that are mostly too low. After each round
the worst quarter copy the best quarter, and change the rate that they copied. Every round uses
the program that the first one compiled.
"""

import numpy as np

import jaxrl_course as rl

AGENT = rl.PPO(hidden=(32,), anneal_learning_rate=False)
SIZE, ROUNDS, STEPS = 16, 8, 4096


def train(replaced):
    random = np.random.default_rng(0)
    rates, states = np.geomspace(1e-5, 1e-3, SIZE), None
    for seed in range(ROUNDS):
        sweep = [{"learning_rate": rate} for rate in rates]
        options = {"sweep": sweep, "start_from": states, "eval_episodes": 16, "progress": False}
        result = rl.run(AGENT, "CartPole-v1", STEPS, [seed], **options)

        ranked = np.argsort(-result.returns)  # A run that diverged comes last.
        parents, losers = np.arange(SIZE), ranked[SIZE - replaced :]
        parents[losers] = ranked[:replaced]
        states, rates = [result.state(parent) for parent in parents], rates[parents]
        rates[losers] *= 2 ** random.uniform(-1, 1, replaced)
    return result


def main():
    found = {"selected": train(SIZE // 4), "left alone": train(0)}
    for name, result in found.items():
        rate = result.runs["learning_rate"].median()
        print(f"{name}: mean return {result.returns.mean():.0f}, median learning rate {rate:.1e}")
    return found


if __name__ == "__main__":
    main()
