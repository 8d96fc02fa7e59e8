"""What the manual warns of is so, and the manual says it."""

import ast
import re
import tomllib

import numpy as np
import pytest
from helpers import ROOT, quiet
from packaging.requirements import Requirement

import jaxrl_course as rl


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_winners_curse():
    experiments = np.random.default_rng(0).normal(size=(600, 16, 8))
    scores = np.sort(experiments)[..., 2:6].mean(-1)
    winners = [runs[best] for runs, best in zip(experiments, scores.argmax(1), strict=True)]
    too_high = np.mean([rl.stats.iqm(runs).low > 0 for runs in winners])
    print(f"SCORE winners whose interval is above the truth: {too_high}")
    assert too_high > 4 * 0.025
    assert "fresh seeds" in rl.Result.best.__doc__
    assert re.search(r"winner's curse.*fresh seeds", page("experiments.md"))


def test_early_curves_favour_short_episodes():
    agent = rl.A2C(hidden=(), num_envs=64, learning_rate=1e-9)
    result = quiet(agent, "FourRooms-misc", 64 * 1024, log_points=8, eval_episodes=0)
    returns = result.curves["episode_return"].dropna()
    assert returns.iloc[0] == 1
    assert returns.min() < 0.5
    assert "Early points favour short episodes" in page("experiments.md")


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
