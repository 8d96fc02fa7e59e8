"""Users' modules in the native kernel, beside the same modules as they are written."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, quiet

import jaxrl_course as rl
from jaxrl_course.backends.cpu import library
from jaxrl_course.backends.layers import ACTIVATIONS
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.compiled.layout import Layout
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.networks.native_modules import has_products, with_native_layers

pytestmark = pytest.mark.skipif(library.chosen() == library.OFF, reason="needs the kernel")


class Written(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def mlp(activation, between=lambda: lambda x: x):
    return lambda x: nn.Dense(3)(activation(between()(nn.Dense(6)(activation(nn.Dense(6)(x))))))


def residual(x):
    return nn.relu(x + nn.Dense(6)(nn.gelu(nn.Dense(9)(nn.LayerNorm()(x)))))


def nature(x):
    x = nn.relu(nn.Conv(4, (4, 3), (2, 1), "VALID")(x))
    x = nn.relu(nn.Conv(5, (2, 2), padding="VALID", use_bias=False)(x))
    return nn.Dense(3)(x.reshape(len(x), -1))


def two_readers(x):
    hidden = nn.Dense(6)(x)
    return nn.Dense(6)(jnp.tanh(hidden)) + hidden


@jax.custom_jvp
@jax.jit
def relu(x):
    return jnp.maximum(x, 0)


relu.defjvps(lambda g, _, __: g)  # a straight-through gradient


def norm_over_the_wrong_axis(x):
    x = nn.Dense(6)(x)
    mean = x.mean(-1)
    variance = jnp.maximum(0.0, jnp.square(x).mean(-1) - jnp.square(mean))
    return (x - mean[None]) * (jax.lax.rsqrt(variance[None] + 1e-6) * jnp.arange(6.0))


ROWS, IMAGES = (6, 6), (3, 9, 8, 2)
# The module, its input's shape, the native calls that it should make, and whether XLA keeps products.
CASES = {
    **{name: (mlp(getattr(nn, name)), ROWS, 1, False) for name in ACTIVATIONS},
    "layer norm": (mlp(nn.relu, nn.LayerNorm), ROWS, 1, False),
    "one row": (mlp(nn.relu, nn.LayerNorm), (1, 6), 1, False),
    "tokens": (mlp(nn.elu, nn.LayerNorm), (2, 3, 6), 1, False),
    "residual": (residual, ROWS, 1, False),
    "convolutions": (nature, IMAGES, 1, False),
    "padding": (lambda x: nn.Dense(2)(nn.Conv(3, (3, 2))(nn.Conv(3, (3, 3))(x))), IMAGES, 3, False),
    "joined": (lambda x: nn.Dense(3)(jnp.concatenate([x, jnp.sin(x)], -1)), ROWS, 1, False),
    "bare product": (lambda x: jnp.tanh(x @ jnp.sin(x) + 1), ROWS, 1, False),
    "two readers": (two_readers, ROWS, 2, False),
    "another activation": (mlp(nn.leaky_relu), ROWS, 3, False),
    "another elu": (mlp(lambda x: nn.elu(x, 0.5)), ROWS, 3, False),
    "another gelu": (mlp(lambda x: nn.gelu(x, approximate=False)), ROWS, 3, False),
    "another gradient": (mlp(relu), ROWS, 3, False),
    "another epsilon": (mlp(nn.relu, lambda: nn.LayerNorm(0.1)), ROWS, 2, False),
    "another axis": (norm_over_the_wrong_axis, ROWS, 1, False),
    "two activations": (lambda x: jnp.tanh(nn.relu(nn.Dense(6)(x)) + jnp.ones(6)), ROWS, 1, False),
    "no gradient": (mlp(jnp.tanh, lambda: jax.lax.stop_gradient), ROWS, 2, False),
    "dilated": (lambda x: nn.Conv(3, (2, 2), kernel_dilation=2)(x), IMAGES, 0, True),
    "groups": (lambda x: nn.Conv(4, (2, 2), feature_group_count=2)(x), IMAGES, 0, True),
    "bfloat16": (lambda x: nn.Dense(3, dtype=jnp.bfloat16)(x), ROWS, 0, True),
    "attention": (lambda x: nn.MultiHeadAttention(2)(x), (2, 3, 6), 0, True),
}


def check(apply, params, x, calls, products):
    def native(params, x):
        with fast_paths():
            return with_native_layers(lambda: apply(params, x))

    def both_ways(function):
        y, back = jax.vjp(function, params, x)
        return y, back(jnp.cos(y))

    traced = jax.make_jaxpr(native)(params, x)
    assert (str(traced).count("jaxrl_native"), has_products(traced.jaxpr)) == (calls, products)
    ours, right = (jax.jit(both_ways, static_argnums=0)(f) for f in (native, lambda *a: apply(*a)))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(right), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-4, atol=1e-4)


def drawn(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("name", CASES)
def test_a_linen_module_gives_what_it_says_in_as_few_calls_as_it_can(name):
    body, shape, *expected = CASES[name]
    x, module = drawn(np.empty(shape)), Written(body)
    check(module.apply, drawn(jax.eval_shape(module.init, KEY, x)), x, *expected)


def test_an_nnx_module_is_one_call():
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(6, 9, rngs=rngs), nnx.LayerNorm(9, rngs=rngs), nnx.swish
        return nnx.Sequential(*layers, nnx.Linear(9, 2, rngs=rngs))

    graph, shapes = nnx.split(nnx.eval_shape(make))
    check(lambda x, obs: nnx.merge(graph, x)(obs), drawn(shapes), drawn(np.empty(ROWS)), 1, False)


def test_a_print_inside_a_module_still_prints(capsys):
    def printing():
        hidden = jnp.ones((1, 2)) @ jnp.ones((2, 1))
        jax.debug.print("{}", hidden)
        return jnp.tanh(hidden)

    with fast_paths():
        jax.block_until_ready(jax.jit(lambda: with_native_layers(printing))())
    assert capsys.readouterr().out == "[[2.]]\n"


def attending(x):
    return nn.MultiHeadAttention(1)(nn.Dense(4)(x)[:, None])[:, 0]


@pytest.mark.parametrize(("body", "in_blocks"), [(mlp(nn.gelu), True), (attending, False)])
def test_runs_go_in_blocks_unless_xla_keeps_some_products(body, in_blocks):
    layout = Layout.of(rl.PPO(network=Written(body)), rl.make("CartPole-v1"), 64)
    assert (layout.block > 1) == in_blocks


@pytest.mark.parametrize(("seeds", "envs"), [(1, 4), (8, 4), (1, 1024)])
def test_layers_stay_joined_in_each_layout_over_the_devices(seeds, envs):
    def every_layer(x):
        for activation in (nn.relu, nn.swish, nn.elu, nn.gelu):
            x = activation(nn.LayerNorm()(nn.Dense(8)(x)))
        return x

    def calls(network):
        agent = rl.PPO(network=network, num_envs=envs, rollout_length=8)
        program = Experiment.of(agent, "SpeedLimit-v0", 64, seeds, None, 0, 100).program(0, seeds)
        return program.loops[None].as_text().count('"jaxrl_layers_')

    assert calls(Written(every_layer)) == calls(None)


def test_a_module_learns_the_same_with_the_kernel_and_without(monkeypatch):
    agent = rl.PPO(network=Written(mlp(nn.swish, nn.LayerNorm)), num_envs=4, rollout_length=8)
    found = []
    for build in (library.chosen(), library.OFF):
        monkeypatch.setenv(library.VARIABLE, build)
        result = quiet(agent, "SpeedLimit-v0", 64, 2 * jax.device_count(), eval_episodes=0)
        found.append(jax.tree.leaves(result.state(1).params))
    for a, b in zip(*found, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)
