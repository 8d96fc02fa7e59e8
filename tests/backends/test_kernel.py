"""The native kernel beside plain JAX, in each build that this machine can run.

`make test-sanitized` runs this file under AddressSanitizer.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special

from jaxrl_course.backends import gru, training
from jaxrl_course.backends import layers as layers_module
from jaxrl_course.backends.cpu import library
from jaxrl_course.backends.hardware import CPU
from jaxrl_course.backends.layers import CONVOLUTION, DENSE, NORM, Layer
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.ops import adam

BUILDS = library.available()
pytestmark = pytest.mark.skipif(not BUILDS, reason="installed with no compiler")

# On both sides of each vector's width, a tile's, and a block's.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 48, 64, 65, 127, 129, 260])
ACTIVATIONS = st.sampled_from([None, *layers_module.ACTIVATIONS])
LAYERS = "layers_forward", "layers_backward"
RUNS = st.sampled_from([(), (1,), (3,), (2, 2)])


def draw(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def network(shape, plan, runs=(), seed=0):
    """Layers from rows of (kind, size, activation[, settings]), an input, and a cotangent."""
    rng, layers = np.random.default_rng(seed), []
    x = draw(rng, *runs, *shape)
    for kind, size, activation, *more in plan:
        inputs, more = int(np.prod(shape[1:])), dict(*more)
        filters = (*more.pop("sides", (3, 3)), shape[-1], size)
        sizes = {DENSE: (inputs, size), NORM: (inputs,), CONVOLUTION: filters}[kind]
        weights = draw(rng, *runs, *sizes) / np.float32(np.prod(sizes[:-1]) ** 0.5)
        layers.append(Layer(weights, draw(rng, *runs, sizes[-1]), kind, activation, **more))
        shape = Layer(np.empty(sizes), None, kind, None, **more).output_shape(shape)
    return layers, x, draw(rng, *runs, *shape)


def compiled(build, function, *args):
    """`function` as `rl.run` would compile it, or with no build, as plain JAX."""
    with CPU._replace(kernel=build).in_use(), fast_paths():
        return jax.jit(function).lower(*args).compile()


def leaves(tree):
    """Infinities become NaN. Which of the two comes out depends on how a formula is arranged."""
    return [np.where(np.isfinite(x), x, np.nan) for x in jax.tree.leaves(tree)]


def agree(function, *args, calls, builds=BUILDS, tolerance=2e-5):
    """Each array is held to a share of its largest number, and is finite in the same places."""
    right = leaves(compiled(None, function, *args)(*args))
    for build in builds:
        program = compiled(build, function, *args)
        assert all(f"jaxrl_{name}" in program.as_text() for name in calls)
        for ours, theirs in zip(leaves(program(*args)), right, strict=True):
            size = np.nan_to_num(np.abs(theirs)).max(initial=1.0)
            np.testing.assert_allclose(ours, theirs, 0, tolerance * size, err_msg=build)


def passes(layers, x, dy):
    """The output alone, then with the gradients of the parameters, the input, and both."""
    forward = training.feed_forward
    y, back = jax.vjp(forward, layers, x)
    of_layers = jax.vjp(lambda layers: forward(layers, x), layers)[1](dy)
    of_x = jax.vjp(lambda x: forward(layers, x), x)[1](dy)
    return forward(layers, x), y, back(dy), of_layers, of_x


def over(runs, function):
    return functools.reduce(lambda f, _: jax.vmap(f), runs, function)


@settings(max_examples=15)
@given(SIZES, SIZES, st.lists(st.tuples(SIZES, ACTIVATIONS), min_size=1, max_size=4), RUNS)
@example(1, 1, [(1, "tanh")], ())
@example(1, 4, [(64, "tanh"), (64, "tanh"), (2, None)], (3,))
@example(301, 260, [(131, "relu"), (3, None)], ())  # enough work for two threads
@example(129, 260, [(65, "tanh"), (3, None)], (3,))
@example(601, 512, [(131, "elu")], ())  # the weights' gradient goes in panels
def test_dense_layers(rows, inputs, layers, runs):
    arguments = network((rows, inputs), [(DENSE, *layer) for layer in layers], runs)
    agree(over(runs, passes), *arguments, calls=LAYERS)


@settings(max_examples=6)
@given(SIZES, *[st.sampled_from([64, 128, 192])] * 2, st.sampled_from([-9, 0, 9]), RUNS)
@example(601, 128, 64, 0, ())
def test_products_that_skip_a_relus_zeros(rows, first, second, shift, runs):
    """With a `shift`, a layer's units are all dead, or all alive."""
    plan = [(DENSE, first, "relu"), (DENSE, second, "relu"), (DENSE, second, "relu", {"skip": 1})]
    layers, x, dy = network((rows, 64), plan, runs)
    layers[0].bias[:] += shift
    agree(over(runs, passes), layers, x, dy, calls=LAYERS)


