"""A multi-turn task with tools, as a transcript of tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxrl_course.core.settings import NON_NEGATIVE, Rule, setting
from jaxrl_course.core.types import ACTION_MASK, FROM_POLICY, Key, TimeStep, Tree
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.envs.task import Task

VOCABULARY = ("inspect", "look", "open", "left", "right", "<turn>", "<prize>", "<empty>")
INSPECT, LOOK, OPEN, LEFT, RIGHT, TURN, PRIZE, EMPTY = range(8)
SOURCES = ("controller", "policy", "policy", "tool")  # of the four tokens of a turn

_GRAMMAR = np.ones((4, len(VOCABULARY)), bool)
_GRAMMAR[1] = np.isin(range(8), (INSPECT, LOOK, OPEN))
_GRAMMAR[2] = np.isin(range(8), (LEFT, RIGHT))


class Transcript(NamedTuple):
    tokens: Int[Array, "length"]  # -1 where nothing is written yet
    time: Int[Array, ""]
    prize_is_left: Bool[Array, ""]


class ToolUse(Task):
    """A prize is behind one of two doors. Inspect one to learn which, then open it.

    One step writes one token. A turn is the controller's `<turn>`, the policy's verb and door,
    and the tool's answer. `inspect` and `look` are two spellings of one action. Where the token
    is not the policy's, its action is ignored and `info["from_policy"]` is 0. Opening a door ends
    the episode, and so does the last turn.
    """

    inspection_cost: float = setting(0.05, "Penalty for each inspection.", NON_NEGATIVE)
    max_steps_in_episode: int = setting(
        16, "Tokens in a transcript.", Rule(lambda n: n > 0 and n % 4 == 0, "a multiple of 4")
    )

    action_space = Discrete(len(VOCABULARY))  # pyright: ignore[reportAssignmentType]
    name = "ToolUse-v0"  # pyright: ignore[reportAssignmentType]

    def reset(self, key: Key) -> tuple[Transcript, Tree]:
        tokens = jnp.full(self.max_steps_in_episode, -1)
        state = Transcript(tokens, jnp.array(0), jax.random.bernoulli(key))
        return state, self._observe(state)

    def step(self, state: Transcript, action: Array, key: Key) -> tuple[Transcript, TimeStep]:
        tokens, time, prize_is_left = state
        phase, verb, door = time % 4, tokens[time - 2], tokens[time - 1]
        found, answers = (door == LEFT) == prize_is_left, phase == 3
        token = jnp.where(
            phase == 0, TURN, jnp.where(answers, jnp.where(found, PRIZE, EMPTY), action)
        )
        state = Transcript(tokens.at[time].set(token), time + 1, prize_is_left)
        opened, inspected = answers & (verb == OPEN), answers & (verb != OPEN)
        info = {
            "success": opened & found,
            "inspections": inspected,
            FROM_POLICY: (phase > 0) & ~answers,
        }
        reward = info["success"] - self.inspection_cost * inspected
        ended = opened | (state.time == len(tokens))
        return state, TimeStep(self._observe(state), reward, ended, info=info)

    def _observe(self, state: Transcript) -> Tree:
        return {
            "transcript": jax.nn.one_hot(state.tokens, len(VOCABULARY)),
            ACTION_MASK: jnp.asarray(_GRAMMAR)[state.time % 4],
        }

    def text(self, state: Transcript) -> str:
        """The transcript so far, in words."""
        return " ".join(VOCABULARY[token] for token in np.asarray(state.tokens) if token >= 0)
