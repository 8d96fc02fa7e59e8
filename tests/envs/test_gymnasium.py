"""Simulators on the host: the same steps as Gymnasium's own, and failures that lose nothing."""

import json
import os
import signal
import subprocess
import sys
import time

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from helpers import KEY, interrupted, quiet, random_policy
from PIL import Image

import jaxrl_course as rl
from jaxrl_course.backends.hardware import STRATEGY
from jaxrl_course.core.errors import SimulatorError
from jaxrl_course.envs.host import session, worker

TINY = rl.PPO(hidden=(8,), num_envs=4, rollout_length=8, epochs=1, minibatches=1)


def clock(ends_at=10**6, fault=None, flag=None):
    """Builds an environment that pays 1 a step, and shows its time and a draw for the episode.

    While the file `flag` exists, its 100th step calls `fault`. A class inside a function is sent
    to workers whole, so they need not import this module and JAX.
    """

    class Clock(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, np.inf, (2,), np.float64)
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, ends_at):
            self.ends_at, self.steps, self.obs = ends_at, 0, np.zeros(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.obs[:] = 0, self.np_random.random()  # One array, as some simulators reuse.
            return self.obs, {}

        def step(self, action):
            self.steps += 1
            if fault and self.steps == 100 and flag.exists():
                fault()
            self.obs[0] += 1
            return self.obs, 1.0, self.obs[0] >= self.ends_at, False, {"fuel": 2, "note": "text"}

    return lambda: Clock(ends_at)


def streamed(task, envs=3, length=12):
    options = {"num_envs": envs, "rollout_length": length, "record": True}
    return rl.collect(task, random_policy(task), KEY, "stream", **options)


def workers_left():
    children = psutil.Process().children(recursive=True)
    return [x for x in children if x.status() == "zombie" or worker.__file__ in x.cmdline()]


@pytest.mark.parametrize("id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_it_steps_as_gymnasium_does(id):
    task = rl.make(f"gymnasium/{id}")
    steps = jax.device_get(streamed(task, length=220).steps)
    keys = jax.random.split(jax.random.split(KEY)[0], 3)
    for column, seed in enumerate(session.seeds_of(np.asarray(jax.random.key_data(keys)))):
        env = gymnasium.make(id)
        obs, _ = env.reset(seed=int(seed))
        actions = np.asarray(task.action_space.from_unit(steps.action[:, column]))
        for t, action in enumerate(actions):
            ours = jax.tree.map(lambda x: x[t, column], steps._replace(carry=None))  # noqa: B023
            np.testing.assert_allclose(ours.obs, obs, atol=1e-5)
            obs, reward, terminated, truncated, _ = env.step(action)
            np.testing.assert_allclose(ours.next_obs, obs, atol=1e-5)
            assert ours.reward == pytest.approx(reward, abs=1e-4)
            assert (ours.terminated, ours.truncated) == (terminated, truncated and not terminated)
            if terminated or truncated:
                obs, _ = env.reset()
    assert steps.done.any()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("terminates", [False, True])
def test_an_episode_ends_on_its_true_last_observation(terminates, workers):
    task = rl.make(clock(4 if terminates else 9), max_steps_in_episode=4, measures="fuel")
    found = streamed(task.replace(workers=workers))
    steps, time = found.steps, np.arange(12) % 4
    np.testing.assert_array_equal(steps.obs[:, 2, 0], time)
    np.testing.assert_array_equal(steps.next_obs[:, 2, 0], time + 1)
    np.testing.assert_array_equal(steps.terminated[:, 2], (time == 3) & terminates)
    np.testing.assert_array_equal(steps.truncated[:, 2], (time == 3) & (not terminates))
    assert len(np.unique(steps.obs[..., 1])) == 9
    assert (found.totals["episode_return"], found.totals["fuel"]) == (4, 8)
    np.testing.assert_array_equal(steps.obs, streamed(task).steps.obs)
    assert not workers_left()


def test_two_tasks_stepped_by_hand_stay_apart():
    short, long = rl.make(clock(1)), rl.make(clock(5))
    states = [task.reset(KEY)[0] for task in (short, long)]
    assert short.step(states[0], 0, KEY)[1].terminated
    assert long.step(states[1], 0, KEY)[1].obs[0] == 1


def test_one_host_call_steps_every_env(monkeypatch):
    calls, attempt = [], session.Session.attempt
    monkeypatch.setattr(session.Session, "attempt", lambda *x: calls.append(1) or attempt(*x))
    streamed(rl.make(clock(3)), envs=5, length=20)
    assert len(calls) == 1 + 20


def test_the_limit_of_an_id_can_be_raised():
    task = rl.make("gymnasium/Pendulum-v1", max_steps_in_episode=250, g=5.0)
    assert rl.make("gymnasium/Pendulum-v1").max_steps_in_episode == 200
    assert task.env().unwrapped.g == 5.0
    assert rl.evaluate(random_policy(task), task, 3).episode_length.tolist() == [250] * 3


def test_whole_episodes_do_not_depend_on_the_envs():
    task = rl.make("gymnasium/CartPole-v1", max_steps_in_episode=30)
    two, six = (
        rl.collect(task, random_policy(task), KEY, num_envs=envs, episodes=6, record=True)
        for envs in (2, 6)
    )
    np.testing.assert_array_equal(two.steps.obs, six.steps.obs)
    np.testing.assert_array_equal(two.steps.reward.sum(0), six.totals["episode_return"])
    assert len(rl.record(random_policy(task), task, 5).length) == 5
    rl.check_task(task)


@pytest.mark.trains
@pytest.mark.parametrize(
    "agent",
    [
        rl.PPO(num_envs=4, rollout_length=4, minibatches=2, normalize_rewards=False),
        rl.DQN(num_envs=4, warmup_steps=32, target_period=32, normalize_rewards=False),
        rl.SAC(num_envs=4, warmup_steps=32, tau=0.1, initial_temperature=1e-4),
    ],
    ids=["ppo", "dqn", "sac"],
)
def test_a_time_limit_bootstraps(agent):
    """With a discount of 0.5 every state is worth 2. As a termination the limit would give 1."""
    agent = agent.replace(hidden=(16,), gamma=0.5, learning_rate=1e-2)
    task = rl.make(clock(), max_steps_in_episode=1)

    class Blind(gymnasium.ObservationWrapper):
        def observation(self, obs):
            return obs * (0, 1)

    task = rl.make(lambda make=task.env: Blind(make()), max_steps_in_episode=1)
    result = quiet(agent, task, 2048, eval_episodes=2)
    if isinstance(agent, rl.PPO):
        state = result.state()
        value = agent.networks(task, state.params, state.normalizer).value(np.array([[0, 0.5]]))[0]
    else:
        value = result.curves["q_value"].iloc[-1]
    assert value == pytest.approx(2, abs=0.1)
    assert result.returns[0] == 1


def raises():
    raise OSError("the robot fell over")


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        (raises, 0, "raised OSError: the robot fell over"),
        (lambda: 1 / 0, 2, "worker 0 raised ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 2, "worker 0 died: it was killed by signal"),
    ],
)
def test_a_failure_saves_first_and_leaves_no_process(fault, workers, words, tmp_path):
    flag, folder = tmp_path / "flag", tmp_path / "run"
    flag.touch()
    task = rl.make(clock(5, fault, flag), workers=workers)
    with pytest.raises(SimulatorError, match=words) as caught:
        quiet(TINY, task, 1024, directory=folder, eval_episodes=2)
    assert not workers_left()
    saved = rl.load(folder, task=task)
    assert saved.steps == caught.value.result.steps < 400
    assert (saved.curves.get("episode_return", saved.curves["step"][:0]) == 5).all()
    assert json.loads((folder / "manifest.json").read_text())["status"] == "interrupted"

    flag.unlink()
    with pytest.warns(UserWarning, match="resumes with new episodes"):
        result = rl.resume(folder, task=task.replace(workers=0), progress=False)
    assert (result.finished, result.returns[0]) == (True, 5)
    assert (result.curves["episode_return"] == 5).all()


def test_a_failure_while_evaluating_can_be_resumed(tmp_path):
    flag = tmp_path / "flag"
    flag.touch()
    experiment = TINY, clock(120, raises, flag), 256
    with pytest.raises(SimulatorError):
        quiet(*experiment, directory=tmp_path / "run", eval_episodes=2)
    trained = rl.load(tmp_path / "run", task=experiment[1])
    assert (trained.steps, trained.finished) == (256, False)
    flag.unlink()
    result = quiet(*experiment, directory=tmp_path / "run", eval_episodes=2)
    assert result.returns[0] == 120
    np.testing.assert_equal(*(jax.device_get(x.state().params) for x in (trained, result)))


def test_no_window_of_the_replay_crosses_a_resume(tmp_path):
    """Nothing ends, so only a window that stops at the resume has a discount above 0.25."""

    class Watched(rl.DQN):
        def step(self, task, state, key, clock):
            state, metrics = super().step(task, state, key, clock)
            words = state.replay.arrays[0]  # obs, action, reward, terminated, truncated, next_obs
            return state, metrics | {"cut": words[:, 5].sum(), "draw": state.lanes.obs[0, 1]}

    experiment = Watched(hidden=(4,), num_envs=2, n_steps=2, buffer_size=512), clock(), 200
    options = {"directory": tmp_path, "eval_episodes": 0}
    before = interrupted(*experiment, **options).result.steps
    with pytest.warns(UserWarning, match="new episodes"):
        curves = quiet(*experiment, **options).curves
    np.testing.assert_array_equal(curves["cut"], 2 * (curves["step"] > before))
    assert curves["draw"].nunique() == 2


def test_no_running_return_crosses_a_resume(tmp_path):
    """Rewards, costs and bonuses are 1 a step, so each sum is the steps of the episode so far."""

    class Costly(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"cost": 1.0}

    class Curious(rl.PPO):
        def bonus_for(self, task, state, steps):
            return steps.reward

    agent = Curious(**TINY.settings()).replace(gamma=1.0, cost_limit=1.0, stagger_episodes=False)
    task = rl.make(lambda: Costly(clock()()), measures=("cost",))
    options = {"directory": tmp_path, "eval_episodes": 0}
    quiet(agent, task, 32, **options)
    with pytest.warns(UserWarning, match="new episodes"):
        state = rl.resume(tmp_path, steps=64, agent=agent, task=task, progress=False).state()
    for scaler in (state.reward_scaler, state.bonus_scaler, state.extra["cost_scaler"]):
        assert scaler.running.tolist() == [8] * 4


def test_workers_end_with_a_trainer_that_is_killed(tmp_path):
    """The script has no `if __name__` guard, as most users' have none."""
    script = tmp_path / "train.py"
    script.write_text(
        "import jaxrl_course as rl\n"
        "task = rl.make('gymnasium/CartPole-v1', workers=2)\n"
        "rl.run(rl.PPO(hidden=()), task, 10**7, log_points=10**4, callback=lambda _: print(flush=True))"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        workers = psutil.Process(trainer.pid).children()
        trainer.kill()
    assert len(workers) == 2
    for _ in range(200):
        workers = [x for x in workers if x.is_running() and x.status() != "zombie"]
        time.sleep(0.05 * bool(workers))
    assert not workers


def test_the_command_line_trains_and_reports_utilization(jaxrl, tmp_path):
    train = "train ppo gymnasium/CartPole-v1 --steps 2048 --seeds 2 --eval-episodes 4 --json --out"
    status, out, _ = jaxrl(*train.split(), tmp_path, "--task", "workers=2")
    report = json.loads(out)
    assert status == 0
    assert 0 < report["worker_utilization"] <= 1
    status, out, _ = jaxrl("evaluate", tmp_path, "--episodes", 4, "--json")
    assert json.loads(out)["returns"] == report["returns"]
    out = jaxrl(
        "evaluate", tmp_path, "--task", "sutton_barto_reward=true", "--episodes=1", "--json"
    )[1]
    assert set(json.loads(out)["returns"]) <= {-1, 0}  # Only a fall is paid.
    assert jaxrl(*train.split(), tmp_path)[0] == 0  # The workers are no part of the experiment.
    status, _, err = jaxrl(*train.split(), tmp_path, "--task", "sutton_barto_reward=true")
    assert status == 2
    assert "different experiment" in err


def test_the_benchmark_compares_even_and_uneven_steps(jaxrl, monkeypatch):
    monkeypatch.setattr("jaxrl_course.bench.uneven.ITERATIONS", 1)
    _, out, _ = jaxrl("bench", "straggler", "--training", "--workers", 2, "--json")
    even, uneven = json.loads(out)["training"]
    # The longer of two log-normal draws has 2 Phi(1 / sqrt 2) times their mean.
    assert (even["predicted"], uneven["predicted"]) == pytest.approx((1, 1 / 1.5205), abs=1e-3)
    assert 0 < uneven["measured"] <= 1


def test_two_functions_are_two_experiments(tmp_path):
    quiet(TINY, clock(3), 32, directory=tmp_path, eval_episodes=0)
    with pytest.raises(ValueError, match="ends_at is 3 in the folder and 4 here"):
        quiet(TINY, clock(4), 32, directory=tmp_path, eval_episodes=0)
    with pytest.raises(ValueError, match="your own task, Clock"):
        rl.load(tmp_path)


def test_a_mask_and_a_picture_pass_through(tmp_path):
    class Masked(gymnasium.Env):
        metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"
        action_space = gymnasium.spaces.Discrete(3)
        observation_space = gymnasium.spaces.Dict(
            x=gymnasium.spaces.Discrete(2), action_mask=gymnasium.spaces.MultiBinary(3)
        )

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return {"x": 1, "action_mask": np.int8([0, 0, 1])}, {}

        def step(self, action):
            self.time += 1
            return {"x": 0, "action_mask": np.int8([0, 0, 1])}, action, self.time == 3, False, {}

        def render(self):
            return np.full((4, 4, 3), 50 * self.time, np.uint8)

    result = quiet(TINY, Masked, 64, eval_episodes=2)
    assert (result.curves["episode_return"] == 6).all()
    assert rl.plotting.render(result.policy(), Masked, tmp_path / "a.gif") == 6
    with Image.open(tmp_path / "a.gif") as picture:
        picture.seek(3)
        assert picture.convert("RGB").getpixel((0, 0)) == (150, 150, 150)


def test_an_accelerator_takes_the_same_steps(monkeypatch):
    """Its callback copies through JAX's arrays, and its loops are unrolled."""
    task = rl.make("gymnasium/CartPole-v1")
    agent = TINY.replace(stagger_episodes=True)
    plain = quiet(agent, task, 512, 2, eval_episodes=4)
    monkeypatch.setenv(STRATEGY, "accelerator")
    monkeypatch.setattr("jaxrl_course.backends.host_call._writes_in_place", lambda: False)
    forced = quiet(agent, task, 512, 2, eval_episodes=4)
    np.testing.assert_array_equal(plain.curves["episode_return"], forced.curves["episode_return"])
    np.testing.assert_array_equal(plain.returns, forced.returns)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rl.make("gymnasium/Cartpole-v9"), "Nearest: gymnasium/CartPole-v"),
        (lambda: rl.make("gymnasium/os:Thing-v0"), "Unknown task"),
        (lambda: rl.make("gymnasium/Pendulum-v1", gravity=3), "Unknown gymnasium/Pendulum-v1 set"),
        (lambda: rl.make("gymnasium/Pendulum-v1", workers=-1), "workers must be 0 or more"),
        (lambda: rl.make(gymnasium.make("CartPole-v1")), "Pass a function that builds"),
        (lambda: rl.make(lambda: gymnasium.make_vec("CartPole-v1")), "must build one Gymnasium"),
        (lambda: rl.make(raises), "It raised OSError: the robot fell over"),
        (lambda: rl.train(TINY, clock(), KEY, 64), "use rl.run"),
        (lambda: rl.StackObservations(rl.make(clock())), "Use Gymnasium's wrappers"),
        (lambda: jax.vmap(rl.make(clock()).reset)(KEY[None]), "cannot be vmapped"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_evaluations_leave_the_episodes_in_progress_alone():
    task = rl.make("gymnasium/CartPole-v1")
    plain, watched = (quiet(TINY, task, 640, eval_episodes=4, evaluations=n) for n in (0, 4))
    assert plain.curves.equals(watched.curves)
    assert plain.returns == watched.returns
    assert watched.evaluations["step"].tolist() == [160, 320, 480, 640]