@settings(max_examples=8)
@given(SIZES, SIZES.filter(lambda n: n > 3), ACTIVATIONS, RUNS, st.booleans())
def test_layer_normalisation(rows, size, activation, runs, first):
    plan = [(DENSE, size, None), (NORM, 0, activation), (DENSE, 2, None)][first:]
    arguments = network((rows, size + 1), plan, runs)
    agree(over(runs, passes), *arguments, calls=LAYERS, tolerance=2e-4)


PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=8)
@given(
    st.tuples(*(st.sampled_from(x) for x in ([1, 5], [7, 10], [8, 13], [1, 3, 4, 7]))),
    st.sampled_from([1, 5, 16, 17]),
    PAIRS,
    PAIRS,
    ACTIVATIONS,
    RUNS,
)
@example((300, 10, 10, 4), 16, (3, 3), (1, 1), "tanh", ())
@example((3, 36, 30, 4), 32, (8, 7), (4, 3), "gelu", ())
def test_convolutions(shape, filters, sides, strides, activation, runs):
    first = CONVOLUTION, filters, activation, {"sides": sides, "strides": strides}
    plan = [first, (CONVOLUTION, 16, None, {"sides": (2, 1), "strides": (1, 2)}), (DENSE, 3, "elu")]
    agree(over(runs, passes), *network(shape, plan, runs), calls=LAYERS)


@settings(max_examples=8)
@given(SIZES, SIZES.filter(lambda n: n > 3), ACTIVATIONS, st.integers(0, 2), RUNS)
@example(300, 128, "swish", 0, ())
@example(5, 4, "tanh", 1, ())
def test_residual_blocks(rows, size, activation, first, runs):
    block = [(NORM, 0, None), (DENSE, 33, activation), (DENSE, size, None, {"skip": 3})]
    short = (DENSE, size, activation, {"skip": 1})
    plan = [(DENSE, size, activation), short, *block, *block, short][first:]
    agree(over(runs, passes), *network((rows, size), plan, runs), calls=LAYERS, tolerance=2e-4)


@settings(max_examples=8)
@given(SIZES, st.lists(SIZES, min_size=2, max_size=3), st.sampled_from([DENSE, NORM]), RUNS)
@example(300, [3, 1], DENSE, ())
def test_an_input_in_parts(rows, widths, first, runs):
    plan = [(first, 17, "swish"), (DENSE, 2, None)]
    layers, x, dy = network((rows, sum(widths) + 2), plan, runs)

    def each_part(layers, parts, dy):
        y, back = jax.vjp(training.feed_forward, layers, *parts)
        of_last = jax.vjp(lambda x: training.feed_forward(layers, *parts[:-1], x), parts[-1])[1]
        return y, back(dy), of_last(dy)

    parts = np.split(x, np.cumsum(widths[:-1]) + 2, -1)
    agree(over(runs, each_part), layers, parts, dy, calls=LAYERS, tolerance=2e-4)


@pytest.mark.parametrize("share", [0.0, 0.5, 0.99])
def test_samples_whose_output_has_no_gradient(share):
    plan = [(CONVOLUTION, 5, "relu"), (DENSE, 19, None), (NORM, 0, "gelu")]
    plan += [(DENSE, 19, "tanh", {"skip": 2}), (DENSE, 2, None)]
    layers, x, dy = network((300, 4, 5, 2), plan)
    dy *= np.random.default_rng(0).random(dy.shape) < share
    agree(passes, layers, x, dy, calls=LAYERS)


