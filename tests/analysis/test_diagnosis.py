"""Runs that are broken on purpose are named rightly. Healthy ones raise no alarm."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Counter, quiet

import jaxrl_course as rl
from jaxrl_course.analysis.symptoms import RandomPlay, Record, Score, findings
from jaxrl_course.cli.main import main
from jaxrl_course.presets.lookup import PRESETS


class Poisoned(Counter):
    max_steps_in_episode = 5

    def step(self, time, action, key):
        time, step = super().step(time, action, key)
        return time, step._replace(reward=jnp.nan)


FAR = rl.GridWorld("S" + "." * 28 + "G", step_reward=0.0, max_steps_in_episode=25)
RAW = {"normalize_rewards": False}
KL, RANDOM, ENTROPY = "huge KL", "no better than random", "collapsed entropy"
CRITIC, VALUES = "critic explains nothing", "values beyond any possible return"
SATURATED, NO_REWARD = "saturated actions", "no reward ever seen"
BROKEN = {
    "no step size": (rl.PPO(learning_rate=1e-9), "CartPole-v1", 20_000, RANDOM),
    "all entropy": (rl.PPO(entropy_coef=100.0), "CartPole-v1", 20_000, RANDOM),
    "no future": (rl.SAC(gamma=0.0, updates_per_step=1), "Pendulum-v1", 8_000, RANDOM),
    "a wild softmax": (rl.A2C(learning_rate=3.0), "CartPole-v1", 20_000, ENTROPY),
    "a wild PPO": (rl.PPO(learning_rate=1.0), "Pendulum-v1", 20_000, KL),
    "no clipping": (rl.PPO(clip_range=100.0, epochs=30), "CartPole-v1", 20_000, KL),
    "no value loss": (rl.PPO(value_coef=0.0), "Pendulum-v1", 30_000, CRITIC),
    "huge rewards": (rl.PPO(reward_scale=1e4, **RAW), "Pendulum-v1", 30_000, CRITIC),
    "no target network": (
        rl.DQN(gamma=1.0, target_period=1, learning_rate=0.03, double=False, **RAW),
        "CartPole-v1",
        20_000,
        VALUES,
    ),
    "a wild TD3": (rl.TD3(learning_rate=0.3, updates_per_step=1), "Pendulum-v1", 6_000, SATURATED),
    "a wide Gaussian": (rl.PPO(initial_std=100.0), "Pendulum-v1", 20_000, SATURATED),
    "a goal too far": (rl.PPO(), FAR, 20_000, NO_REWARD),
    "a flag never reached": (rl.DQN(), "MountainCar-v0", 6_000, NO_REWARD),
    "a NaN": (rl.PPO(hidden=()), Poisoned(), 2_000, "diverged"),
}
QUICK = ("no step size", "no target network", "a NaN")


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.trains if x in QUICK else pytest.mark.slow) for x in BROKEN],
)
@pytest.mark.filterwarnings("ignore:.*runs diverged")
def test_a_broken_run_is_named(name):
    *experiment, problem = BROKEN[name]
    table = quiet(*experiment, seeds=range(1000, 1004)).diagnose().set_index("problem")
    print(f"DIAGNOSIS {name}: {table['runs'].to_dict()}")
    assert len(table["runs"][problem]) >= 3
    assert table["advice"].str.len().min() > 10


def test_a_sweeps_healthy_setting_is_left_out_and_a_folder_says_the_same(tmp_path):
    sweep = {"learning_rate": [0.5, 1e-30]}
    result = quiet("q-learning", "GridWorld-v0", 5000, 2, sweep=sweep, directory=tmp_path)
    table = result.diagnose()
    assert list(table) == ["runs", "problem", "evidence", "advice"]
    assert not {0, 1} & {run for runs in table["runs"] for run in runs}
    assert rl.load(tmp_path).diagnose().equals(table)


def test_the_command_line_prints_it(capsys):
    command = ["train", "q-learning", "GridWorld-v0", "--steps", "300"]
    command += ["--task", f"layout={FAR.layout}", "--task", "step_reward=0"]
    main(command)
    assert "Problem in 1 of 1 runs (0): no reward ever seen." in capsys.readouterr().out
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["diagnosis"][0]["runs"] == [0]


def problems(returns, evaluation, **curves):
    curves = {k: np.array(x, float) for k, x in (curves | {"episode_return": returns}).items()}
    scores = Score(evaluation, 128), Score(returns[-1], 100)
    random = RandomPlay(Score(20.0, 64), 10.0, 20.0)
    return [
        x.problem for x in findings(Record({}, curves, np.nan, *scores, random, False, 1, (0, 100)))
    ]


def test_the_signs_of_a_solved_task_are_no_fault():
    signs = {"entropy": [-9.0] * 50, "saturated_actions": [1.0] * 50, "q_value": [100.0] * 50}
    assert problems(np.linspace(20, 500, 50), 500, **signs) == []
    assert problems([500.0] * 50, 500) == []
    assert problems(np.linspace(20, 10, 50), 10, **signs) == [ENTROPY, SATURATED, RANDOM]


def test_a_policy_that_was_lost_or_is_stuck_without_noise_is_named():
    up = np.linspace(20, 500, 25)
    assert problems([*up, *up[::-1] + 40], 60) == ["forgot what it learned"]
    assert problems(np.linspace(20, 500, 50), 15) == [RANDOM]


# test_learning.py has the presets for classic control, and `make scores` diagnoses the long ones.
LONG = ("-v1", "MountainCar", "GridWorld", "MinAtar", "/")
BANDITS = ("epsilon-greedy", "optimistic", "ucb", "thompson", "gradient-bandit")
HEALTHY = [
    *((agent, task) for agent, task in PRESETS if not any(x in task for x in LONG)),
    *((agent, "Bandit-v0") for agent in BANDITS),
    *(("linucb", "Recommend-v0"), ("td", "RandomWalk-v0"), ("dpo", "Tokens-v0")),
    *(
        ("linear-sarsa", "MountainCar-v0"),
        ("dyna-q", "GridWorld-v0"),
        ("round-robin", "Routing-v0"),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "task"), HEALTHY)
def test_a_healthy_preset_raises_no_alarm(agent, task):
    assert quiet(agent, task, seeds=range(1000, 1002)).diagnose().to_dict("records") == []
