"""Runs on a host simulator share one program. Each is as it would be alone, and fails alone."""

import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import pandas as pd
import pytest
from helpers import quiet

import jaxrl_course as rl
from jaxrl_course.core.errors import SimulatorError
from jaxrl_course.envs.host import session

TINY = rl.PPO(hidden=(8,), num_envs=2, rollout_length=8, epochs=1, minibatches=1)
REPLAYING = rl.DQN(hidden=(8,), num_envs=2, warmup_steps=16, batch_size=8, updates_per_step=1)
CART_POLE = "gymnasium/CartPole-v1"


def assert_same(one, other):
    for table in ("curves", "runs"):
        ours, theirs = (getattr(x, table).query("seed == 2") for x in (one, other))
        ours, theirs = (
            x.filter(regex="^(?!run$|worker_)").reset_index(drop=True) for x in (ours, theirs)
        )
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "agent",
    [
        TINY,
        REPLAYING,
        rl.REINFORCE(hidden=(8,), num_envs=2, episodes=2),
    ],
    ids=["ppo", "dqn", "reinforce"],
)
def test_a_seed_does_not_depend_on_its_company(agent):
    task = rl.make(CART_POLE, max_steps_in_episode=30)
    alone, together = (quiet(agent, task, 192, x, eval_episodes=4) for x in ([2], 3))
    assert_same(alone, together)
    assert together.curves.groupby("seed")["episode_return"].mean().nunique() == 3


@pytest.mark.parametrize(
    ("agent", "settings"), [(REPLAYING, {"workers": 3}), (TINY, {"max_simulators": 4})]
)
def test_nor_on_the_workers_or_the_limit_on_simulators(agent, settings):
    task = rl.make(CART_POLE, max_steps_in_episode=30)
    alone = quiet(agent, task, 192, [2], eval_episodes=4)
    assert_same(alone, quiet(agent, task.replace(**settings), 192, 3, eval_episodes=4))


def test_one_call_steps_every_run_of_a_sweep(monkeypatch):
    calls, attempt = [], session.Session.attempt
    monkeypatch.setattr(session.Session, "attempt", lambda *x: calls.append(1) or attempt(*x))
    sweep = {"learning_rate": [1e-3, 1e-2]}
    quiet(TINY, CART_POLE, 32, 3, sweep=sweep, eval_episodes=0, callback=lambda _: calls.append(0))
    assert sum(calls) == 1 + 16


def test_a_sweep_reaches_the_simulators():
    sweep = {"sutton_barto_reward": [False, True]}
    result = quiet(TINY, CART_POLE, 16, 2, sweep=sweep, eval_episodes=2)
    assert (result.returns[:2] > 5).all()
    assert result.returns[2:].tolist() == [-1, -1]


def fragile(fault, flag, at=20):
    """The simulator whose seed is written in the file `flag` calls `fault` on a step."""

    class Fragile(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (1,))
        action_space = gymnasium.spaces.Discrete(2)
        steps = 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.seed = self.seed if seed is None else seed
            return np.zeros(1, np.float32), {}

        def step(self, action):
            self.steps += 1
            if self.steps == at and flag.exists() and str(self.seed) == flag.read_text():
                fault()
            return np.zeros(1, np.float32), 1.0, self.steps % 4 == 0, False, {}

    return Fragile


def doom(flag, seed, agent=TINY):
    """Write in `flag` the seed of a simulator of the run with this `seed`."""
    seen = []

    class Noted(fragile(None, flag)):
        def reset(self, *, seed=None, options=None):
            seen.append(seed)
            return super().reset(seed=seed)

    quiet(agent, Noted, 16, [seed], eval_episodes=0)
    flag.write_text(str([x for x in seen if x is not None][-1]))


@pytest.mark.filterwarnings("ignore:A simulator on the host cannot be saved")
@pytest.mark.parametrize(
    ("fault", "workers", "in_a_folder"),
    [(lambda: 1 / 0, 0, False), (lambda: os.kill(os.getpid(), signal.SIGKILL), 2, True)],
)
def test_the_other_runs_go_on_when_one_fails(fault, workers, in_a_folder, tmp_path):
    doom(flag := tmp_path / "flag", 1)
    task, folder = rl.make(fragile(fault, flag), workers=workers), tmp_path / "run"
    with pytest.raises(SimulatorError, match="That was in run 1") as caught:
        quiet(TINY, task, 96, 3, directory=folder if in_a_folder else None, eval_episodes=2)
    result = caught.value.result
    np.testing.assert_array_equal(result.returns, [4, np.nan, 4])
    assert result.runs["steps"][1] < 40
    if in_a_folder:
        flag.unlink()
        assert rl.resume(folder, task=task, progress=False).returns.tolist() == [4, 4, 4]


@pytest.mark.filterwarnings("ignore:A simulator on the host cannot be saved")
@pytest.mark.parametrize(("agent", "workers"), [(TINY, 0), (REPLAYING, 2)], ids=["ppo", "dqn"])
def test_a_step_that_hangs_ends_the_run_and_saves_it(agent, workers, tmp_path):
    doom(flag := tmp_path / "flag", 1, agent)

    def stick():
        while flag.exists():
            time.sleep(0.1)

    task = rl.make(fragile(stick, flag), step_timeout=5, workers=workers)
    folder = tmp_path / "run"
    try:
        with pytest.raises(SimulatorError, match=r"hangs.* 5 seconds.*step_timeout.*run 1"):
            quiet(agent, task, 48, 3, directory=folder, checkpoint_seconds=0, eval_episodes=2)
        assert 32 <= rl.load(folder, task=task).steps < 40
        flag.write_text("")  # The stuck step stays so, and no other gets stuck.
        patient = task.replace(step_timeout=None)
        assert rl.resume(folder, task=patient, progress=False).returns.tolist() == [4, 4, 4]
    finally:
        flag.unlink()


def test_a_script_whose_simulator_hangs_exits(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import time, gymnasium, jaxrl_course as rl\n"
        "class Stuck(gymnasium.Wrapper):\n"
        "    def step(self, action): time.sleep(1000)\n"
        "task = rl.make(lambda: Stuck(gymnasium.make('CartPole-v1')))\n"
        "rl.run(rl.A2C(hidden=()), task.replace(step_timeout=4), 100, eval_episodes=0)"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "has not returned for 4 seconds" in done.stderr