@settings(max_examples=10)
@given(st.sampled_from([1, 2, 7, 40]), SIZES, SIZES.filter(lambda n: n < 100), RUNS)
@example(64, 4, 64, (3,))
@example(3, 260, 65, ())  # enough work for two threads
@example(40, 1, 260, ())  # and a thread with no environment
def test_a_gru_over_sequences(steps, envs, size, runs):
    rng = np.random.default_rng(0)
    cell = gru.Cell(
        draw(rng, *runs, size, 3 * size) / np.float32(size**0.5), draw(rng, *runs, size)
    )
    inputs, first = draw(rng, *runs, steps, envs, 3 * size), draw(rng, *runs, envs, size)
    done, dy = rng.random((*runs, steps, envs)) < 0.2, draw(rng, *runs, steps, envs, size)

    def both_ways(cell, inputs, first, done, dy):
        unroll = functools.partial(training.unroll_gru, done=done)
        y, back = jax.vjp(unroll, cell, inputs, first)
        return unroll(cell, inputs, first), y, back(dy)

    arguments = cell, inputs, first, done, dy
    agree(over(runs, both_ways), *arguments, calls=("gru_forward", "gru_backward"))


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", ["input", "weights", "cotangent"])
def test_what_is_not_finite_goes_where_it_goes_in_plain_jax(activation, value, place):
    plan = [(DENSE, 19, activation), (DENSE, 3, None)]
    layers, x, dy = network((7, 5), plan, runs=(2,))
    {"input": x, "weights": layers[0].weights, "cotangent": dy}[place][0, 2, 1] = value
    agree(jax.vmap(passes), layers, x, dy, calls=LAYERS)


@pytest.mark.parametrize("build", BUILDS)
def test_tanh_beside_float64(build):
    x = np.concatenate([np.linspace(0, 12, 20_000), np.logspace(-30, 30, 2000), [np.inf]])
    x = np.concatenate([x, -x]).astype(np.float32)[:, None]
    layers = [Layer(np.ones((1, 1), np.float32), np.zeros(1, np.float32), DENSE, "tanh")]
    y = compiled(build, training.feed_forward, layers, x)(layers, x)
    np.testing.assert_allclose(y, np.tanh(x.astype(np.float64)), rtol=5e-7)
    assert np.abs(y).max() == 1 == np.abs(y)[np.abs(x) > 10].min()


EXACT = {
    "swish": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_smooth_activations_and_their_slopes_beside_float64(name):
    x = np.concatenate([np.linspace(1e-3, 30, 20_000), np.logspace(-4, 9, 2000)])
    x = np.concatenate([x, -x]).astype(np.float32).reshape(-1, 8)
    layers = [Layer(np.eye(8, dtype=np.float32), np.zeros(8, np.float32), DENSE, name)]
    exact, step = x.astype(np.float64), 1e-6 * np.abs(x.astype(np.float64))
    slope = (EXACT[name](exact + step) - EXACT[name](exact - step)) / (2 * step)
    for build in BUILDS:
        arguments = layers, x, np.ones_like(x)
        y, *_, (dx,) = compiled(build, passes, *arguments)(*arguments)
        np.testing.assert_array_less(abs(y - EXACT[name](exact)), 4e-7 * abs(exact))
        np.testing.assert_allclose(dx, slope, atol=1e-5)


@settings(max_examples=8)
@given(st.lists(SIZES, min_size=1, max_size=4), st.sampled_from([None, 0.5, 1e3]), RUNS)
@example([260, 120_001, 3], 0.5, ())  # enough work for two threads
def test_adam_beside_optax(sizes, max_norm, runs):
    rng = np.random.default_rng(0)
    params = [draw(rng, *runs), *(draw(rng, *runs, size) for size in sizes)]
    gradients = [draw(rng, *runs, 20, *x.shape[len(runs) :]) for x in params]
    clip = [] if max_norm is None else [optax.clip_by_global_norm(max_norm)]
    stock = optax.chain(*clip, optax.adam(0.1, eps=1e-7))

    def ours(params, gradients):
        def step(carry, gradient):
            return adam.descend(*carry, gradient, 0.1, max_norm)[:2], None

        return jax.lax.scan(step, (params, adam.init(params)), gradients)[0][0]

    def theirs(params, gradients):
        def step(carry, gradient):
            change, state = stock.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], change), state), None

        return jax.lax.scan(step, (params, stock.init(params)), gradients)[0][0]

    right = jax.jit(over(runs, theirs))(params, gradients)
    for build in BUILDS:
        program = compiled(build, over(runs, ours), params, gradients)
        assert "jaxrl_adam" in program.as_text()
        for a, b in zip(program(params, gradients), right, strict=True):
            np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_adam_on_a_gradient_that_is_zero_or_not_finite(value, max_norm):
    params, gradient = ([np.full(n, x, np.float32) for n in (19, 3)] for x in (1, 0))
    gradient[0][17] = value

    def step(params, gradient):
        return adam.descend(params, adam.init(params), gradient, 0.1, max_norm), params

    agree(step, params, gradient, calls=("adam",))


