"""Heads that add random actions to a greedy or deterministic choice."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.backends import kernels, random
from jaxrl_course.backends.kernels import once
from jaxrl_course.core.types import Key
from jaxrl_course.ops.distributions import DiscreteHead, Gaussian, Head, Output, allowed


class EpsilonGreedy(DiscreteHead):
    """The best action, ties broken at random; with probability epsilon, any allowed one."""

    epsilon: Any = 0.0

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        return random.uniform(key, (*shape, actions + 1))

    def sample(self, output: Output, noise: Array) -> Array:
        best = output == kernels.maximum(output)[..., None]
        candidates = jnp.where(noise[..., :1] < self.epsilon, allowed(output), best)
        return once(kernels.argmax, jnp.where(candidates, noise[..., 1:], -1.0))

    def probs(self, output: Output) -> Output:
        def uniform(among: Array) -> Array:
            return among / jnp.maximum(among.sum(-1, keepdims=True), 1)

        best = output == kernels.maximum(output)[..., None]
        return self.epsilon * uniform(allowed(output)) + (1 - self.epsilon) * uniform(best)

    def log_probs(self, output: Output) -> Output:
        return jnp.log(self.probs(output))


class EpsilonLikeliest(EpsilonGreedy):
    """Epsilon-greedy in a softmax policy's logits."""

    takes_logits: ClassVar[bool] = True


class HeldEpsilonGreedy(EpsilonGreedy):
    """Explores with noise drawn earlier, so that a random action lasts for several steps."""

    held: Float[Array, "B A+1"]

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        return jnp.broadcast_to(self.held, (*shape, actions + 1))


class NoisyDeterministic(Gaussian):
    """tanh of the output, with normal exploration noise of a fixed size."""

    std: Any = 0.0

    def parameters(self, output: Output) -> tuple[Array, Array]:
        return jnp.tanh(output), jnp.full_like(output, jnp.log(self.std))

    def sample(self, output: Output, noise: Array) -> Array:
        return jnp.clip(jnp.tanh(output) + self.std * noise, -1.0, 1.0)


class WarmUp(Head):
    """Uniform continuous actions while `active`, and `head`'s after."""

    head: Gaussian
    active: Any

    def noise(self, key: Key, shape: tuple[int, ...], actions: int) -> Array:
        return self.head.noise(key, shape, actions)

    def sample(self, output: Output, noise: Array) -> Array:
        uniform = jax.lax.erf(noise / math.sqrt(2))
        return jnp.where(self.active, uniform, self.head.sample(output, noise))
