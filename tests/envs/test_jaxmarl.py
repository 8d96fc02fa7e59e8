"""JaxMARL's adapter beside the library. It needs the extra, and runs in `make test-all`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_identical, interrupted, quiet, random_policy

import jaxrl_course as rl

jaxmarl = pytest.importorskip("jaxmarl")
pytestmark = pytest.mark.slow
BASELINE = -19.95
SPREAD = "jaxmarl/MPE_simple_spread_v3"


@pytest.mark.parametrize("name", ["MPE_simple_spread_v3", "MPE_simple_speaker_listener_v4"])
def test_an_episode_is_the_librarys_and_ends_by_its_time_limit(name):
    length = 26
    env, task = jaxmarl.make(name), rl.make(f"jaxmarl/{name}")
    (their_obs, theirs), (ours, obs) = env.reset(jax.random.key_data(KEY)), task.reset(KEY)
    for t in range(length):
        for i, agent in enumerate(env.agents):
            size = len(their_obs[agent])
            np.testing.assert_allclose(obs["obs"][i, :size], their_obs[agent], atol=1e-5)
            assert not obs["obs"][i, size:].any()
        key = jax.random.fold_in(KEY, t)
        action = jax.random.randint(key, (task.agents,), 0, 3)
        given = jax.random.key_data(key), theirs, dict(zip(env.agents, action, strict=True))
        their_obs, theirs, rewards, dones, _ = env.step_env(*given)
        ours, (obs, reward, terminated, truncated, _) = task.step(ours, action, key)
        np.testing.assert_allclose(reward, [rewards[agent] for agent in env.agents], atol=1e-5)
        assert (terminated, truncated, dones["__all__"]) == (False, *[t == length - 1] * 2)
    assert task.max_steps_in_episode == length


def test_agents_with_fewer_actions_are_masked():
    _, obs = rl.make("jaxmarl/MPE_simple_speaker_listener_v4").reset(KEY)
    assert obs["action_mask"].sum(1).tolist() == [3, 5]


@pytest.mark.parametrize(
    ("id", "settings", "limit", "terminates"),
    [
        (SPREAD, {"num_agents": 2, "action_type": "Continuous"}, 40, False),
        ("jaxmarl/overcooked", {"layout": "coord_ring"}, 7, False),
        ("jaxmarl/HeuristicEnemySMAX", {"scenario": "3m"}, 2, False),
        ("jaxmarl/HeuristicEnemySMAX", {"scenario": "3m"}, 300, True),
    ],
)
def test_a_time_limit_is_not_a_termination(id, settings, limit, terminates):
    task = rl.make(id, **settings, max_steps_in_episode=limit)
    played = rl.collect(task, random_policy(task), KEY, episodes=4, record=True)
    assert played.steps.terminated.any() == terminates
    assert terminates or (played.totals["episode_length"] == limit).all()


def test_own_objects_are_taken_or_refused_by_name():
    from jaxmarl.wrappers.baselines import LogWrapper

    env = jaxmarl.make("MPE_simple_spread_v3", num_agents=2, max_steps=9)
    assert (rl.make(env).agents, rl.make(env).max_steps_in_episode) == (2, 10)
    with pytest.raises(ValueError, match="LogWrapper wraps an environment"):
        rl.make(LogWrapper(env))
    with pytest.raises(ValueError, match="CoinGame is not of mpe"):
        rl.make(jaxmarl.make("coin_game"))
    with pytest.raises(ValueError, match="Unknown layout"):
        rl.make("jaxmarl/overcooked", layout="kitchen")
    assert jnp.shape(rl.make(env).reset(KEY)[1]["agent"]) == (2,)


def test_a_run_resumes_exactly(tmp_path):
    experiment = rl.MAPPO(hidden=(8,), num_envs=4, rollout_length=16), SPREAD, 6400
    interrupted(*experiment, directory=tmp_path, eval_episodes=4)
    assert_identical(rl.resume(tmp_path, progress=False), quiet(*experiment, eval_episodes=4))


@pytest.mark.parametrize("agent", ["ippo", "mappo"])
def test_simple_spread_is_within_a_tenth_of_the_librarys_baseline(agent):
    """That baseline is a training return, of sampled actions. docs/scores.md has its source."""
    result = quiet(agent, SPREAD, seeds=[1000, 1001])
    sampled = [
        rl.collect(result.task(), result.policy(run), KEY, episodes=1024).totals["episode_return"]
        for run in range(2)
    ]
    print(f"SCORE {agent} {SPREAD}: sampled {np.mean(sampled, 1)}, likeliest {result.returns}")
    assert np.mean(sampled) >= 1.1 * BASELINE
