"""Bradley-Terry reward models: P(a is preferred to b) = sigmoid(reward(a) - reward(b))."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import expit

from jaxrl_course.backends import random
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.settings import NON_NEGATIVE, POSITIVE, Rule, checked
from jaxrl_course.data.precision import check_float32
from jaxrl_course.ops import adam

Rows = Float[np.ndarray, "N features"]

# On the summed loss, for weights of standardised features: enough to keep separable data finite.
PENALTY = 1e-3
RESAMPLES = 400
_MOST_REFITTED = 5_000


class RewardModel(Node):
    """A learned reward: call it on feature vectors. `preferences.fit_reward_model` makes one.

    Args:
        layers: The weights and the bias of each hidden tanh layer. A linear model has none.
        weights: Of the last, linear layer, which has no intercept.

    References:
        Bradley and Terry (1952), Rank Analysis of Incomplete Block Designs.
    """

    layers: Any  # (weights, bias) for each hidden layer, in the features' own units
    weights: Any

    def __call__(self, features: Float[Any, "*batch features"]) -> Float[Array, "*batch"]:
        x = jnp.asarray(features, float)
        # In its own units a feature may be 2020 ± 2, and a GPU's usual products keep three digits.
        with jax.default_matmul_precision("highest"):
            for weights, bias in self.layers:
                x = jnp.tanh(x @ weights + bias)
            return x @ self.weights

    def probability(self, first: Any, second: Any) -> Float[Array, "*batch"]:
        """Return the chance that the features `first` are preferred to the features `second`."""
        return jax.nn.sigmoid(self(first) - self(second))


@dataclasses.dataclass(frozen=True)
class RewardFit:
    """What `fit_reward_model` returns.

    Args:
        model: The `RewardModel`.
        weights: Each feature's weight. It is empty for a neural model.
        intervals: Each weight's 95% bootstrap interval.
        train_count: How many comparisons the model was fitted to.
        held_out_count: How many were held out to test it.
        held_out_accuracy: The share of those that it gets right; None if there are none.
        probabilities: That it gives to the chosen side, in the held-out rows or else in all.
    """

    model: RewardModel
    weights: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    train_count: int
    held_out_count: int
    held_out_accuracy: float | None  # None when nothing is held out
    probabilities: np.ndarray  # of the chosen side: in the held-out rows, or else in all


def fit_reward_model(
    chosen: Any,
    rejected: Any,
    features: Sequence[str] | None = None,
    *,
    prompts: Any = None,
    hidden: tuple[int, ...] = (),
    test_fraction: float = 0.25,
    seed: int = 0,
) -> RewardFit:
    """Fit a Bradley-Terry reward model to pairwise comparisons.

    The accuracy is on new responses: rows that share one, or a label in `prompts`, are held out
    together. The intervals resample them together too.

    Args:
        chosen: The features of the preferred sides, shaped (comparisons, features).
        rejected: Those of the other sides.
        features: The features' names.
        prompts: A label for each comparison's prompt.
        hidden: The sizes of hidden layers. With none, the model is linear.
        test_fraction: The share of comparisons to hold out.
        seed: Decides the split, the first weights and the resampling.

    Returns:
        A `RewardFit`.
    """
    chosen, rejected = np.asarray(chosen, float), np.asarray(rejected, float)
    if chosen.ndim != 2 or chosen.shape != rejected.shape or not chosen.size:
        shapes = f"{chosen.shape} and {rejected.shape}"
        raise InputError(f"chosen and rejected must both be (comparisons, features), got {shapes}.")
    if not np.isfinite(chosen - rejected).all():
        raise InputError("chosen and rejected must be finite.")
    names = [str(i) for i in range(chosen.shape[1])] if features is None else list(features)
    if len(names) != chosen.shape[1]:
        raise InputError(f"features has {len(names)} names for {chosen.shape[1]} columns.")
    hidden = checked("hidden", hidden, "tuple[int, ...]", POSITIVE)
    share = Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")
    fraction = checked("test_fraction", test_fraction, "float", share)
    generator = np.random.default_rng(checked("seed", seed, "int", NON_NEGATIVE))
    group, responses = _groups(chosen, rejected, prompts)
    order = np.argsort(generator.permutation(group.max() + 1))[group]  # each row's group's turn
    wanted = int(np.ceil(fraction * len(chosen)))
    held = order <= np.sort(order)[wanted - 1] if wanted else order < 0
    unseen = ~held
    if wanted and np.bincount(group).max() > max(1, len(group) / 2):
        # Most rows are linked, so hold out responses. A row with one of them is no test.
        sides = (generator.random(responses.max() + 1) < fraction**0.5)[responses]
        held, unseen, group = sides.all(0), ~sides.any(0), np.arange(len(group))
        held &= unseen.any()
    test, train = np.flatnonzero(held), np.flatnonzero(~held)
    if not len(train):
        raise InputError(
            f"test_fraction {fraction} leaves none of the {len(chosen)} comparisons to fit."
        )

    check_float32(names, np.vstack([chosen, rejected]))

    def fit(rows: np.ndarray) -> tuple[RewardModel, Any]:
        if hidden:
            return _fit_neural(chosen[rows], rejected[rows], hidden, seed), ()
        point, *ends = _fit_linear((chosen - rejected)[rows], group[rows], generator)
        return RewardModel(layers=(), weights=point), [*zip(names, point, *ends, strict=True)]

    model, rows = fit(train)
    weights = {name: float(point) for name, point, *_ in rows}
    intervals = {name: (float(low), float(high)) for name, _, low, high in rows}
    tested = model if not len(test) or unseen.sum() == len(train) else fit(unseen)[0]
    shown = test if len(test) else train
    if hidden:
        margin = np.asarray(tested(chosen[shown]) - tested(rejected[shown]), float)
    else:
        margin = (chosen - rejected)[shown] @ tested.weights
    accuracy = float((np.sign(margin).mean() + 1) / 2) if len(test) else None  # A tie is half.
    return RewardFit(model, weights, intervals, len(train), len(test), accuracy, expit(margin))


def _groups(chosen: Rows, rejected: Rows, prompts: Any) -> tuple[np.ndarray, np.ndarray]:
    """A number for each set of rows linked by responses or prompts, and one for each response."""
    import pandas as pd
    from scipy.sparse import coo_array, csgraph

    both, count = pd.DataFrame(np.vstack([chosen, rejected])), len(chosen)
    responses = pd.util.hash_pandas_object(both, index=False).factorize()[0]  # pyright: ignore
    # Where features take few values, such as ratings, different responses look alike by chance.
    if np.log(both.head(100_000).nunique()).sum() <= np.log(10 * (responses.max() + 1)):
        responses = np.arange(2 * count)
    responses = responses.reshape(2, count)
    labels = np.full(count, -1) if prompts is None else pd.Series(prompts).factorize()[0]
    if len(labels) != count:
        raise InputError(f"prompts has {len(labels)} labels for {count} comparisons.")
    ends = np.append(responses[1], np.where(labels < 0, responses[1], 2 * count + labels))
    links = coo_array((np.ones(2 * count), (np.tile(responses[0], 2), ends)), (3 * count,) * 2)
    return pd.factorize(csgraph.connected_components(links)[1][responses[0]])[0], responses


def _newton(x: Rows, counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The penalised maximum likelihood, and the curvature there."""

    def loss(weights: np.ndarray) -> float:
        return float(counts @ np.logaddexp(0, -x @ weights) + PENALTY * weights @ weights / 2)

    best = loss(weights)
    while True:
        wrong = expit(-x @ weights)
        curvature = (x.T * (counts * wrong * (1 - wrong))) @ x + PENALTY * np.eye(len(weights))
        step = np.linalg.solve(curvature, (counts * wrong) @ x - PENALTY * weights)
        while np.abs(step).max() > 1e-7 and (tried := loss(weights + step)) >= best:
            step /= 2
        if np.abs(step).max() <= 1e-7:
            return weights, curvature
        weights, best = weights + step, tried  # pyright: ignore[reportPossiblyUnboundVariable]


