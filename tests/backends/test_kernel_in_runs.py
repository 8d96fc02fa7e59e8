"""Where the engine uses the native kernel, and how it lays runs out for it."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import KEY, quiet
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_course as rl
from jaxrl_course.backends.cpu import library
from jaxrl_course.backends.hardware import CPU, describe_devices
from jaxrl_course.compiled.layout import Layout, shards_envs
from jaxrl_course.experiment.spec import Experiment

BUILDS = library.available()
needs_kernel = pytest.mark.skipif(not BUILDS, reason="installed with no compiler")
TASK, SMALL = "SpeedLimit-v0", {"hidden": (19, 8), "num_envs": 4}
PPO = rl.PPO(**SMALL, rollout_length=8)
SAC = rl.SAC(**SMALL, batch_size=8, buffer_size=64, warmup_steps=8, updates_per_step=1)


@pytest.fixture(autouse=True)
def _default_build(monkeypatch):
    monkeypatch.delenv(library.VARIABLE, raising=False)


def experiment_of(agent, task=TASK, seeds=1):
    return Experiment.of(agent, task, 64, seeds, None, 0, 100)


def assert_close(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


@needs_kernel
@pytest.mark.parametrize(
    "agent", [PPO, SAC, PPO.replace(recurrent=True)], ids=["ppo", "sac", "recurrent"]
)
def test_a_run_uses_the_kernel_unless_it_is_off_and_learns_the_same(agent, monkeypatch):
    found = []
    for setting, note in (("", f"{BUILDS[-1]} kernel"), ("OFF", "kernel off")):
        monkeypatch.setenv(library.VARIABLE, setting)
        assert note in describe_devices()
        experiment = experiment_of(agent)
        text = experiment.program(0, 1).loops[None].as_text()
        for name in library.HANDLERS:
            needed = "gru" not in name or getattr(agent, "recurrent", False)
            assert (f'"{name}"' in text) == (needed and not setting)
        found.append(quiet(agent, TASK, 64, eval_episodes=0).state(0).params)
    assert_close(*found)


def test_an_unknown_build_is_refused_before_anything_is_written(jaxrl, monkeypatch, tmp_path):
    monkeypatch.setenv(library.VARIABLE, "neon")
    status, _, error = jaxrl("train", "ppo", TASK, "--out", tmp_path / "run")
    assert status == 2
    assert "JAXRL_KERNEL is 'neon', but here it can be: off" in error
    assert not (tmp_path / "run").exists()


@given(st.integers(1, 500), st.integers(1, 2**26))
def test_a_block_fits_the_cache_and_leaves_few_empty_places(runs, work):
    block = CPU.block(runs, work)
    assert 1 <= block <= min(runs, 16)
    assert block == 1 or block * work <= CPU.bytes_in_block
    assert -runs % block <= runs / 3


@needs_kernel
def test_runs_in_blocks_with_empty_places_are_the_runs_alone():
    seeds = 17 * jax.device_count() - 1
    layout = Layout.of(PPO, rl.make(TASK), seeds)
    assert (layout.width, layout.block) == (18, 9)
    together = quiet(PPO, TASK, 64, seeds, eval_episodes=0)
    for seed in (0, 7, seeds - 1):
        alone = quiet(PPO, TASK, 64, [seed], eval_episodes=0)
        assert_close(together.state(seed).params, alone.state(0).params)


@needs_kernel
@pytest.mark.parametrize(
    "change", [{"recurrent": True}, {"activation": "gelu"}, {"layer_norm": True}]
)
def test_every_kind_of_default_network_goes_in_blocks(change):
    assert Layout.of(PPO.replace(**change), rl.make(TASK), 64).block > 1


def test_a_loss_that_cannot_be_batched_still_trains_many_seeds():
    class Calling(rl.PPO):
        def loss(self, outputs, batch):
            total, metrics = super().loss(outputs, batch)
            size = jax.pure_callback(np.abs, batch.advantage, batch.advantage)
            return total, metrics | {"excess": size - abs(batch.advantage)}

    result = quiet(Calling(**PPO.settings()), TASK, 64, 2 * jax.device_count(), eval_episodes=0)
    assert (result.curves["excess"] == 0).all()


@needs_kernel
@pytest.mark.skipif(jax.device_count() != 2, reason="needs two devices")
def test_on_two_cores_threads_replace_devices_only_for_a_cheap_task(monkeypatch):
    large = rl.PPO(num_envs=256)
    assert not shards_envs(large, rl.make("CartPole-v1"), jax.device_count())
    assert shards_envs(large, rl.make(TASK), jax.device_count())
    monkeypatch.setenv(library.VARIABLE, "off")
    assert shards_envs(large, rl.make("CartPole-v1"), jax.device_count())


def test_train_can_be_exported_and_sharded_by_its_caller():
    def train(seeds):
        return jax.vmap(lambda seed: rl.train(PPO, TASK, jax.random.key(seed), 64)[0].params)(seeds)

    seeds = np.arange(2 * jax.device_count())
    right = jax.jit(train)(seeds)
    assert_close(jax.export.export(jax.jit(train))(seeds).call(seeds), right)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("seeds",))
    assert_close(
        jax.jit(train)(jax.device_put(seeds, jax.NamedSharding(mesh, jax.P("seeds")))), right
    )


def test_a_trained_policy_is_plain_jax():
    policy = quiet(PPO, TASK, 64, eval_episodes=0).policy(0)
    text = str(jax.make_jaxpr(lambda obs: policy.act(obs, KEY))(np.ones((3, 1), np.float32)))
    assert "dot_general" in text
    assert "jaxrl_native" not in text


DRAWS_LATE = """
import sys, jax, jaxrl_course as rl
task = rl.make("Pong-misc")
assert not {"seaborn.categorical", "matplotlib.figure", "scipy.stats"} & set(sys.modules)
image = task.env.render(task.reset(jax.random.key(0))[0], task.params)
import matplotlib.pyplot, seaborn
assert type(matplotlib.pyplot) is type(seaborn) is type(sys)
assert image.figure is matplotlib.pyplot.gcf()
"""


def test_gymnax_imports_its_drawing_libraries_only_to_draw():
    subprocess.run([sys.executable, "-c", DRAWS_LATE], check=True)
