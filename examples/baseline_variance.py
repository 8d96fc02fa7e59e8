"""A baseline lowers the variance of REINFORCE's gradient.

Each seed is trained part way on CartPole. Its policy and critic are then held still, and the
gradient is drawn from 64 fresh batches, with and without subtracting the critic.
"""

import jax
from jax.flatten_util import ravel_pytree

import jaxrl_course as rl


@jax.jit
def gradient_variance(agent, task, state):
    def gradient(key):
        episodes = agent.play(task, state, key)
        both, _ = jax.grad(agent.loss, argnums=2, has_aux=True)(task, state, state.params, episodes)
        return ravel_pytree(both["actor"])[0]

    return jax.lax.map(gradient, jax.random.split(jax.random.key(0), 64)).var(0).sum()


def main():
    task = rl.make("CartPole-v1", max_steps_in_episode=100)
    agent = rl.REINFORCE(hidden=(16,), episodes=8, entropy_coef=0.0, learning_rate=0.01)
    result = rl.run(agent, task, steps=20_000, seeds=16, eval_episodes=0, progress=False)
    found = {}
    for baseline in (False, True):
        variant = agent.replace(baseline=baseline)
        found[baseline] = rl.stats.mean(
            [gradient_variance(variant, task, result.state(i)) for i in range(16)]
        )
        print(f"baseline={baseline}: gradient variance {found[baseline]}")
    return found


if __name__ == "__main__":
    main()