def loss(layers, x):
    return jnp.sin(training.feed_forward(layers, x)).sum()


def squared_gradient(layers, x):
    return optax.tree.norm(jax.grad(loss, (0, 1))(layers, x), squared=True)


def after_a_step(layers, x):
    return loss(adam.descend(layers, adam.init(layers), jax.grad(loss)(layers, x), 0.1, 0.5)[0], x)


TRANSFORMED = {
    "forward mode": lambda p, x: jax.jvp(loss, (p, x), (p, x)),
    "a Hessian product": lambda p, x: jax.jvp(jax.grad(lambda p: loss(p, x)), (p,), (p,)),
    "a gradient penalty": jax.grad(squared_gradient),
    "a Hessian": jax.hessian(loss, 1),
    "a gradient through Adam": jax.grad(after_a_step, 1),
    "a gradient for each row": lambda p, x: jax.vmap(jax.grad(loss), (None, 0))(p, x[:, None]),
    "a Jacobian": jax.jacrev(training.feed_forward, 1),
    "a checkpoint": jax.grad(jax.checkpoint(loss)),
    "one input for several networks": lambda p, x: jax.grad(
        lambda p: jax.vmap(loss, (0, None))(jax.tree.map(lambda w: jnp.stack([w, -w]), p), x).sum()
    )(p),
}
SMALL = network((5, 3), [(DENSE, 9, None), (NORM, 0, "tanh"), (DENSE, 2, None)])[:2]


@pytest.mark.parametrize("name", TRANSFORMED)
def test_other_transformations(name):
    agree(TRANSFORMED[name], *SMALL, calls=(), builds=[BUILDS[-1], library.OFF], tolerance=1e-3)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_an_exported_program_holds_no_call_of_ours(platform):
    with CPU._replace(kernel=BUILDS[-1]).in_use(), fast_paths():
        exported = jax.export.export(jax.jit(after_a_step), platforms=[platform])(*SMALL)
        lowered = jax.jit(after_a_step).trace(*SMALL).lower(lowering_platforms=(platform,))
    assert "custom_call" not in exported.mlir_module()
    assert ("@jaxrl_layers_forward" in lowered.as_text()) == (platform == "cpu")
    if platform == "cpu":
        np.testing.assert_allclose(exported.call(*SMALL), after_a_step(*SMALL), rtol=1e-4)


@pytest.mark.parametrize("rows", [37, 4001])
def test_a_gradient_depends_on_neither_what_ran_before_nor_which_thread_ran(rows):
    arguments = network((rows, 50), [(DENSE, 39, "tanh"), (DENSE, 3, None)])
    spoiled = jax.tree.map(lambda x: x * np.nan, network((200, 70), [(DENSE, 70, "tanh")] * 2))
    for build in BUILDS:
        program = compiled(build, passes, *arguments)
        before = jax.device_get(program(*arguments))
        jax.block_until_ready(compiled(build, passes, *spoiled)(*spoiled))
        for _ in range(20):
            jax.tree.map(np.testing.assert_array_equal, program(*arguments), before)
