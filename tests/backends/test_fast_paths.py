"""Each shortcut beside the plain version that it must agree with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import KEY, Counter, random_policy

import jaxrl_course as rl
from jaxrl_course.backends import random
from jaxrl_course.backends.cpu import reductions
from jaxrl_course.backends.cpu.fusion import once
from jaxrl_course.backends.cpu.packing import pack
from jaxrl_course.backends.layers import convolve, stock_convolution
from jaxrl_course.rollout import sum_tree
from jaxrl_course.rollout.minibatches import scan_minibatches


@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (3, 1)])
def test_convolution_and_its_gradient(stride):
    x, kernel = random.normal(KEY, (2, 9, 10, 3)), random.normal(jax.random.key(1), (3, 3, 3, 4))
    ours, stock = (
        jax.jit(jax.value_and_grad(lambda x, k, f=f: jnp.sin(f(x, k, stride)).sum(), (0, 1)))(
            x, kernel
        )
        for f in (convolve, stock_convolution)
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)


@pytest.mark.parametrize("width", [1, 5, 40])
def test_short_reductions(width):
    x = jnp.round(random.normal(KEY, (200, width)))
    np.testing.assert_array_equal(reductions.argmax(x), x.argmax(-1))
    np.testing.assert_array_equal(reductions.maximum(x), x.max(-1))


def test_once_changes_no_value_and_leaves_accelerators_no_branch():
    x = random.normal(KEY, (5, 7))
    held = jax.jit(jax.vmap(lambda row: once(jnp.argmax, row)))
    np.testing.assert_array_equal(held(x), x.argmax(-1))
    for platform, branches in (("cpu", True), ("cuda", False), ("tpu", False)):
        text = jax.export.export(held, platforms=[platform])(x).mlir_module()
        assert ("optimization_barrier" in text) == branches


def test_the_nth_key_is_the_one_that_fan_out_gives():
    each = jax.vmap(random.nth, (None, 0))(KEY, jnp.arange(300))
    assert (each == random.fan_out(KEY, (300,))).all()


def test_the_key_of_seed_zero_gives_ordinary_draws():
    first = jax.vmap(lambda seed: random.normal(jax.random.key(seed), ()))(jnp.arange(50))
    assert np.abs(first).max() < 3.5
    assert len(set(first.tolist())) == 50
    task = rl.make("SpeedLimit-v0")
    assert abs(random_policy(task).act([0.5], KEY) - 0.5) <= abs(first[0]) / 2 + 1e-6
    assert abs(rl.make("Bandit-v0").step(jnp.zeros(10), jnp.array(0), KEY)[1].reward) < 3.5


def test_packing_loses_nothing():
    tree = {
        "floats": jnp.array([[1e-30, -0.1], [jnp.inf, 3]]),
        "ints": jnp.array([2**31 - 1, -5]),
        "flags": jnp.array([True, False]),
        "image": jnp.arange(200, dtype=jnp.uint8).reshape(2, 10, 10),
    }
    arrays, unpack = pack(tree)
    for name, x in unpack([x[::-1] for x in arrays]).items():
        np.testing.assert_array_equal(x, tree[name][::-1], strict=True)


@pytest.mark.parametrize(
    ("draw", "law"),
    [(random.uniform, "uniform"), (random.normal, "norm"), (random.gumbel, "gumbel_r")],
)
def test_cheap_draws_follow_their_laws_along_and_across_keys(draw, law):
    nested = jax.vmap(lambda key: draw(key, (400,)))(random.fan_out(KEY, (400,)))
    seeded = jax.vmap(lambda seed: draw(jax.random.key(seed), (400,)))(jnp.arange(400))
    for x in (np.asarray(nested), np.asarray(seeded)):
        for sample in (x.ravel(), x[:, 0], x[0]):
            assert scipy.stats.kstest(sample, law).pvalue > 1e-3
        ranks = (scipy.stats.rankdata(x).reshape(x.shape) - 1) * 8 // x.size
        for first, second in ((ranks[::2], ranks[1::2]), (ranks[:, ::2], ranks[:, 1::2])):
            assert (
                scipy.stats.chisquare(np.bincount((8 * first + second).astype(int).ravel())).pvalue
                > 1e-3
            )


@pytest.mark.parametrize("size", [1, 13, 96, 512])
def test_shuffles_are_permutations_and_well_mixed(size):
    orders = np.asarray(random.permutations(KEY, 8000, size))
    assert (np.sort(orders) == np.arange(size)).all()
    if size > 1:
        assert scipy.stats.chisquare(np.bincount(orders[:, 0], minlength=size)).pvalue > 1e-3
        for gap in (1, 8):  # How far apart neighbours land is uniform too.
            apart = np.bincount((orders[:, gap] - orders[:, 0]) % size, minlength=size)[1:]
            assert scipy.stats.chisquare(apart).pvalue > 1e-3


@pytest.mark.parametrize("keep_sequences", [False, True])
def test_each_epoch_visits_every_step_once(keep_sequences):
    data = jnp.arange(16 * 8).reshape(16, 8)
    _, seen = scan_minibatches(lambda c, x: (c, x), None, data, KEY, 3, 4, keep_sequences)
    epochs = np.asarray(seen).reshape(3, -1)
    assert (np.sort(epochs) == np.arange(128)).all()
    assert (epochs[0] != epochs[1]).any()
    if keep_sequences:
        assert (np.diff(seen, axis=1) == 8).all()


def test_sum_tree_draws_in_proportion_and_never_a_zero():
    weights = np.random.default_rng(0).random(700) * (np.arange(700) % 7 > 2)
    tree = sum_tree.update(sum_tree.empty(700), jnp.arange(700), jnp.full(700, 1e6))
    tree = sum_tree.update(tree, jnp.arange(700), jnp.asarray(weights))
    uniform = random.uniform(KEY, (len(tree), 200_000)).at[:, :2].set(jnp.array([0.0, 1.0]))
    index, found = jax.jit(sum_tree.draw)(tree, uniform)
    np.testing.assert_allclose(found, weights[index], rtol=1e-6)
    counts = np.bincount(index, minlength=700)
    assert not counts[weights == 0].any()
    assert (
        scipy.stats.chisquare(
            counts[weights > 0], 200_000 * weights[weights > 0] / weights.sum()
        ).pvalue
        > 1e-3
    )
    assert len(sum_tree.empty(16**5)) == 5


def test_reused_critic_outputs_equal_a_second_pass():
    task, agent = Counter(max_steps_in_episode=5), rl.PPO(hidden=(8,))

    @jax.jit
    def both():
        state = agent.init(task, KEY)
        steps = agent.collect(task, state, agent.policy(task, state), KEY, 12)[1]
        critic = agent.networks(task, state.params, state.normalizer).critic
        return critic.before_and_after(steps, ())[1], critic(steps.next_obs)[0]

    np.testing.assert_allclose(*both(), atol=1e-5)
