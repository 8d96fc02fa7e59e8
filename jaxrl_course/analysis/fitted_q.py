"""Fitted Q evaluation: a policy's action values, from logged steps alone."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.backends import random
from jaxrl_course.backends.kernels import pick
from jaxrl_course.networks.modules import Model, Torso
from jaxrl_course.ops import adam

MOST_TABLE_STATES = 500
_UPDATES = 3000


class Steps(NamedTuple):
    """Logged steps, with the chance of each action if the evaluated policy were in charge."""

    obs: Float[np.ndarray, "N features"]
    action: Int[np.ndarray, "N"]
    reward: Float[np.ndarray, "N"]
    discount: Float[np.ndarray, "N"]
    next_obs: Float[np.ndarray, "N features"]
    probs: Float[np.ndarray, "N A"]
    next_probs: Float[np.ndarray, "N A"]
    own: Bool[np.ndarray, "N"]  # whether the action is the policy's to choose
    last: Bool[np.ndarray, "N"]  # of its episode, so that the logs do not show who acts next


class FittedQ:
    """A table where observations repeat, and a small network where they do not."""

    def __init__(self, steps: Steps, horizon: int, limited: bool = False) -> None:
        """`limited` says that `horizon` is a time limit, beyond which nothing counts."""
        self.steps, self.horizon, self.limited = steps, horizon, limited
        _, states = np.unique(
            np.concatenate([steps.obs, steps.next_obs]), axis=0, return_inverse=True
        )
        self.state, self.next_state = np.split(states.ravel(), 2)
        self.shape = (int(states.max()) + 1, steps.probs.shape[1])
        self.tabular = self.shape[0] <= min(MOST_TABLE_STATES, len(steps.obs))
        self.pair = self.state * self.shape[1] + steps.action

    def uncovered(self, starts: Int[np.ndarray, "E"]) -> float:
        """The discounted chance that the policy comes to an action never logged in its state."""
        if not self.tabular:
            return 0.0
        unseen = np.bincount(self.pair, minlength=self.shape[0] * self.shape[1]) == 0
        chances = self._table(np.ones(len(self.pair)), unseen)[self.state[starts]]
        return float((self.steps.probs[starts] * chances).sum(-1).mean())

    def fit(self, weights: Float[np.ndarray, "N"], seed: int = 0) -> Float[np.ndarray, "N A"]:
        """Q at every logged observation, from the steps in proportion to `weights`."""
        if self.tabular:
            return self._table(weights)[self.state]
        steps = self.steps
        if self.limited:  # The network is shown the time, and the limit ends its returns.
            rows = np.arange(len(weights))
            time = rows - np.maximum.accumulate(rows * np.roll(steps.last, 1))
            steps = steps._replace(
                obs=np.column_stack([steps.obs, time]),
                next_obs=np.column_stack([steps.next_obs, time + 1]),
                discount=steps.discount * (time + 1 < self.horizon),
            )
        centre, spread = steps.obs.mean(0), steps.obs.std(0) + 1e-6
        size = np.abs(steps.reward).max() * 10 + 1e-6
        scaled = steps._replace(
            obs=(steps.obs - centre) / spread,
            next_obs=(steps.next_obs - centre) / spread,
            reward=steps.reward / size,
        )
        rows = np.random.default_rng(seed).choice(
            len(weights), (_UPDATES, 256), p=weights / weights.sum()
        )
        return size * np.asarray(_network(scaled, rows, jax.random.key(seed)), float)

    def _table(
        self, weights: Float[np.ndarray, "N"], reward: Any = None
    ) -> Float[np.ndarray, "S A"]:
        """Backups in the model that the counts imply. A pair that was never logged is worth 0."""
        from scipy.sparse import csr_array

        steps, pairs = self.steps, self.shape[0] * self.shape[1]
        share = weights / np.maximum(np.bincount(self.pair, weights, pairs), 1e-12)[self.pair]
        reward = np.bincount(self.pair, share * steps.reward, pairs) if reward is None else reward
        chances = (share * steps.discount)[:, None] * self._next_probs
        row, action = np.nonzero(chances)
        following = self.next_state[row] * self.shape[1] + action
        moves = csr_array((chances[row, action], (self.pair[row], following)), (pairs, pairs))
        q = np.zeros(pairs)
        for _ in range(self.horizon):
            q, before = reward + moves @ q, q
            if np.allclose(q, before, rtol=0, atol=1e-8):
                break
        return q.reshape(self.shape)

    @functools.cached_property
    def _next_probs(self) -> Float[np.ndarray, "N A"]:
        """After an episode's last step, what happens in that state elsewhere in the logs."""
        total = np.zeros(self.shape)
        np.add.at(total, self.state, self.steps.probs)
        visits = total.sum(-1, keepdims=True)[self.next_state]
        usual = total[self.next_state] / np.maximum(visits, 1e-12)
        return np.where(self.steps.last[:, None] & (visits > 0), usual, self.steps.next_probs)


@jax.jit
@jax.default_matmul_precision("highest")  # An estimate should not depend on the device.
def _network(steps: Any, rows: Int[Array, "updates batch"], key: Array) -> Float[Array, "N A"]:
    model: Any = Model(Torso((64, 64), "relu"), steps.probs.shape[1], gain=0.1)
    params = model.init(random.fan_out(key, ()), steps.obs[:1], ())

    def update(carry: Any, drawn: Any) -> tuple[Any, None]:
        params, moments, target = carry
        batch, rate = jax.tree.map(lambda x: x[drawn[0]], steps), drawn[1]
        following = (batch.next_probs * model.apply(target, batch.next_obs, ())[0]).sum(-1)
        goal = batch.reward + batch.discount * following

        def loss(params: Any) -> Array:
            return ((pick(model.apply(params, batch.obs, ())[0], batch.action) - goal) ** 2).mean()

        params, moments, _ = adam.descend(params, moments, jax.grad(loss)(params), rate)
        return (params, moments, optax.incremental_update(params, target, 0.2)), None

    rates = jnp.linspace(3e-3, 0, len(rows))
    params = jax.lax.scan(update, (params, adam.init(params), params), (rows, rates))[0][0]
    return model.apply(params, steps.obs, ())[0]
