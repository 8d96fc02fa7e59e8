"""MPC's planner and its learned model, on a task that a linear network can learn exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Counter, quiet

import jaxrl_course as rl


class Slide(rl.Task):
    """A push moves the position, which is the reward. Half of the bounds' width is 2."""

    max_steps_in_episode = 5
    action_space = rl.Box(-1.0, 3.0, (1,))

    def reset(self, key):
        x = jax.random.normal(key, (1,))
        return x, x

    def step(self, x, action, key):
        return x + action, rl.TimeStep(x + action, x[0] - 1.5 * action[0])


@pytest.fixture(scope="module")
def learned():
    agent = rl.MPC(hidden=(), members=2, horizon=4, action_hold=1, rounds=4, candidates=64)
    agent = agent.replace(gamma=1.0, num_envs=8, warmup_steps=800, updates_per_step=8)
    result = quiet(agent.replace(learning_rate=0.05), Slide(), 2000, eval_episodes=0)
    return result.agent(), result.state()


def test_the_model_is_a_task_that_steps_as_the_real_one(learned):
    agent, state = learned
    x, push = jnp.array([0.5]), jnp.array([2.5])
    for member in (None, 1):
        model = agent.model(Slide(), state, member)
        after, step = model.step(x, push, KEY)
        np.testing.assert_allclose([after[0], step.obs[0], step.reward], [3, 3, -3.25], atol=0.05)
    rl.check_task(model)
    assert model.max_steps_in_episode == 5
    with pytest.raises(ValueError, match=r"member must be below members \(2\)"):
        agent.model(Slide(), state, 2)
    with pytest.raises(ValueError, match="task must be a Task"):
        agent.model("Pendulum-v1", state)


def test_the_plan_is_the_best_one(learned):
    """Over four steps, a push earns 3, 2, 1 and 0 for each unit, and costs 1.5."""
    agent, state = learned
    plan = agent.policy(Slide(), state).network.plan(jnp.zeros(1))
    assert np.sign(plan[:, 0]).tolist() == [1, 1, -1, -1]
    assert agent.policy(Slide(), state).act([0.0])[0] > 2.5


def test_an_agent_trains_in_the_model_and_its_run_is_stored(learned, tmp_path):
    model = learned[0].model(Slide(), learned[1])
    agent = rl.PPO(hidden=(8,), num_envs=4, rollout_length=10)
    result = quiet(agent, model, 80, directory=tmp_path, eval_episodes=8)
    assert rl.load(tmp_path, task=model).returns == result.returns


def test_what_it_cannot_model_is_refused():
    with pytest.raises(ValueError, match="MPC needs one vector as its observation"):
        quiet("mpc", "Breakout-MinAtar")
    with pytest.raises(ValueError, match=r"elites \(8\) must be fewer than candidates"):
        rl.MPC(elites=8, candidates=8)
    rl.MPC().check(Counter())


@pytest.mark.slow
def test_it_swings_the_pendulum_up_within_3000_steps():
    result = quiet("mpc", "Pendulum-v1", seeds=range(1000, 1008), eval_episodes=64)
    print(f"SCORE mpc: {result.steps} steps, {np.median(result.returns):.1f}, {result.returns}")
    assert result.steps <= 3000
    assert np.median(result.returns) >= -200
