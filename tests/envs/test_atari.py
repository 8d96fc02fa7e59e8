"""Atari games: the steps of ale-py's own vector environment, and the game's own scores."""

import json

import ale_py
import jax
import numpy as np
import pytest
from helpers import KEY, quiet, random_policy
from PIL import Image

import jaxrl_course as rl
from jaxrl_course.catalog import libraries
from jaxrl_course.envs.adapters.atari_task import reference_scores
from jaxrl_course.envs.host.session import seeds_of

TINY = {"network": "small", "hidden": (4,), "num_envs": 2}


def test_the_standard_protocol_is_the_default():
    task = rl.make("atari/Pong-v5")
    assert task.settings().items() >= {"repeat_action_probability": 0.25, "frameskip": 4}.items()
    assert (task.observation_space.shape, task.action_space.n) == ((4, 84, 84), 6)
    assert (
        task.max_steps_in_episode * 4 == task.replace(frameskip=1).max_steps_in_episode == 108_000
    )
    assert task.replace(full_action_space=True).action_space.n == 18
    roms = {x.replace("_", "").lower() + "-v5" for x in reference_scores()}
    assert len(roms & {x.lower() for x in libraries.adapter("atari").names()}) == 57


def test_it_steps_as_ale_does_and_clips_for_learning_only():
    """The library plays in its other mode, where the step after a game's last is its reset."""
    task = rl.make("atari/Asterix-v5")
    options = {"num_envs": 1, "rollout_length": 900, "record": True}
    found = rl.collect(task, random_policy(task), KEY, "stream", **options)
    steps = jax.tree.map(lambda x: np.asarray(x)[:, 0], found.steps._replace(carry=None))
    plain = {"noop_max": 0, "use_fire_reset": False, "reward_clipping": False}
    env = ale_py.AtariVectorEnv("asterix", 1, repeat_action_probability=0.25, **plain)
    keys = jax.random.key_data(jax.random.split(jax.random.split(KEY)[0], 1))
    obs, scores = env.reset(seed=seeds_of(np.asarray(keys)))[0], [0]
    for t, action in enumerate(steps.action):
        np.testing.assert_array_equal(steps.obs[t], obs[0])
        obs, points, terminated, _, _ = env.step(action[None])
        np.testing.assert_array_equal(steps.next_obs[t], obs[0])
        assert (steps.reward[t], steps.terminated[t]) == (np.sign(points[0]), terminated[0])
        scores[-1] += points[0]
        if terminated[0]:
            obs = env.step(action[None])[0]
            scores.append(0)
    mean = np.mean(scores[:-1])
    assert steps.obs.dtype == np.uint8
    assert found.totals["episode_return"] == pytest.approx(mean) != 0
    normalized = (mean - 210) / (8503.3 - 210)
    assert found.totals["human_normalized_score"] == pytest.approx(normalized, abs=1e-6)


def test_a_first_game_that_is_cut_short_begins_again():
    task, agent = rl.make("atari/Pong-v5", max_steps_in_episode=6), rl.PPO(**TINY)

    def rollout(task):
        state = agent.init(task, KEY)
        return agent.collect(task, state, agent.policy(task, state), KEY, 8)[1]

    steps = task._vec_env_class(task).call(jax.jit(rollout))
    assert np.argwhere(steps.truncated).tolist() == [[2, 1], [5, 0]]
    blank = ~np.asarray(steps.obs[:, :, 2]).any((2, 3))  # A game's first stack has one frame.
    assert np.argwhere(blank).tolist() == [[0, 0], [0, 1], [3, 1], [6, 0]]
    assert np.asarray(steps.next_obs[:, :, 2]).any((2, 3)).all()


def test_the_command_line_trains_resumes_reports_and_draws(jaxrl, tmp_path):
    sizes = "--num-envs 2 --buffer-size 64 --batch-size 4 --warmup-steps 8 --network small"
    train = f"train dqn atari/Pong-v5 --task max_steps_in_episode=12 --seeds 2 --steps 32 {sizes}"
    status, out, _ = jaxrl(*train.split(), "--eval-episodes", 2, "--out", tmp_path, "--json")
    assert status == 0
    assert json.loads(out)["summary"][0]["human_normalized_iqm"] == pytest.approx(20.7 / 35.3)
    with pytest.warns(UserWarning, match="new episodes"):
        result = rl.resume(tmp_path, steps=48, progress=False)
    np.testing.assert_allclose(result.runs["human_normalized_score"], 20.7 / 35.3, rtol=1e-5)
    assert rl.compare({"dqn": [result]})["iqm"][0] == pytest.approx(20.7 / 35.3)
    assert jaxrl("render", tmp_path)[0] == 0
    with Image.open(tmp_path / "run-0.gif") as picture:
        assert picture.size == (160, 210)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "pqn", "dqn"])
def test_a_preset_trains_and_a_seed_is_the_same_in_company(name):
    task = rl.make("atari/Breakout-v5", max_steps_in_episode=50)
    small = {"warmup_steps": 32, "buffer_size": 128} if name == "dqn" else {"rollout_length": 8}
    agent = rl.preset(name, task, num_envs=4, **small)
    alone, together = (quiet(agent, task, 96, x, eval_episodes=2) for x in ([1], 2))
    losses = [x.curves.query("seed == 1")["value_loss"].dropna() for x in (alone, together)]
    assert len(losses[0]) > 2
    np.testing.assert_allclose(*losses, rtol=1e-3)


@pytest.mark.parametrize(
    ("id", "settings", "words"),
    [
        ("atari/Pnog-v5", {}, "Nearest: atari/Pong-v5"),
        ("Pong-v5", {}, "comes first: atari/Pong-v5"),
        ("atari/Pong-v5", {"frameskip": 0}, "frameskip must be greater than 0"),
        ("atari/Pong-v5", {"repeat_action_probability": 2}, "between 0 and 1"),
        ("atari/Pong-v5", {"img_width": 500}, "at most the screen's"),
        ("atari/Pong-v5", {"workers": 2}, "Unknown atari/Pong-v5 setting"),
    ],
)
def test_bad_input_is_named(id, settings, words):
    with pytest.raises(ValueError, match=words):
        rl.make(id, **settings)
