"""A user's names and text never replace ours, nor ours theirs."""

import jax.numpy as jnp
from helpers import Counter, quiet

import jaxrl_course as rl

TINY = rl.PPO(hidden=(8,), num_envs=4, rollout_length=8, epochs=1, minibatches=1)


class Shop(Counter):
    ends_at = 2
    high: float = 1.0
    rent: float = 1.0

    def step(self, time, action, key):
        time, seen = super().step(time, action, key)
        measures = {"rent": 10 * self.rent, "seed": 3.0, "entropy": 4.0, "episode_length": 5.0}
        return time, seen._replace(info=measures | {"hit_rate": action / action})


def test_settings_measures_and_metrics_each_keep_a_column():
    sweep = [{"high": 6.0, "rent": 2.0}, {"high": 7.0, "rent": 3.0}]
    result = quiet(TINY, Shop(), 64, sweep=sweep, eval_episodes=2, log_points=1)
    assert result.summary()["task.high"].tolist() == [6, 7]
    assert result.best().keys() == {"high", "rent"}
    right = {"task.high": 7, "rent": 3, "metric.rent": 60, "seed": 0, "metric.seed": 6}
    right |= {"entropy": 8, "episode_length": 2, "task.episode_length": 10}
    for table in (result.runs, result.curves, result.evaluate(2)):
        assert table.iloc[-1][[*right]].to_dict() == right
    assert 0 < result.curves["agent.entropy"][0] < jnp.log(2.001)
    assert not result.diverged.any()  # though a measure is 0 / 0 in some episodes


def test_the_command_line_reads_a_word_by_its_place(jaxrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lake = "gymnasium/FrozenLake-v1", "--task", "map_name=8x8", "--steps", 4, "--eval-episodes", 0
    assert jaxrl("train", "--out", "ppo", "sarsa", *lake, "--epsilon", 0.5)[0] == 0
    result = rl.load("ppo")
    assert (type(result.agent()), result.task().observation_space) == (rl.SARSA, rl.Discrete(64))
