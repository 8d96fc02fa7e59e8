"""Returns and value targets. Time is the first axis.

Two inputs keep time limits apart from terminations. `discount` is 0 only where the task
terminated, so a time limit still bootstraps. `done` marks either end, and stops every trace.
"""

from typing import Any

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends.loops import scan
from jaxrl_course.core.types import Scalar, Transition


def td_target(reward: Any, discount: Any, next_value: Any) -> Any:
    """r + discount * V(s'), where a terminal state's value is never read."""
    return reward + jnp.where(discount > 0, discount * next_value, 0.0)


def discounted_sum(
    x: Float[Array, "T *batch"], decay: Float[Array, "T *batch"]
) -> Float[Array, "T *batch"]:
    """y[t] = x[t] + decay[t] * y[t + 1], with nothing after the last step."""
    chex.assert_equal_shape([x, decay])

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        now = step[0] + step[1] * later
        return now, now

    return scan(back, jnp.zeros_like(x[0]), (x, decay), len(x), reverse=True)[1]


def episode_returns(
    steps: Transition, reward: Float[Array, "T E"], last_value: Any, gamma: Scalar
) -> Float[Array, "T E"]:
    """The return from each step of whole episodes. One cut by a time limit adds `last_value`."""
    reward = td_target(reward, gamma * steps.truncated, last_value)
    return discounted_sum(reward, gamma * ~steps.done)


def gae(
    reward: Float[Array, "T *batch"],
    discount: Float[Array, "T *batch"],
    done: Bool[Array, "T *batch"],
    value: Float[Array, "T *batch"],
    next_value: Float[Array, "T *batch"],
    trace_lambda: Scalar,
) -> Float[Array, "T *batch"]:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    chex.assert_equal_shape([reward, discount, done, value, next_value])
    error = td_target(reward, discount, next_value) - value
    return discounted_sum(error, discount * trace_lambda * ~done)


def lambda_returns(
    reward: Float[Array, "T *batch"],
    discount: Float[Array, "T *batch"],
    done: Bool[Array, "T *batch"],
    next_value: Float[Array, "T *batch"],
    trace_lambda: Scalar,
) -> Float[Array, "T *batch"]:
    """G[t] = r + discount * ((1 - lambda) * V(s') + lambda * G[t + 1]); Peng's Q(lambda)."""
    trace = jnp.where(done.at[-1].set(True), 0.0, trace_lambda)
    return discounted_sum(td_target(reward, discount * (1 - trace), next_value), discount * trace)


def n_step(
    reward: Float[Array, "n *batch"],
    discount: Float[Array, "n *batch"],
    stop: Bool[Array, "n *batch"],
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"], Array]:
    """Fold a window, up to its first `stop`, into one step.

    Returns the summed reward, the discount of the value that follows, and the position of the
    last step used, whose next observation is the one to bootstrap from.
    """
    total, weight, last = reward[0], discount[0], jnp.zeros(reward.shape[1:], jnp.int32)
    going = ~stop[0]
    for k in range(1, len(reward)):
        total = jnp.where(going, total + weight * reward[k], total)
        weight = jnp.where(going, weight * discount[k], weight)
        last, going = last + going, going & ~stop[k]
    return total, weight, last


def vtrace(
    reward: Float[Array, "T *batch"],
    discount: Float[Array, "T *batch"],
    done: Bool[Array, "T *batch"],
    value: Float[Array, "T *batch"],
    next_value: Float[Array, "T *batch"],
    ratio: Float[Array, "T *batch"],
    trace_lambda: Scalar = 1.0,
) -> Float[Array, "T *batch"]:
    """V-trace targets minus `value`, with ratios clipped at 1 (Espeholt et al., 2018).

    With both ratios clipped alike, the same sum is the policy gradient's advantage.
    """
    weight = jnp.minimum(ratio, 1.0)
    error = weight * (td_target(reward, discount, next_value) - value)
    return discounted_sum(error, discount * trace_lambda * weight * ~done)


def retrace(
    reward: Float[Array, "T *batch"],
    discount: Float[Array, "T *batch"],
    done: Bool[Array, "T *batch"],
    q: Float[Array, "T *batch"],
    next_value: Float[Array, "T *batch"],
    ratio: Float[Array, "T *batch"],
    trace_lambda: Scalar,
) -> Float[Array, "T *batch"]:
    """Retrace's targets for `q`, the values of the actions taken (Munos et al., 2016).

    `next_value` is the target policy's, and `ratio` is its probability of each action over the
    behaviour's. An error passes back through a step as far as the next action's ratio allows.
    """
    error = td_target(reward, discount, next_value) - q
    trace = trace_lambda * jnp.minimum(jnp.roll(ratio, -1, 0), 1.0)
    return q + discounted_sum(error, jnp.where(done, 0.0, discount * trace))


def standardize(
    x: Float[Array, "*batch"], axis: int | None = None, ddof: int = 0, epsilon: float = 1e-8
) -> Float[Array, "*batch"]:
    """Zero mean and unit variance. Equal values give exact zeros, not magnified rounding."""
    x = x - x.max(axis, keepdims=True)
    x = x - x.mean(axis, keepdims=True)
    variance = jnp.mean(x**2, axis, keepdims=True)
    if ddof:
        variance *= (count := x.size // variance.size) / (count - ddof)
    return x / (jnp.sqrt(variance) + epsilon)


def explained_variance(value: Float[Array, "*batch"], target: Float[Array, "*batch"]) -> Array:
    """1 for a perfect critic, 0 for a constant one; 0 too where the targets do not vary."""
    spread = target.var()
    return jnp.where(spread > 1e-12, 1 - (target - value).var() / spread, 0.0)
