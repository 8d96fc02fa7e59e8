"""The default networks' GRU is Flax's, whether it takes a step or a whole sequence."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.networks.layers import uniform_weights
from jaxrl_course.networks.modules import GRUCell

STEPS, ENVS, INPUTS, SIZE = 7, 3, 5, 18
rng = np.random.default_rng(0)
X = rng.normal(size=(STEPS, ENVS, INPUTS)).astype(np.float32)
FIRST = rng.normal(size=(ENVS, SIZE)).astype(np.float32)
DONE = rng.random((STEPS, ENVS)) < 0.3


def assert_close(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


def test_its_first_parameters_are_flaxs():
    ours = GRUCell().init(KEY, X[0], FIRST, DONE[:1])
    assert_close(
        ours, nn.GRUCell(SIZE, recurrent_kernel_init=uniform_weights(1)).init(KEY, FIRST, X[0])
    )


@pytest.mark.parametrize("paths", [contextlib.nullcontext, fast_paths])
def test_a_sequence_and_its_gradients_are_those_of_flaxs_steps(paths):
    def step_by_step(params, x, first):
        def step(state, now):
            state, _ = nn.GRUCell(SIZE).apply(params, state, now[0])
            return jnp.where(now[1][:, None], 0, state), state

        return jax.lax.scan(step, first, (x, DONE))[1].reshape(-1, SIZE)

    def at_once(params, x, first):
        with paths():
            return GRUCell().apply(params, x.reshape(-1, INPUTS), first, DONE)

    def with_gradients(function):
        states, back = jax.vjp(function, params, X, FIRST)
        return states, back(jnp.cos(states))

    params = jax.tree.map(lambda x: x + 0.1, nn.GRUCell(SIZE).init(KEY, FIRST, X[0]))
    assert DONE[:-1].any()
    assert_close(*(jax.jit(with_gradients, static_argnums=0)(f) for f in (at_once, step_by_step)))
