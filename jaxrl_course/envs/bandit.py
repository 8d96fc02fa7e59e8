"""The many-armed testbed."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from jaxrl_course.backends import kernels, random
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, numbers, one_of, setting
from jaxrl_course.core.types import Key, TimeStep
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.envs.task import Task


class Bandit(Task):
    """One pull is one episode. Each step reports its `regret` and whether it chose the `best_arm`.

    Unless `means` is given, each run draws its own: from N(0, 1) for Gaussian arms, uniformly
    from [0, 1] for Bernoulli arms. With `drift`, every mean takes a random step after each pull.
    """

    arms: int = setting(10, "Number of arms; `means` overrides it.", COUNT)
    distribution: str = setting("gaussian", "Of the rewards.", one_of("gaussian", "bernoulli"))
    noise: float = setting(1.0, "Standard deviation of Gaussian rewards.", NON_NEGATIVE)
    drift: float | None = setting(None, "Standard deviation of a mean's step.", NON_NEGATIVE)
    means: Any = None
    max_steps_in_episode: int = 1

    def validate(self) -> None:
        if self.means is None or isinstance(self.means, Tracer):
            return
        means = numbers("means", self.means, np.float32)
        if means.ndim != 1 or not means.size or not np.isfinite(means).all():
            raise InputError(f"means must be a list of finite numbers, got {self.means!r}.")
        if self.distribution == "bernoulli" and not np.all((means >= 0) & (means <= 1)):
            raise InputError(f"means of Bernoulli arms must be between 0 and 1, got {means}.")
        vars(self).update(means=means, arms=len(means))

    @property
    def name(self) -> str:
        return "Bandit-v0"

    @property
    def observation_space(self) -> Discrete:
        return Discrete(1)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.arms)

    def for_run(self, key: Key) -> Self:
        return self.replace(means=self._means(key))

    def reset(self, key: Key) -> tuple[Float[Array, "arms"], Array]:
        return jnp.asarray(self._means(key)), jnp.zeros((), jnp.int32)

    def restart(self, last: Float[Array, "arms"], fresh: Float[Array, "arms"]) -> Array:
        return last

    def step(self, state: Float[Array, "arms"], action: Array, key: Key) -> tuple[Array, TimeStep]:
        draws = random.normal(key, (1 if self.drift is None else 1 + self.arms,))
        mean, best = pick(state, action), kernels.maximum(state)
        info = {"regret": best - mean, "best_arm": mean == best}
        if self.drift is not None:
            state = state + self.drift * draws[1:]
        if self.distribution == "gaussian":
            reward = mean + self.noise * draws[0]
        else:
            reward, state = jax.scipy.special.ndtr(draws[0]) < mean, jnp.clip(state, 0, 1)
        return state, TimeStep(jnp.zeros((), jnp.int32), reward, True, info=info)

    def _means(self, key: Key) -> Float[Array, "arms"]:
        if self.means is not None:
            return self.means
        draw = jax.random.normal if self.distribution == "gaussian" else jax.random.uniform
        return draw(key, (self.arms,))
