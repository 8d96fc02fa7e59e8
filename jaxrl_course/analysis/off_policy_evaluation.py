"""Off-policy evaluation: what a policy would have earned, from another policy's logs."""

import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxrl_course.analysis.fitted_q import FittedQ, Steps
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import UNIT, check_type, checked
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.networks.policy import Policy
from jaxrl_course.storage.dataset import STOP_REASONS, Dataset, check_fits

PerStep = Float[np.ndarray, "E T"]
PerEpisode = Float[np.ndarray, "E"]
FEWEST_EFFECTIVE = 30


def importance_sampling(
    ratio: PerStep, reward: PerStep, gamma: float
) -> tuple[PerEpisode, PerEpisode, PerEpisode]:
    """Each episode's weight, ordinary estimate and per-decision estimate."""
    weights, reward = np.cumprod(ratio, 1), reward * gamma ** np.arange(reward.shape[1])
    return weights[:, -1], weights[:, -1] * reward.sum(1), (weights * reward).sum(1)


def doubly_robust(
    ratio: PerStep, reward: PerStep, q: PerStep, value: PerStep, gamma: float
) -> PerEpisode:
    """Jiang and Li (2016): a model's value, corrected by its importance-weighted errors."""
    estimate = np.zeros(len(ratio))
    for t in reversed(range(ratio.shape[1])):
        estimate = value[:, t] + ratio[:, t] * (reward[:, t] + gamma * estimate - q[:, t])
    return estimate


