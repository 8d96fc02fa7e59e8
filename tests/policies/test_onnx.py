"""onnxruntime, in a process that cannot import JAX, acts as the policy does."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import quiet
from policies import KINDS, observations, policy_of, two_steps

import jaxrl_course as rl
from jaxrl_course.storage import checkpoint

WITHOUT_JAX = """
import json, sys
sys.modules["jax"] = sys.modules["jaxlib"] = None
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession("policy.onnx")
notes, names = session.get_modelmeta().custom_metadata_map, [x.name for x in session.get_outputs()]
for size in sys.argv[1:]:
    known = dict(np.load(f"in-{size}.npz"))
    if "initial_carry" in notes:
        known["carry"] = np.array([json.loads(notes["initial_carry"])] * int(size), "float32")
    for _ in range(2):
        found = dict(zip(names, session.run(None, {x.name: known[x.name] for x in session.get_inputs()})))
        known["carry"] = found.get("next_carry")
    np.savez(f"out-{size}.npz", **found)
"""


def assert_onnx_acts_alike(policy, batches, folder):
    pytest.importorskip("jax2onnx")
    policy.export(folder / "policy.onnx")
    pytest.importorskip("onnx").checker.check_model(folder / "policy.onnx", full_check=True)
    for size, obs in batches.items():
        named = {"obs": obs, **(obs if isinstance(obs, dict) else {})}
        np.savez(folder / f"in-{size}.npz", **checkpoint.flatten(named))
    subprocess.run([sys.executable, "-c", WITHOUT_JAX, *map(str, batches)], cwd=folder, check=True)
    for size, obs in batches.items():
        right = checkpoint.flatten(
            dict(zip(("action", "next_carry"), two_steps(policy, obs), strict=True))
        )
        found = np.load(folder / f"out-{size}.npz")
        assert set(found) == set(right)
        for name, array in right.items():
            assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
            np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-5)
    return right


def test_a_planner_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="MPC's policy is a search"):
        policy_of("mpc").export(tmp_path / "policy.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "mpc"])
def test_every_kind_of_policy(kind, tmp_path):
    batches = {size: observations(KINDS[kind][1], size) for size in (1, 200)}
    right = assert_onnx_acts_alike(policy_of(kind), batches, tmp_path)
    # A policy that always did the same would test little.
    assert kind == "ucb" or all(len(np.unique(x, axis=0)) > 1 for x in right.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "task"),
    [
        ("sac", "Pendulum-v1"),
        ("dqn", "CartPole-v1"),
        ("pqn", "Breakout-MinAtar"),
        ("ppo", "Breakout-MinAtar"),
        ("simba", "Pendulum-v1"),
    ],
)
def test_a_trained_policy_on_its_own_episodes(agent, task, tmp_path):
    policy = quiet(agent, task, 16_000, eval_episodes=0).policy()
    obs = jax.tree.map(lambda x: x.astype("f4"), rl.record(policy, task, 4).obs)
    assert_onnx_acts_alike(policy, {len(obs): obs}, tmp_path)


@pytest.mark.slow
def test_a_network_that_needs_a_fixed_batch_is_refused(tmp_path):
    pytest.importorskip("jax2onnx")
    rule = rl.preset("round-robin").policy(rl.make("Routing-v0"), rl.State(None))
    with pytest.raises(ValueError, match="no form in ONNX for a batch of any size"):
        rule.export(tmp_path / "rule.onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_and_a_users_file_are_named(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not replaced"):
        policy_of("ucb").export(tmp_path / "notes.txt")
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(ValueError, match=r"jaxrl-course\[onnx\]"):
        policy_of("ucb").export(tmp_path / "policy.onnx")


@pytest.mark.slow
def test_attention_in_nnx(tmp_path):
    class Attends(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.MultiHeadAttention(2, 1, qkv_features=4, decode=False, rngs=rngs)

        def __call__(self, obs):
            return self.layer(obs[..., None])[..., 0]

    policy = quiet(rl.PPO(network=Attends), "Pendulum-v1", 1, eval_episodes=0).policy()
    batches = {size: np.random.default_rng(0).normal(size=(size, 3)).astype("f") for size in (1, 5)}
    assert_onnx_acts_alike(policy, batches, tmp_path)