def _fit_linear(difference: Rows, group: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The weights, and the two ends of their intervals, which resample each `group` whole."""
    scale = np.sqrt((difference**2).mean(0))
    x, count = difference / np.where(scale > 0, scale, 1), len(difference)
    weights, curvature = _newton(x, np.ones(count), np.zeros(x.shape[1]))
    margin, block = x @ weights, np.unique(group, return_inverse=True)[1] % _MOST_REFITTED
    blocks = block.max() + 1
    resamples = generator.multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES)
    if (margin >= 0).all() and margin.any():
        message = "The comparisons are perfectly separable, so they give the weights' direction"
        warnings.warn(f"{message} alone: their size is arbitrary, with no interval.", stacklevel=4)
        draws = np.full((1, len(weights)), np.nan)
    elif count <= _MOST_REFITTED:
        draws = np.stack([_newton(x, counts[block], weights)[0] for counts in resamples])
    else:  # The fit is so near quadratic that one Newton step will do.
        pull = np.stack([np.bincount(block, column) for column in x.T * expit(-margin)], 1)
        draws = weights + np.linalg.solve(curvature, ((resamples - 1) @ pull).T).T
    ends = np.quantile(draws, [0.025, 0.975], axis=0)
    return np.vstack([weights, ends]) / np.where(scale > 0, scale, 1)


def _fit_neural(chosen: Rows, rejected: Rows, hidden: tuple[int, ...], seed: int) -> RewardModel:
    both = np.stack([chosen, rejected])
    centre, scale = both.mean((0, 1)), both.std((0, 1))
    scale = np.where(scale > 0, scale, 1)
    updates = int(np.clip(len(chosen) * 30 // 256, 200, 6000))  # about 30 passes
    model = _train(jnp.asarray((both - centre) / scale), jax.random.key(seed), hidden, updates)
    (weights, bias), *later = jax.tree.map(np.asarray, model.layers)
    first = (weights / scale[:, None], bias - centre / scale @ weights)
    return RewardModel(layers=(first, *later), weights=np.asarray(model.weights))


@jax.jit(static_argnames="hidden")
def _train(
    both: Float[Array, "2 N features"], key: Array, hidden: tuple[int, ...], updates: int
) -> RewardModel:
    key, *keys = jax.random.split(key, 1 + len(hidden))
    shapes = itertools.pairwise((both.shape[-1], *hidden))
    layers = [
        (random.normal(k, s) / s[0] ** 0.5, jnp.zeros(s[1]))
        for k, s in zip(keys, shapes, strict=True)
    ]
    model = RewardModel(layers=tuple(layers), weights=jnp.zeros(hidden[-1]))

    def update(i: Array, carry: Any) -> Any:
        batch = both[:, random.integers(jax.random.fold_in(key, i), (256,), both.shape[1])]
        gradient = jax.grad(lambda m: -jax.nn.log_sigmoid(m(batch[0]) - m(batch[1])).mean())(
            carry[0]
        )
        return adam.descend(carry[0], carry[1], gradient, 1e-2 * (1 - i / updates))[:2]

    return jax.lax.fori_loop(0, updates, update, (model, adam.init(model)))[0]
