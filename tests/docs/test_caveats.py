"""What the manual promises of its estimates is so, and it states its departures."""

import ast
import re
import tomllib

import jax
import numpy as np
import pytest
from helpers import ROOT, quiet
from packaging.requirements import Requirement

import jaxrl_course as rl
from jaxrl_course.analysis import stats


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_interval_of_a_sweeps_winner_allows_for_its_luck():
    """Sixteen equal settings, whose true score is 0."""
    experiments = np.random.default_rng(0).normal(size=(600, 16, 8))
    scores = np.sort(experiments)[..., 2:6].mean(-1)
    winners = [runs[best] for runs, best in zip(experiments, scores.argmax(1), strict=True)]
    too_high = np.mean([stats.iqm_among(16, runs).low > 0 for runs in winners])
    print(f"SCORE winners whose interval is above the truth: {too_high}")
    assert too_high < 0.05

    sweep = {"epsilon": np.linspace(0.1, 0.9, 16)}
    result = quiet(rl.EpsilonGreedy(), "Bandit-v0", 4, 8, sweep=sweep, eval_episodes=1)
    assert result.summary()["low"][0] == stats.iqm_among(16, result.returns[:8]).low


def test_no_point_of_a_curve_is_of_the_quick_episodes_alone():
    """Only an episode that finds the goal ends before 500 steps, and it earns 1."""
    agent = rl.A2C(hidden=(), num_envs=64, learning_rate=1e-9)
    result = quiet(agent, "FourRooms-misc", 64 * 2048, log_points=16, eval_episodes=0)
    returns = result.curves["episode_return"]
    task, key = result.task(), jax.random.key(0)
    truth = rl.collect(task, result.policy(), key, episodes=1024).totals["episode_return"].mean()
    assert returns[:3].isna().all()
    assert np.abs(returns[3:] - truth).max() < 0.2  # over three standard errors of 64 episodes


@pytest.mark.parametrize(
    ("agent", "departure"), [("grpo", "no KL penalty"), ("cql", "no importance correction")]
)
def test_departures_from_the_papers_are_stated(agent, departure):
    assert re.search(rf"\| `{agent}` \|.*{departure}", page("agents.md"))


def test_dqns_stated_defaults_are_its_own_and_the_other_librarys_are_accepted():
    table = page("migrating.md").partition("## DQN's defaults")[2]
    rows = re.findall(r"\| `(\w+)` \| (\S+) \| (\S+) \|", table)
    ours, theirs = ({row[0]: ast.literal_eval(row[i]) for row in rows} for i in (1, 2))
    assert {"double", "gamma", "exploration_fraction", "updates_per_step"} <= ours.keys()
    assert ours.items() <= rl.DQN().settings().items()
    assert theirs.items() <= rl.DQN(**theirs).settings().items()


def test_pip_keeps_the_libraries_that_colab_has_loaded():
    colab = {"numpy": "2.1.3", "scipy": "1.16.3", "pandas": "2.2.3", "matplotlib": "3.10.0"}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = {x.name: x.specifier for x in map(Requirement, listed)}
    assert [name for name, version in colab.items() if version not in allowed[name]] == []
