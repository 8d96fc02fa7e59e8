"""Direct preference optimisation (Rafailov et al., 2023)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.backends import random
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, setting
from jaxrl_course.core.types import REFERENCE_LOGITS, Key, Metrics, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.tokens import Sequences, Tokens
from jaxrl_course.ops import losses
from jaxrl_course.ops.distributions import Categorical
from jaxrl_course.policies.policy import Policy


class DPO(NeuralAgent):
    """Direct preference optimisation: fit a policy to pairwise comparisons, with no reward model.

    It trains on `Tokens-v0`. Give `chosen` and `rejected` sequences, or it draws synthetic pairs.
    `steps` counts gradient updates.

    References:
        Rafailov et al. (2023), Direct Preference Optimization: Your Language Model is Secretly a
            Reward Model.
    """

    chosen: Any = setting(None, "Preferred sequences, one a row; None draws synthetic pairs.")
    rejected: Any = setting(None, "The sequences they were preferred to.")
    pairs: int = setting(20_000, "Synthetic comparisons for each run, if none are given.", POSITIVE)
    kl_coef: float = setting(0.5, "Penalty on KL to the task's reference.", POSITIVE)
    batch_size: int = setting(128, "Comparisons in one gradient step.", POSITIVE)
    learning_rate: float = 3e-3

    def check(self, task: Task) -> None:
        super().check(task)
        if not isinstance(task, Tokens):
            raise InputError(f"DPO needs the task Tokens-v0, got {task.name}.")
        if self.chosen is None and self.rejected is None:
            return
        shape, other = (getattr(x, "shape", ()) for x in (self.chosen, self.rejected))
        length = task.max_steps_in_episode
        if shape != other or shape[1:] != (length,) or 0 in shape:
            raise InputError(f"chosen and rejected must both have shape (comparisons, {length}).")
        given = [x for x in (self.chosen, self.rejected) if isinstance(x, np.ndarray)]
        if not all(np.isin(x, range(task.vocabulary)).all() for x in given):
            raise InputError(
                f"chosen and rejected must hold tokens from 0 to {task.vocabulary - 1}."
            )

    def validate(self) -> None:
        for name in ("chosen", "rejected"):
            if isinstance(getattr(self, name), list | tuple):
                vars(self)[name] = np.asarray(getattr(self, name))

    def steps_per_iteration(self, task: Task) -> int:
        return 1

    def policy(self, task: Task, state: State) -> Policy:
        return self.stochastic(task, state.params)

    def init(self, task: Any, key: Key) -> State:
        network_key, pair_key = jax.random.split(key)
        params = self.stochastic(task).network.init(network_key)
        drawn = draw_comparisons(task, pair_key, self.pairs) if self.chosen is None else None
        return State(params, self.optimizer_state(params), data=drawn)

    def step(self, task: Any, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        sides = state.data or (self.chosen, self.rejected)
        index = random.integers(key, (self.batch_size,), len(sides[0]))
        pair = jnp.stack([jnp.asarray(side, jnp.int32)[index] for side in sides])
        reference = log_probability(task, None, pair)

        def loss(params: Tree) -> tuple[Array, Metrics]:
            policy = self.policy(task, State(params))
            reward = self.kl_coef * (log_probability(task, policy, pair) - reference)
            total = losses.preference_loss(reward[0] - reward[1]).mean()
            return total, {"policy_loss": total, "accuracy": (reward[0] > reward[1]).mean()}

        params, moments, metrics = self.descend(loss, state.params, state.optimizer, clock)
        return state._replace(params=params, optimizer=moments), metrics


def log_probability(
    task: Tokens, policy: Policy | None, tokens: Sequences
) -> Float[Array, "*batch"]:
    """Of whole sequences, under a policy or, for None, the reference."""
    obs = task.prefixes(tokens)
    logits = obs[REFERENCE_LOGITS] if policy is None else policy.outputs(obs)[0]
    return Categorical().log_prob(logits, tokens).sum(-1)


def draw_comparisons(task: Tokens, key: Key, count: int) -> tuple[Sequences, Sequences]:
    label_key, *keys = jax.random.split(key, 1 + task.max_steps_in_episode)
    pair = jnp.full((2, count, task.max_steps_in_episode), -1)
    for position, key in enumerate(keys):
        token = jax.random.categorical(key, task.observe(pair)[REFERENCE_LOGITS])
        pair = pair.at[..., position].set(token)
    reward = task.true_reward(pair)
    first_wins = jax.random.bernoulli(label_key, jax.nn.sigmoid(reward[0] - reward[1]))[:, None]
    return jnp.where(first_wins, pair[0], pair[1]), jnp.where(first_wins, pair[1], pair[0])
