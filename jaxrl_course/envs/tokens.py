"""Writing a short sequence of tokens, for learning from preferences. All of it is synthetic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, Rule, setting
from jaxrl_course.core.types import REFERENCE_LOGITS, Key, TimeStep, Tree
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.envs.task import Task

Sequences = Int[Array, "*batch length"]


class Tokens(Task):
    """Write `max_steps_in_episode` tokens, one a step, and be paid at the end.

    The true reward likes high tokens, and dislikes a token that repeats the one before. With a
    `reward_model`, that pays instead, and the truth is only reported, as `true_reward`. The
    observation carries the logits of a frozen bigram reference policy, which seldom repeats.
    A network's outputs are added to them, so every policy starts as the reference.
    """

    vocabulary: int = setting(
        5, "Different tokens.", Rule(lambda n: 1 < n <= 2**16, "at least 2 and at most 65,536")
    )
    repeat_penalty: float = setting(1.5, "True cost of each repeat.", NON_NEGATIVE)
    reward_model: Any = None
    max_steps_in_episode: int = setting(4, "Tokens in a sequence.", COUNT)

    name = "Tokens-v0"  # pyright: ignore[reportAssignmentType]

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.vocabulary)

    def features(self, tokens: Sequences) -> Float[Array, "*batch features"]:
        """What a reward model sees: each position's token, one-hot."""
        return jax.nn.one_hot(tokens, self.vocabulary).reshape(*tokens.shape[:-1], -1)

    def true_reward(self, tokens: Sequences) -> Float[Array, "*batch"]:
        """The hidden reward that preferences are drawn from."""
        repeats = (tokens[..., 1:] == tokens[..., :-1]).sum(-1)
        return (tokens / (self.vocabulary - 1) - 0.5).sum(-1) - self.repeat_penalty * repeats

    def reward(self, tokens: Sequences) -> Float[Array, "*batch"]:
        """What a finished sequence is paid."""
        if self.reward_model is None:
            return self.true_reward(tokens)
        return self.reward_model(self.features(tokens))

    def observe(self, prefix: Sequences) -> Tree:
        """The observation after `prefix`, in which -1 marks a token not yet written."""
        size = self.vocabulary
        before, after = np.ogrid[-1:size, :size]  # Row 0 is for the first token.
        bigram = 0.5 * np.sin(1.0 + 2 * before + 3 * after) - 3.0 * (before == after)
        last = jnp.take_along_axis(prefix, (prefix >= 0).sum(-1, keepdims=True) - 1, -1)[..., 0]
        return {
            "prefix": self.features(prefix),
            "last": jax.nn.one_hot(last, size),
            REFERENCE_LOGITS: jnp.asarray(bigram, float)[last + 1],
        }

    def prefixes(self, tokens: Sequences) -> Tree:
        """The observation before each token of whole sequences."""
        written = np.tri(self.max_steps_in_episode, k=-1, dtype=bool)
        return self.observe(jnp.where(written, tokens[..., None, :], -1))

    def reset(self, key: Key) -> tuple[Array, Tree]:
        prefix = jnp.full(self.max_steps_in_episode, -1)
        return prefix, self.observe(prefix)

    def step(self, state: Array, action: Array, key: Key) -> tuple[Array, TimeStep]:
        tokens = state.at[(state >= 0).sum()].set(action)
        done = tokens[-1] >= 0
        info = {"true_reward": done * self.true_reward(tokens)}
        return tokens, TimeStep(self.observe(tokens), done * self.reward(tokens), done, info=info)
