"""Real signals to real processes. Each ends with the right status, and leaves no worker."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import jaxrl_course as rl

JAXRL = [sys.executable, "-m", "jaxrl_course"]
HANGS = """
import pathlib, time, gymnasium
import jaxrl_course as rl

class Hangs(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 200:
            pathlib.Path("hung").touch()
            time.sleep(600)
        return self.env.step(action)

task = rl.make(lambda: Hangs(gymnasium.make("CartPole-v1")), workers=WORKERS)
rl.run(rl.PPO(hidden=(), num_envs=2, rollout_length=8), task, 10**6, directory="run")
"""


@contextlib.contextmanager
def started(command, folder):
    options = {"cwd": folder, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(process, happened):
    while not happened():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def assert_all_end(workers):
    for _ in range(200):
        workers = [x for x in workers if x.is_running() and x.status() != "zombie"]
        time.sleep(0.05 * bool(workers))
    assert not workers


def test_sigterm_to_the_whole_group_saves(tmp_path):
    train = "train ppo gymnasium/CartPole-v1 --task workers=2 --hidden 4 --steps 100000000"
    command = [*JAXRL, *train.split(), "--out", "run", "--checkpoint-seconds", "0.1"]
    with started(command, tmp_path) as process:
        wait_for(process, lambda: [*tmp_path.glob("run/checkpoints/wave-0/[0-9]*")])
        workers = psutil.Process(process.pid).children()
        for worker in workers:  # Slurm finds them in any group.
            worker.terminate()
        os.killpg(process.pid, signal.SIGTERM)
        message = process.communicate(timeout=120)[1]
    assert (process.returncode, len(workers), "Saved." in message) == (143, 2, True), message
    assert rl.load(tmp_path / "run").steps > 0
    assert_all_end(workers)


@pytest.mark.parametrize("count", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_second_ctrl_c_leaves_a_step_that_hangs(tmp_path, count):
    with started([sys.executable, "-c", HANGS.replace("WORKERS", str(count))], tmp_path) as process:
        wait_for(process, (tmp_path / "hung").exists)
        workers = psutil.Process(process.pid).children()
        for _ in range(2):
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.5)
        process.communicate(timeout=120)
    assert process.returncode in (130, -signal.SIGINT)
    assert [*tmp_path.glob("run/checkpoints/wave-0/[0-9]*")]
    assert_all_end(workers)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's libraries")
@pytest.mark.parametrize("delay", [0, 0.2, 0.5, 1.5])
def test_ctrl_c_while_the_command_starts(tmp_path, delay):
    train = "train ppo CartPole-v1 --steps 1000000000"
    with started([*JAXRL, *train.split()], tmp_path) as process:
        maps = psutil.Process(process.pid).memory_maps
        wait_for(process, lambda: any("numpy" in x.path for x in maps()))
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        message = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in message) == (130, False), message
