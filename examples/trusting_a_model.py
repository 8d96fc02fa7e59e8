"""How far a learned model can be trusted: over a long horizon, and under a hard search.

Each seed fits an ensemble to 200 random steps of ten pendulums. A model's errors feed on each other,
so they grow with the horizon. A search for the best plan also finds the plan that a model most
overrates, so the harder it searches, the more is promised and not paid. The members' mean is harder
to fool than one of them.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_course as rl

SEEDS, MEMBERS, STARTS, HORIZON, HOLD = 16, 5, 32, 32, 4
SEARCHES = (1, 8, 64, 512)  # plans tried


def play(task, key, plan):
    """The observations and rewards of a plan. A model and its task start alike from one key."""

    def step(state, action):
        state, step = task.step(state, action, key)
        return state, (step.obs, step.reward)

    return jax.lax.scan(step, task.reset(key)[0], jnp.repeat(plan, HOLD, axis=0))[1]


def from_one_start(task, models, key):
    shape = (max(SEARCHES), HORIZON // HOLD, 1)
    plans = jax.random.uniform(jax.random.fold_in(key, 1), shape, minval=-2, maxval=2)
    play_all = jax.vmap(play, (None, None, 0))
    true_obs, true_rewards = play_all(task, key, plans)
    obs, rewards = jax.tree.map(lambda *x: jnp.stack(x), *(play_all(x, key, plans) for x in models))
    paid, promised = true_rewards.sum(-1), rewards.sum(-1)

    found = {"error": jnp.linalg.norm(obs - true_obs, axis=-1).mean((0, 1))}
    for name, promise in (("one model", promised[0]), ("the ensemble", promised.mean(0))):
        # The plans are split into as many searches of each size as they will make.
        chosen = [promise.reshape(-1, n).argmax(1) + jnp.arange(0, len(plans), n) for n in SEARCHES]
        found[name] = jnp.array([(promise - paid)[best].mean() for best in chosen])
    return found


def main():
    task = rl.make("Pendulum-v1")
    agent = rl.MPC(
        members=MEMBERS,
        num_envs=10,
        warmup_steps=200,
        updates_per_step=1000,
        anneal_learning_rate=False,
    )
    result = rl.run(agent, task, 200, SEEDS, eval_episodes=0, progress=False)
    keys = jax.random.split(jax.random.key(0), STARTS)
    measure, each = jax.jit(jax.vmap(from_one_start, (None, None, 0))), []
    for run in range(SEEDS):
        models = [agent.model(task, result.state(run), member) for member in range(MEMBERS)]
        each.append(jax.tree.map(lambda x: x.mean(0), measure(task, models, keys)))
    found = jax.tree.map(lambda *x: np.stack(x), *each)

    for horizon in (1, 4, 16, 32):
        print(f"Error after {horizon:2} steps: {rl.stats.mean(found['error'][:, horizon - 1])}")
    for name in ("one model", "the ensemble"):
        for count, gaps in zip(SEARCHES, found[name].T, strict=True):
            print(f"The best of {count:3} plans by {name} is overrated by {rl.stats.mean(gaps)}")
    return found


if __name__ == "__main__":
    main()
