"""A user's Linen or NNX module as the network: it works, or is told what to change."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, Counter, Probes, assert_identical, interrupted, quiet

import jaxrl_course as rl


class Net(nnx.Module):
    def __init__(self, inputs=20, *, rngs):
        self.layer = nnx.Linear(inputs, 8, rngs=rngs)

    def __call__(self, obs):
        return nnx.tanh(self.layer(obs))


def first_params(network, key=KEY):
    return jax.jit(lambda: rl.PPO(network=network).init(Probes(), key).params)()


def test_an_nnx_module_learns_and_resumes(tmp_path):
    run = (rl.PPO(network=Net, learning_rate=0.02, rollout_length=16), Probes(), 8000)
    interrupted(*run, directory=tmp_path, eval_episodes=0)
    with pytest.raises(ValueError, match=r"your own network, Net.*network=\.\.\."):
        rl.load(tmp_path, task=Probes())
    result = rl.resume(tmp_path, task=Probes(), network=Net, progress=False)
    assert_identical(result, quiet(*run, eval_episodes=0))
    assert result.policy().act([4, 5]).tolist() == [0, 1]
    assert result.state().params["actor"]["torso"]["layer-bias"].all()


def test_each_seed_and_network_draws_its_own_weights_from_a_function_of_rngs():
    def sized(obs, rngs):
        return Net(obs.shape[-1], rngs=rngs)

    first, second = (first_params(sized, jax.random.key(seed)) for seed in (0, 1))
    kernels = [
        x["torso"]["layer-kernel"] for x in (first["actor"], first["critic"], second["actor"])
    ]
    assert len({float(x[0, 0]) for x in kernels}) == 3
    same = first_params(functools.partial(Net, 20), jax.random.key(0))
    jax.tree.map(np.testing.assert_array_equal, first, same)


def test_one_nnx_module_gives_the_weights_that_it_had_and_its_own_outputs():
    module = Net(rngs=nnx.Rngs(0))
    agent, right = rl.PPO(network=module), module(jnp.eye(20)[3])
    module.layer.kernel[...] *= 0
    with pytest.raises(ValueError, match=r"network=lambda rngs: Net\(\.\.\., rngs=rngs\)"):
        rl.run(agent, Probes(), 1, seeds=2)
    state = jax.jit(agent.init)(Probes(), KEY)
    output, _ = agent.policy(Probes(), state).outputs(jnp.array(3))
    np.testing.assert_allclose(
        output, right @ state.params["actor"]["Dense_0"]["kernel"], atol=1e-6
    )


def test_an_nnx_module_may_have_a_carry():
    class Memory(nnx.Module):
        def __init__(self, rngs):
            self.cell = nnx.GRUCell(1, 3, rngs=rngs)

        def initial_carry(self):
            return jnp.zeros(3)

        def __call__(self, obs, carry):
            carry, x = self.cell(carry, obs)
            return x, carry

    agent = rl.PPO(network=Memory, rollout_length=4)
    state, _ = jax.jit(lambda: rl.train(agent, Counter(), KEY, 1))()
    assert state.lanes.carry.shape == (16, 3)
    assert state.lanes.carry.any()


def linen(call):
    return type("Own", (nn.Module,), {"__call__": nn.compact(call)})()


@pytest.mark.parametrize(
    "network",
    [
        linen(lambda self, x, train: nn.Dropout(0.5, deterministic=not train)(x)),
        linen(lambda self, x, carry, *, training=True: (nn.Dropout(0.5)(x, not training), carry)),
        linen(lambda self, x, deterministic: nn.Dropout(0.5)(x, deterministic=deterministic)),
        lambda rngs: nnx.Dropout(0.5, rngs=rngs),
    ],
)
def test_dropout_with_a_switch_is_not_trained_and_is_off_in_a_stored_policy(network):
    with pytest.raises(ValueError, match="Remove its dropout"):
        rl.run(rl.PPO(network=network), Probes(), 1)
    params = first_params(network)
    policy = rl.PPO(network=network).policy(Probes(), rl.State(params))
    np.testing.assert_allclose(
        policy.outputs(jnp.arange(20))[0], params["actor"]["Dense_0"]["kernel"]
    )


class Attends(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.MultiHeadAttention(1, 20, dropout_rate=0.1, decode=False, rngs=rngs)

    def __call__(self, x):
        return self.layer(x[:, None])[:, 0]


def attends(self, x, train=False):
    return nn.SelfAttention(1, dropout_rate=0.1)(x[:, None], deterministic=not train)[:, 0]


@pytest.mark.parametrize(
    "network",
    [
        Attends,
        linen(attends),
        linen(lambda self, x, train: nn.Dropout(0.5, deterministic=False)(x) if train else x),
    ],
)
def test_dropout_is_found_wherever_it_is(network):
    with pytest.raises(ValueError, match="Remove its dropout"):
        rl.run(rl.PPO(network=network), Probes(), 1)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x):
        return x + self.rngs.normal(x.shape)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (linen(lambda self, x: nn.Dropout(0.5)(x)), "deterministic=True"),
        (linen(lambda self, x: nn.Dropout(0.5, deterministic=False)(x)), "deterministic=True"),
        (linen(lambda self, x: x + jax.random.normal(self.make_rng("noise"))), "random numbers"),
        (linen(lambda self, x, train: nn.BatchNorm(not train)(x)), "BatchNorm with LayerNorm"),
        (linen(lambda self, x, scale: x), "second argument, scale, is taken for a carry"),
        (linen(lambda self, x, carry, scale: x), "scale needs a default"),
        (nn.Dense, r"pass Dense\(\)"),
        (lambda rngs: nnx.BatchNorm(2, rngs=rngs), "BatchNorm with LayerNorm"),
        (Noisy, "may not change its own state"),
        (nnx.Linear, "callable with rngs alone"),
        (lambda rngs: 3, "must return an NNX module"),
    ],
)
def test_what_cannot_work_is_told_what_to_change(network, message, monkeypatch):
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compiled"))
    with pytest.raises(ValueError, match=message):
        quiet(rl.PPO(network=network), "GridWorld-v0", 1)
