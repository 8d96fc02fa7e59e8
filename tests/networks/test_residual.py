"""SimBa's network, weight decay and the gradient's norm, beside Flax and Optax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY

import jaxrl_course as rl
from jaxrl_course.backends.strategy import fast_paths

TASK = rl.make("SpeedLimit-v0")


def in_flax(params, x):
    def dense(p, x):
        return nn.Dense(len(p["bias"])).apply({"params": p}, x)

    def norm(p, x):
        return nn.LayerNorm().apply({"params": p}, x)

    torso = params["torso"]
    x = dense(torso["Dense_0"], x)
    for block in (torso["ResidualBlock_0"], torso["ResidualBlock_1"]):
        inner = nn.relu(dense(block["Dense_0"], norm(block["LayerNorm_0"], x)))
        assert inner.shape[-1] == 4 * x.shape[-1]
        x += dense(block["Dense_1"], inner)
    return dense(params["Dense_0"], norm(torso["LayerNorm_0"], x))


def test_residual_blocks_and_their_gradients_are_the_papers():
    network = rl.SAC(hidden=(8, 8), residual=True).build(TASK, outputs=2)
    params, x = network.init(KEY), jax.random.normal(KEY, (5, *TASK.observation_space.shape))

    def ours(params, x):
        with fast_paths():
            return network.replace(params=params)(x)[0]

    found, right = (
        jax.jit(jax.value_and_grad(lambda p, f=f: jnp.sin(f(p, x)).sum()))(params)
        for f in (ours, in_flax)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, right)


def test_simba_has_two_sizes():
    small, large = (rl.preset("simba", accelerator=x) for x in (False, True))
    assert (large.hidden, large.critic_hidden, large.learning_rate) == ((128,), (512, 512), 1e-4)
    params = jax.eval_shape(small.init, TASK, KEY).params
    widths = [x["Dense_0"]["kernel"].shape[0] for x in (params["actor"], *params["critics"])]
    assert widths == [64, 128, 128]


@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_weight_decay_is_adamws_on_the_matrices(optimizer):
    agent = rl.TD3(weight_decay=0.5, learning_rate=0.1, optimizer=optimizer)
    params = {"kernel": jnp.array([[3.0]]), "bias": jnp.array([4.0])}
    stock = optax.adamw(0.1, weight_decay=0.5, mask={"kernel": True, "bias": False})
    right = optax.apply_updates(params, stock.update(params, stock.init(params), params)[0])
    found, _, _ = descend(agent, params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, right)


def descend(agent, params):
    def loss(params):
        return optax.tree.norm(params, squared=True) / 2, {}

    with fast_paths():
        step = jax.jit(lambda x: agent.descend(loss, x, agent.optimizer_state(x), rl.Clock(0, 1)))
        return step(params)


@pytest.mark.parametrize(
    "settings", [{}, {"max_grad_norm": None}, {"clip_separately": True}, {"optimizer": "sgd"}]
)
def test_the_gradients_norm_is_taken_before_clipping(settings):
    params = {"actor": jnp.array([3.0]), "critic": jnp.array([4.0])}
    assert descend(rl.PPO(**settings), params)[2]["grad_norm"] == pytest.approx(5)


def test_the_first_standard_deviation_is_a_setting():
    params = rl.PPO(hidden=(), initial_std=0.25).init(TASK, KEY).params
    np.testing.assert_allclose(np.exp(params["actor"]["log_std"]), 0.25)
