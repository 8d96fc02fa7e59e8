"""The networks for large images, against the same layers written with Flax's own."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, interrupted, quiet

import jaxrl_course as rl
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.networks.images import max_pool


class Screen(rl.Task):
    shape: tuple[int, ...] = (4, 84, 84)
    action_space = rl.Discrete(6)
    max_steps_in_episode = 3

    def reset(self, key):
        return (), jax.random.bits(key, self.shape, jnp.uint8)

    def step(self, state, action, key):
        return (), rl.TimeStep(self.reset(key)[1], 1.0)


def conv(layer, x, stride=1, padding="SAME"):
    *size, _, filters = layer["kernel"].shape
    return nn.Conv(filters, size, stride, padding).apply({"params": layer}, x)


def dense(layer, x):
    return x.reshape(len(x), -1) @ layer["kernel"] + layer["bias"]


def nature(params, x):
    for i, stride in enumerate((4, 2, 1)):
        x = nn.relu(conv(params[f"Convolution_{i}"], x, stride, "VALID"))
    return nn.relu(dense(params["Dense_0"], x))


def impala(params, x):
    layers = (params[f"Convolution_{i}"] for i in range(15))
    for _ in range(3):
        x = nn.max_pool(conv(next(layers), x), (3, 3), (2, 2), "SAME")
        for _ in range(2):
            inner = conv(next(layers), nn.relu(x))
            x += conv(next(layers), nn.relu(inner))
    return nn.relu(dense(params["Dense_0"], nn.relu(x)))


def size(agent, task):
    params = jax.eval_shape(agent.build(task, outputs=6).init, KEY)
    return sum(x.size for x in jax.tree.leaves(params))


def test_their_sizes_are_the_published_ones():
    """DQN's has 8,224 + 32,832 + 36,928 + 1,606,144 weights before its output layer."""
    assert size(rl.DQN(), Screen()) == size(rl.PPO(network="nature"), Screen()) == 1_684_128 + 3078
    assert size(rl.PPO(network="impala"), Screen()) == 1_089_232 + 1542
    assert size(rl.PPO(hidden=(10,)), Screen()) == 1_684_128 + 5130 + 66
    small = Screen(shape=(40, 40, 3))
    assert size(rl.PPO(), small) == size(rl.PPO(network="small"), small)


@pytest.mark.parametrize(
    ("name", "theirs", "side"), [("nature", nature, 44), ("impala", impala, 18)]
)
def test_outputs_and_gradients_are_flaxs(name, theirs, side):
    network = rl.PPO(network=name).build(Screen(shape=(2, side, side)), outputs=6)
    params, obs = jax.jit(network.init)(KEY), jax.random.bits(KEY, (3, 2, side, side), jnp.uint8)

    def ours(params):
        with fast_paths():
            return (network.replace(params=params)(obs)[0] ** 2).sum()

    def expected(params):
        (encoder,) = params["torso"].values()
        features = theirs(encoder, jnp.moveaxis(obs, 1, -1) / 255)
        return (dense(params["Dense_0"], features) ** 2).sum()

    found = (jax.tree.leaves(jax.jit(jax.value_and_grad(x))(params)) for x in (ours, expected))
    for a, b in zip(*found, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())


@pytest.mark.parametrize("sides", [(1, 2), (7, 8)])
def test_the_pool_is_flaxs(sides):
    x = jax.random.normal(KEY, (2, *sides, 3)) - 3
    np.testing.assert_array_equal(max_pool(x), nn.max_pool(x, (3, 3), (2, 2), "SAME"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rl.PPO(network="resnet"), "one of small, nature, impala"),
        (lambda: quiet(rl.PPO(network="nature"), Screen(shape=(20, 20, 3)), 1), "at least 36"),
        (lambda: quiet(rl.DQN(network="impala"), "GridWorld-v0", 1), "is for images"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_policy_file_needs_no_code(tmp_path):
    agent, task = rl.PQN(network="nature", num_envs=8, recurrent=True), Screen(shape=(36, 36, 1))
    policy, obs = agent.policy(task, jax.jit(agent.init)(task, KEY)), task.reset(KEY)[1]
    policy.save(tmp_path / "policy.npz")
    loaded = rl.Policy.load(tmp_path / "policy.npz")
    outputs = (jax.jit(type(x).outputs)(x, obs, x.initial_carry())[0] for x in (policy, loaded))
    np.testing.assert_array_equal(*outputs)


def test_an_older_folder_keeps_its_network_and_its_replay(tmp_path):
    sizes = {"hidden": (4,), "num_envs": 2, "batch_size": 2, "buffer_size": 8, "warmup_steps": 2}
    former = {"network": "small", "store_frames_once": False}
    experiment = Screen(shape=(64, 64, 1)), 24
    interrupted(rl.DQN(**sizes, **former), *experiment, directory=tmp_path, eval_episodes=0)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    settings = manifest["agent"]["settings"]
    del settings["flatten_images"], settings["store_frames_once"]
    settings["network"] = None
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))

    assert rl.load(tmp_path, task=experiment[0]).agent() == rl.DQN(**sizes, **former)
    assert quiet(rl.DQN(**sizes), *experiment, directory=tmp_path, eval_episodes=0).finished
