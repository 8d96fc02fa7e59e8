"""What one update of a method may and may not change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Probes, quiet

import jaxrl_course as rl


def watched(kind, measure):
    """An agent class that logs `measure(agent, task, before, after)` at each step."""

    class Watched(kind):
        def step(self, task, state, key, clock):
            after, _ = super().step(task, state, key, clock)
            return after, measure(self, task, state, after)

    return Watched


def each_step(agent, task, iterations):
    steps = iterations * agent.steps_per_iteration(task)
    return jax.jit(lambda: rl.train(agent, task, KEY, steps, log_points=iterations))()[1]


def differ(first, second):
    changes = jax.tree.map(lambda x, y: (x != y).any(), first, second)
    return jnp.stack(jax.tree.leaves(changes)).any()


@pytest.mark.parametrize(("rate", "expected"), [(0.25, [0, 0, 0, 1] * 2), (1.5, [1, 2] * 4)])
def test_a_fraction_of_an_update_for_each_step(rate, expected):
    class Counting(rl.DQN):
        def learn(self, task, state, buffer, keys, clock):
            return state._replace(params=jax.tree.map(lambda x: x + 1, state.params)), {}

    def added(agent, task, before, after):
        return {"updates": (after.params["Dense_0"]["bias"] - before.params["Dense_0"]["bias"])[0]}

    agent = watched(Counting, added)(hidden=(), warmup_steps=0, updates_per_step=rate)
    assert each_step(agent, Probes(), 8)["updates"].tolist() == expected
    assert repr(rl.SAC(updates_per_step=2.0).updates_per_step) == "2"


def test_td3_moves_its_actor_and_targets_once_in_each_delay():
    def moved(agent, task, before, after):
        parts = {name: differ(before.params[name], after.params[name]) for name in before.params}
        return parts | {"targets": differ(before.target, after.target)}

    small = {"hidden": (8,), "warmup_steps": 0, "batch_size": 8, "updates_per_step": 1}
    found = each_step(watched(rl.TD3, moved)(policy_delay=3, **small), Probes(continuous=True), 9)
    assert found["critics"].tolist() == [1] * 9
    assert found["actor"].tolist() == found["targets"].tolist() == [0, 0, 1] * 3


class Doors(rl.Task):
    """One state and three actions, of which the last pays 1."""

    observation_space, action_space = rl.Discrete(1), rl.Discrete(3)

    def reset(self, key):
        return 0, 0

    def step(self, state, action, key):
        return 0, rl.TimeStep(0, action == 2, True)


@pytest.mark.parametrize("bound", [0.01, 0.5])
def test_trpo_goes_near_its_kl_bound_and_never_past_it(bound):
    def divergence(agent, task, before, after):
        old, new = (agent.policy(task, x).probabilities(jnp.array(0)) for x in (before, after))
        return {"kl": (old * jnp.log(old / new)).sum(), "best": new[2]}

    # At the larger bound the quadratic model is wrong, and only the line search keeps it.
    agent = watched(rl.TRPO, divergence)(hidden=(), target_kl=bound, damping=1e-3, epochs=1)
    found = each_step(agent, Doors(), 20)
    assert found["kl"].max() <= bound * 1.001
    assert found["kl"][0] > 0.4 * bound
    assert found["best"][-1] > 0.9


def test_sac_finds_the_temperature_that_gives_its_target_entropy():
    # The soft-optimal policy is softmax(reward / t), and the sweep asks for its entropy at two t.
    temperatures = np.array([0.3, 1.0])
    best = np.asarray(jax.nn.softmax(np.array([0, 0, 1]) / temperatures[:, None]))
    shares = -(best * np.log(best)).sum(-1) / np.log(3)
    agent = rl.SAC(hidden=(), learning_rate=0.03, initial_temperature=0.55, warmup_steps=64)
    agent = agent.replace(normalize_rewards=False, batch_size=32, buffer_size=1024)
    sweep = {"target_entropy_share": shares.tolist()}
    result = quiet(agent, Doors(), 4000, 1, sweep=sweep, eval_episodes=0)
    np.testing.assert_allclose(
        result.curves.groupby("run")["temperature"].last(), temperatures, rtol=0.02
    )
    for run in (0, 1):
        np.testing.assert_allclose(result.policy(run).probabilities(0), best[run], atol=0.01)
