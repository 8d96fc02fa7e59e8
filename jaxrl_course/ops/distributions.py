"""Heads turn a network's output into an action.

Noise is drawn apart from its use, so that a rollout can draw all of it in one call. Continuous
actions have their bounds at -1 and 1 here; the policy maps them to the task's units.
Training does not use Distrax, whose import would add to every start. Tests hold these to it.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends import kernels, random
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.types import Key

# The output of a masked action. It is finite so that probability times logit is 0, not NaN.
MASKED = -1e30

Output = Float[Array, "*batch outputs"]
PerSample = Float[Array, "*batch"]


def allowed(output: Output) -> Bool[Array, "*batch outputs"]:
    return ~(output <= MASKED / 2)


def rule_out(output: Output, mask: Array) -> Output:
    """`output` with the forbidden actions at MASKED. At a dead end, every action is worth 0."""
    return jnp.where(mask, output, jnp.where(mask.any(-1, keepdims=True), MASKED, 0.0))


class Head(Node):
    takes_logits: ClassVar[bool] = False  # and so a task's reference logits; values never do

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        """The random numbers for a batch of `shape`, over `actions` choices or dimensions."""
        raise NotImplementedError

    def sample(self, output: Output, noise: Array) -> Array:
        raise NotImplementedError

    def mode(self, output: Output) -> Array:
        raise NotImplementedError

    def log_prob(self, output: Output, action: Array) -> PerSample:
        raise NotImplementedError

    def entropy(self, output: Output) -> PerSample:
        raise NotImplementedError

    def kl(self, output: Output, other: Output) -> PerSample:
        """KL(`output`'s distribution || `other`'s)."""
        raise NotImplementedError

    def emit(self, action: Array) -> Array:
        """What the task gets for an action that `sample` or `mode` gave, with bounds at -1, 1."""
        return action

    def as_distrax(self, distrax: Any, output: Output) -> Any:
        """The distribution of emitted actions. The module is passed in, being slow to import."""
        raise NotImplementedError


class DiscreteHead(Head):
    def log_probs(self, output: Output) -> Output:
        raise NotImplementedError

    def mode(self, output: Output) -> Array:
        return kernels.argmax(output)

    def log_prob(self, output: Output, action: Array) -> PerSample:
        return pick(self.log_probs(output), action)

    def as_distrax(self, distrax: Any, output: Output) -> Any:
        return distrax.Categorical(probs=jnp.exp(self.log_probs(output)))


class Categorical(DiscreteHead):
    """A softmax over logits."""

    takes_logits: ClassVar[bool] = True

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        return random.gumbel(key, (*shape, actions))

    def sample(self, output: Output, noise: Array) -> Array:
        return self.mode(output + noise)

    def log_probs(self, output: Output) -> Output:
        return jax.nn.log_softmax(output)

    def entropy(self, output: Output) -> PerSample:
        log_probs = self.log_probs(output)
        return -(jnp.exp(log_probs) * jnp.where(allowed(output), log_probs, 0.0)).sum(-1)

    def kl(self, output: Output, other: Output) -> PerSample:
        ours, theirs = self.log_probs(output), self.log_probs(other)
        return (jnp.exp(ours) * jnp.where(allowed(output), ours - theirs, 0.0)).sum(-1)


class Gaussian(Head):
    """Independent normal actions. The output is the means, then the log standard deviations."""

    def parameters(self, output: Output) -> tuple[Array, Array]:
        mean, log_std = jnp.split(output, 2, axis=-1)
        return mean, log_std

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        return random.normal(key, (*shape, actions))

    def sample(self, output: Output, noise: Array) -> Array:
        mean, log_std = self.parameters(output)
        return mean + jnp.exp(log_std) * noise

    def mode(self, output: Output) -> Array:
        return self.parameters(output)[0]

    def log_prob(self, output: Output, action: Array) -> PerSample:
        mean, log_std = self.parameters(output)
        return _normal_log_prob((action - mean) * jnp.exp(-log_std), log_std)

    def entropy(self, output: Output) -> PerSample:
        return (self.parameters(output)[1] + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl(self, output: Output, other: Output) -> PerSample:
        (mean, log_std), (mean2, log_std2) = self.parameters(output), self.parameters(other)
        gap = (jnp.exp(2 * log_std) + (mean - mean2) ** 2) * jnp.exp(-2 * log_std2)
        return (log_std2 - log_std + 0.5 * (gap - 1)).sum(-1)

    def as_distrax(self, distrax: Any, output: Output) -> Any:
        mean, log_std = self.parameters(output)
        return distrax.MultivariateNormalDiag(mean, jnp.exp(log_std))


class SquashedGaussian(Gaussian):
    """tanh of a normal action."""

    def parameters(self, output: Output) -> tuple[Array, Array]:
        mean, log_std = super().parameters(output)
        return mean, jnp.clip(log_std, -20.0, 2.0)

    def sample(self, output: Output, noise: Array) -> Array:
        return jnp.tanh(super().sample(output, noise))

    def mode(self, output: Output) -> Array:
        return jnp.tanh(super().mode(output))

    def sample_and_log_prob(self, output: Output, noise: Array) -> tuple[Array, PerSample]:
        """Uses the value from before the squash, which stays exact where tanh saturates."""
        mean, log_std = kernels.once(self.parameters, output)
        raw = mean + jnp.exp(log_std) * noise
        return jnp.tanh(raw), _normal_log_prob(noise, log_std) - _log_tanh_slope(raw)

    def log_prob(self, output: Output, action: Array) -> PerSample:
        raw = jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6))
        return super().log_prob(output, raw) - _log_tanh_slope(raw)

    def entropy(self, output: Output) -> PerSample:
        """The normal's, plus the mean log slope of tanh. That has no closed form: a quadrature."""
        mean, log_std = self.parameters(output)
        points, weights = np.polynomial.hermite_e.hermegauss(16)
        raw = mean[..., None, :] + jnp.exp(log_std)[..., None, :] * points[:, None]
        return super().entropy(output) + (_log_tanh_slope(raw) * weights / weights.sum()).sum(-1)

    def as_distrax(self, distrax: Any, output: Output) -> Any:
        normal = super().as_distrax(distrax, output)
        return distrax.Transformed(normal, distrax.Block(distrax.Tanh(), 1))


class LateSquashedGaussian(SquashedGaussian):
    """The same distribution, but its actions are the values before tanh, until they are emitted.

    A method that scores old actions needs these: near a bound, tanh cannot be undone in 32 bits.
    """

    def sample(self, output: Output, noise: Array) -> Array:
        return Gaussian.sample(self, output, noise)

    def mode(self, output: Output) -> Array:
        return Gaussian.mode(self, output)

    def log_prob(self, output: Output, action: Array) -> PerSample:
        return Gaussian.log_prob(self, output, action) - _log_tanh_slope(action)

    def emit(self, action: Array) -> Array:
        return jnp.tanh(action)


def _normal_log_prob(z: Array, log_std: Array) -> PerSample:
    return (-0.5 * z**2 - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def _log_tanh_slope(x: Array) -> PerSample:
    return (2 * (math.log(2) - abs(x) - jnp.log(1 + jnp.exp(-2 * abs(x))))).sum(-1)
