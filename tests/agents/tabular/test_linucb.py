"""LinUCB and its task."""

import jax
import numpy as np
import pytest
from helpers import KEY, quiet

import jaxrl_course as rl


def test_its_weights_are_those_of_ridge_regression():
    task, agent = rl.make("Recommend-v0", items=3, topics=2).for_run(KEY), rl.LinUCB(ridge=2.0)

    def step(state, key):
        after, metrics = agent.step(task, state, key, rl.Clock(0, 1))
        pulled = (after.extra["inverse"] != state.extra["inverse"]).any((1, 2))
        return after, (state.lanes.obs[0], pulled, metrics["episode_return"].total)

    state, seen = jax.lax.scan(step, agent.init(task, KEY), jax.random.split(KEY, 300))
    tastes, pulled, rewards = map(np.asarray, seen)
    assert (pulled.sum(1) == 1).all()
    for arm in range(3):
        x = np.column_stack([tastes, np.ones(300)])[pulled[:, arm]]
        right = np.linalg.solve(x.T @ x + 2 * np.eye(3), x.T @ rewards[pulled[:, arm]])
        np.testing.assert_allclose(state.params[arm], right, atol=1e-4)


def test_clicks_and_regret_by_hand():
    """With one topic, a taste is 1 or -1."""
    task = rl.make("Recommend-v0", appeal=[[0.3, 0.5], [0.0, 0.6]])
    keys = jax.random.split(KEY, 4000)
    states, tastes = jax.vmap(task.reset)(keys)
    _, steps = jax.vmap(task.step, (0, None, 0))(states, 0, jax.random.split(keys[0], 4000))
    likes = tastes[:, 0] > 0
    np.testing.assert_allclose(steps.info["regret"], np.where(likes, 0, 0.4), atol=1e-6)
    clicks = [steps.reward[likes].mean(), steps.reward[~likes].mean()]
    np.testing.assert_allclose(clicks, [0.8, 0.2], atol=0.03)
    with pytest.raises(ValueError, match=r"appeal must be finite, of shape \(items, topics"):
        rl.make("Recommend-v0", appeal=[0.1, 0.2])


@pytest.mark.trains
def test_regret_is_sublinear_and_below_that_of_a_bandit_with_no_context():
    found = {}
    for name, settings in (("linucb", {}), ("ucb", {"confidence": 0.5})):
        agent, seeds = rl.preset(name, **settings), range(1000, 1032)
        curves = quiet(agent, "Recommend-v0", 20_000, seeds, eval_episodes=0).curves
        total = 200 * curves.pivot(index="step", columns="run", values="regret").cumsum()
        power = np.log10(total.loc[20_000] / total.loc[2_000])
        found[name] = rl.stats.mean(total.loc[20_000]), rl.stats.mean(power)
        print(f"SCORE {name}: regret {found[name][0]}, growing as the power {found[name][1]}")
    assert found["linucb"][1].high < 0.6 < 0.9 < found["ucb"][1].low
    assert 5 * found["linucb"][0].high < found["ucb"][0].low
