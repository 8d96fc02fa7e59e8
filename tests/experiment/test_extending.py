"""A finished folder given more steps or more seeds."""

import json
import signal

import numpy as np
import pandas as pd
import pytest
from helpers import EXACT, assert_identical, assert_same_states, quiet

import jaxrl_course as rl

TASK = rl.make("GridWorld-v0", slip=0.2, max_steps_in_episode=20)
CONSTANT = {"hidden": (8,), "anneal_learning_rate": False}
PPO = rl.PPO(**CONSTANT, num_envs=8, rollout_length=16)
DQN = rl.DQN(**CONSTANT, epsilon_start=0.2, epsilon_end=0.2, buffer_size=512, warmup_steps=64)


def extended(folder, **options):
    return rl.resume(folder, progress=False, **options)


@pytest.mark.parametrize(
    ("agent", "lengths"),
    [
        (PPO, (500, 1500)),
        (DQN, (300, 790)),
        # These budgets end part way through an iteration, and the first two in the same one.
        (rl.REINFORCE(**CONSTANT, episodes=4), (81, 110, 333, 1000)),
        (rl.MonteCarlo(), (41, 59, 500)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_with_constant_schedules_it_equals_an_unbroken_run(agent, lengths, tmp_path):
    quiet(agent, TASK, lengths[0], 3, directory=tmp_path, eval_episodes=8)
    for steps in lengths[1:]:
        result, unbroken = (
            extended(tmp_path, steps=steps),
            quiet(agent, TASK, steps, 3, eval_episodes=8),
        )
        assert_same_states(result, unbroken)
        assert result.runs.equals(unbroken.runs)
        pd.testing.assert_frame_equal(result.curves, unbroken.curves, atol=1e-5)
    assert result.finished
    assert_identical(rl.load(tmp_path), result)
    assert all(x.name.isdecimal() for x in (tmp_path / "checkpoints" / "wave-0").iterdir())


def test_the_curve_keeps_to_its_rows_by_merging_them(tmp_path):
    options = {"seeds": 2, "log_points": 10, "evaluations": 2}
    quiet(rl.QLearning(), TASK, 300, **options, directory=tmp_path)
    result, unbroken = extended(tmp_path, steps=900), quiet(rl.QLearning(), TASK, 900, **options)
    pd.testing.assert_frame_equal(result.curves, unbroken.curves, atol=1e-5)
    assert result.evaluations["step"].unique().tolist() == [150, 300, 450, 900]
    # Windows of 90 cannot make the 100 of an unbroken run, so they make 180.
    steps = extended(tmp_path, steps=1000).curves["step"].unique().tolist()
    assert steps == [180, 360, 540, 720, 900, 1000]
    again = quiet(rl.QLearning(), TASK, 1000, **options, directory=tmp_path)
    assert again.curves["step"].unique().tolist() == steps


def test_a_schedule_is_stretched_over_the_new_total(tmp_path):
    class Watcher(rl.QLearning):
        def step(self, task, state, key, clock):
            return state, {"step_size": self.step_size(clock)}

    agent = Watcher(learning_rate=1.0, anneal_learning_rate=True)
    quiet(agent, TASK, 4, directory=tmp_path, eval_episodes=0)
    sizes = extended(tmp_path, agent=agent, steps=8).curves["step_size"]
    assert sizes.tolist() == [1, 0.75, 0.5, 0.25, 0.5, 0.375, 0.25, 0.125]


def test_an_extension_that_is_interrupted_resumes(tmp_path):
    agent = rl.QLearning(**EXACT)
    quiet(agent, TASK, 200, 2, directory=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        extended(
            tmp_path, steps=10**5, seeds=3, callback=lambda _: signal.raise_signal(signal.SIGINT)
        )
    assert not rl.load(tmp_path).finished
    assert_same_states(extended(tmp_path), quiet(agent, TASK, 10**5, 3))


def test_added_seeds_are_trained_and_the_old_ones_are_not(tmp_path):
    agent, sweep, seen = rl.QLearning(**EXACT), {"gamma": [0.5, 0.25]}, []
    first = quiet(agent, TASK, 300, [7, 3], sweep=sweep, directory=tmp_path)
    extended(tmp_path, seeds=3, callback=seen.append)
    result = extended(tmp_path, seeds=[3, 0], callback=seen.append)
    assert pd.concat(seen)["seed"].unique().tolist() == [8, 0]
    assert result.runs["seed"].tolist() == [7, 3, 8, 0] * 2
    np.testing.assert_array_equal(result.state(5).params, first.state(3).params)
    assert_identical(rl.load(tmp_path), quiet(agent, TASK, 300, [7, 3, 8, 0], sweep=sweep))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["earlier"] == [{"steps": 300, "seeds": 2}, {"steps": 300, "seeds": 3}]


def test_a_folder_never_shrinks_and_grows_only_when_asked(tmp_path):
    quiet(rl.QLearning(), TASK, 300, 2, directory=tmp_path)
    before = (tmp_path / "manifest.json").read_text()
    for options, message in [
        ({"steps": 200}, "at least 300"),
        ({"seeds": 1}, "at least 2"),
        ({"steps": 2**32}, r"the limit is 2\*\*31 - 1 iterations, each of 1 here"),
    ]:
        with pytest.raises(ValueError, match=message):
            extended(tmp_path, **options)
    with pytest.raises(ValueError, match=r"more steps or seeds with rl\.resume"):
        quiet(rl.QLearning(), TASK, 400, 2, directory=tmp_path)
    assert (tmp_path / "manifest.json").read_text() == before
