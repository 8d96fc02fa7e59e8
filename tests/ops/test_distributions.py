"""The joint and squashed heads against Distrax, SciPy and their own samples."""

import distrax
import jax
import numpy as np
import pytest
import scipy.stats
from helpers import KEY
from pytest import approx

import jaxrl_course as rl
from jaxrl_course.envs.joint_spaces import as_action_space
from jaxrl_course.ops.distributions import LateSquashedGaussian

SPACE = as_action_space(
    {
        "c": rl.Box(0, 1, (1,)),
        "a": rl.Box(0, 1, (2,)),
        "b": {"x": rl.MultiDiscrete([2, 3]), "y": rl.MultiDiscrete([2, 2])},
    }
)


def oracle(x):
    """Outputs 0 to 11 are the means and logits in the order of the names; the spreads follow."""
    return [
        distrax.MultivariateNormalDiag(x[:2], jax.numpy.exp(x[12:14])),
        *(distrax.Categorical(x[a:b]) for a, b in ((2, 4), (4, 7), (7, 9), (9, 11))),
        distrax.MultivariateNormalDiag(x[11:12], jax.numpy.exp(x[14:])),
    ]


@jax.jit
def ours_and_distraxs(output, other, key):
    head, p, q = SPACE.distribution(), oracle(output), oracle(other)
    action = head.sample(output, head.noise(key, (), SPACE.outputs))
    parts = [action["a"], *action["b"]["x"], *action["b"]["y"], action["c"]]
    ours = [head.log_prob(output, action), head.entropy(output), head.kl(output, other)]
    theirs = [
        sum(x.log_prob(part) for x, part in zip(p, parts, strict=True)),
        sum(x.entropy() for x in p),
        sum(x.kl_divergence(y) for x, y in zip(p, q, strict=True)),
    ]
    return [*ours, head.as_distrax(distrax, output).log_prob(action)], [*theirs, theirs[0]]


@pytest.mark.parametrize("seed", range(5))
def test_a_nested_head_agrees_with_distrax(seed):
    output, other = np.random.default_rng(seed).normal(0, 0.7, (2, 15)).astype(np.float32)
    np.testing.assert_allclose(*ours_and_distraxs(output, other, jax.random.key(seed)), atol=1e-4)


def test_choices_are_drawn_independently_and_under_their_mask():
    space = as_action_space({"a": rl.MultiDiscrete([2, 3]), "b": rl.Discrete(2)})
    head, logits = space.distribution(), np.log(np.float32([1, 3, 1, 50, 4, 1, 1]))
    output = space.masked(np.tile(logits, (20_000, 1)), {"a": np.array([1, 1, 1, 0, 1], bool)})
    drawn = jax.jit(lambda: head.sample(output, head.noise(KEY, (20_000,), 7)))()
    counts = np.bincount(6 * drawn["a"][:, 0] + 2 * drawn["a"][:, 1] + drawn["b"], minlength=12)
    right = np.einsum("i,j,k", [0.25, 0.75], [0.2, 0, 0.8], [0.5, 0.5]).ravel()
    assert not counts[right == 0].any()
    assert scipy.stats.chisquare(counts[right > 0], 20_000 * right[right > 0]).pvalue > 1e-3


@pytest.mark.parametrize(("mean", "std"), [(0, 0.1), (0.5, 1), (-4, 0.5), (1, 2)])
def test_a_squashed_gaussian_agrees_with_distrax_and_with_integration(mean, std):
    head, output = LateSquashedGaussian(), np.float32([mean, np.log(std)])
    squashed = distrax.Transformed(distrax.Normal(float(mean), float(std)), distrax.Tanh())
    raw = np.float32([mean + 0.3 * std])
    right = float(squashed.log_prob(head.emit(raw)[0]))
    assert float(head.log_prob(output, raw)) == approx(right, abs=2e-3)
    normal = scipy.stats.norm(mean, std)
    slope = normal.expect(lambda x: -2 * (np.logaddexp(x, -x) - np.log(2)))
    assert float(head.entropy(output)) == approx(normal.entropy() + slope, abs=0.01)