def evaluate_offline(
    dataset: Dataset,
    policy: Policy,
    gamma: float = 0.99,
    *,
    deterministic: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """Estimate a discrete policy's discounted return from logs, in five ways.

    One row for each estimator, with its standard error, 95% interval and the effective sample
    size of the weights. `deterministic` evaluates the policy as `act` runs it without a key.
    It warns where the logs do not cover the policy.
    """
    check_type("dataset", dataset, Dataset, "an rl.Dataset, such as rl.read_logs(file) returns")
    check_type("policy", policy, Policy, "an rl.Policy, such as result.policy() returns")
    gamma = checked("gamma", gamma, "float", UNIT)
    if not isinstance(policy.action_space, Discrete):
        raise InputError(
            f"Off-policy evaluation needs discrete actions, not {policy.action_space}."
        )
    check_fits(dataset, policy.network.inputs, policy.action_space)
    own, episode, count = dataset.from_policy, dataset.episode, len(dataset.length)
    if np.isnan(dataset.log_prob[own]).any():
        raise InputError("dataset lacks the behaviour policy's probabilities (behaviour_prob).")
    if count < 2:
        raise InputError("dataset needs at least two episodes.")
    steps = _steps(dataset, policy, gamma, deterministic)
    rows, starts = np.arange(len(own)), np.cumsum(dataset.length) - dataset.length

    def padded(x: np.ndarray, fill: float = 0.0) -> PerStep:
        table = np.full((count, dataset.length.max()), fill)
        table[episode, rows - starts[episode]] = x
        return table

    chance = steps.probs[rows, steps.action]
    ratio, reward = (
        padded(np.where(own, chance / np.exp(dataset.log_prob), 1.0), 1.0),
        padded(steps.reward),
    )
    weight, ordinary, per_decision = importance_sampling(ratio, reward, gamma)

    # Each half is corrected by a model fitted to the other, which keeps the estimate unbiased.
    model, half = FittedQ(steps, _horizon(dataset, gamma)), episode % 2 == 0
    q = np.where(half[:, None], model.fit(1.0 * ~half, seed), model.fit(1.0 * half, seed))
    taken, value = q[rows, steps.action], (steps.probs * q).sum(-1)
    robust = doubly_robust(ratio, reward, padded(taken), padded(value), gamma)

    def fitted(counts: PerEpisode, seed: int) -> float:
        first = padded((steps.probs * model.fit(counts[episode], seed)).sum(-1))[:, 0]
        return float(counts @ first / counts.sum())

    def weighted(counts: PerEpisode) -> float:
        return float(counts @ ordinary / (counts @ weight)) if counts @ weight > 0 else np.nan

    random = np.random.default_rng(seed)
    resamples = random.multinomial(count, np.full(count, 1 / count), 200).astype(float)
    refits = [fitted(counts, i) for i, counts in enumerate(resamples[: 50 if model.tabular else 6])]
    ones = np.ones(count)
    table = pd.DataFrame(
        [
            _row("ordinary", ordinary.mean(), ordinary, count**-0.5),
            _row("weighted", weighted(ones), [weighted(counts) for counts in resamples]),
            _row("per_decision", per_decision.mean(), per_decision, count**-0.5),
            _row("doubly_robust", robust.mean(), robust, count**-0.5),
            _row("fitted_q", fitted(ones, seed), refits),
        ]
    )
    effective = weight.sum() ** 2 / (weight**2).sum() if weight.any() else 0.0
    _warn(dataset, weight, effective, model.uncovered())
    return table.assign(effective_sample_size=effective).set_index("estimator")


def _steps(dataset: Dataset, policy: Policy, gamma: float, deterministic: bool) -> Steps:
    def flat(obs: Any) -> np.ndarray:
        leaves = jax.tree.leaves(policy.network.inputs.encode(obs, None))
        return np.concatenate([np.reshape(x, (len(x), -1)) for x in leaves], 1)

    def probs(obs: Any) -> np.ndarray:
        return np.asarray(policy.probabilities(obs, deterministic), float)

    own, ended = dataset.from_policy, np.asarray(dataset.terminated)
    # What follows a termination has no weight, and may be NaN or outside the space.
    next_obs = jax.tree.map(lambda x, y: np.where(ended, x.T, y.T).T, dataset.obs, dataset.next_obs)
    # Where something else chose the action it would do so again, whatever the policy prefers.
    chances = probs(dataset.obs)
    chances = np.where(own[:, None], chances, np.eye(chances.shape[1])[dataset.action])
    last = np.diff(dataset.episode, append=-1) != 0
    return Steps(
        flat(dataset.obs),
        dataset.action,
        dataset.reward.astype(float),
        gamma * ~ended,
        flat(next_obs),
        chances,
        np.where(last[:, None], probs(next_obs), np.roll(chances, -1, 0)),
        own,
        last,
    )


def _horizon(dataset: Dataset, gamma: float) -> int:
    """The time limit if the logs show one, so that all five estimate the same quantity."""
    if (dataset.stop_reason == STOP_REASONS.index("truncated")).any() or gamma == 1:
        return int(dataset.length.max())
    return int(min(20 / (1 - gamma), 10_000))


def _row(name: str, value: float, samples: Any, scale: float = 1.0) -> dict[str, Any]:
    from scipy.special import stdtrit

    samples = np.asarray(samples)[np.isfinite(samples)]
    error = scale * samples.std(ddof=1) if len(samples) > 1 else np.nan
    reach = stdtrit(len(samples) - 1, 0.975) * error
    return {
        "estimator": name,
        "value": value,
        "standard_error": error,
        "low": value - reach,
        "high": value + reach,
    }


def _warn(dataset: Dataset, weight: PerEpisode, effective: float, uncovered: float) -> None:
    signs = []
    if effective < FEWEST_EFFECTIVE:
        signs.append(f"{len(weight):,} episodes are worth {effective:.1f} of the policy's own")
    if abs(weight.mean() - 1) > 0.1 + 3 * weight.std() / len(weight) ** 0.5:
        signs.append(f"the weights average {weight.mean():.2f}, where full coverage gives 1")
    if uncovered > 0.02:
        signs.append(f"{uncovered:.0%} of its choices were never logged in their state")
    if signs:
        warnings.warn(f"The logs do not cover this policy: {'; '.join(signs)}.", stacklevel=3)
    if failed := (dataset.stop_reason == STOP_REASONS.index("failed")).sum():
        warnings.warn(
            f"{failed} episodes stop where the collector failed, and count as ended there.",
            stacklevel=3,
        )
