"""DQN's `retrace_lambda`: returns over several steps that stay right for old, exploring data."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_course.agents.agent import State
from jaxrl_course.agents.off_policy.replay_agent import OffPolicyAgent
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import BEHAVIOUR_LOG_PROB, Tree, zero_at_dead_ends
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.network import masked
from jaxrl_course.ops import returns
from jaxrl_course.ops.exploration import EpsilonGreedy
from jaxrl_course.rollout.replay import Replay


def target(
    agent: Any, task: Task, state: State, buffer: Replay, index: Int[Array, "N"]
) -> Float[Array, "N"]:
    """For the steps at `index`, the value under the policy that is `epsilon_end`-greedy."""
    online, old = (agent.values(task, x, state.normalizer) for x in (state.params, state.target))

    def values_and_chances(obs: Tree) -> tuple[Float[Array, "n N A"], Float[Array, "n N A"]]:
        q = old(obs)[0]
        ranking = masked(online(obs)[0] if agent.double else q, obs)
        return q, EpsilonGreedy(epsilon=agent.epsilon_end).probs(ranking)

    steps, stop = buffer.window(index, agent.n_steps)
    q, chances = values_and_chances(steps.obs)
    next_q, next_chances = values_and_chances(steps.next_obs)
    return returns.retrace(
        agent._rewards(task, state, steps),
        steps.discount(agent.gamma),
        stop,
        q=pick(q, steps.action),
        next_value=zero_at_dead_ends((next_chances * next_q).sum(-1), steps.next_obs),
        ratio=pick(chances, steps.action) / jnp.exp(steps.info[BEHAVIOUR_LOG_PROB]),
        trace_lambda=agent.retrace_lambda,
    )[0]


def validate(agent: Any) -> None:
    if agent.n_steps == 1:
        raise InputError("retrace_lambda needs n_steps of 2 or more: it is the trace's length.")
    if agent.distribution is not None:
        raise InputError("retrace_lambda corrects the mean return, so it excludes distribution.")
    if agent._hindsight or type(agent).replay_batch is not OffPolicyAgent.replay_batch:
        raise InputError(
            "retrace_lambda needs the steps as they were taken, so it excludes hindsight and "
            "replay_batch."
        )
    if agent.exploration_hold > 1:
        raise InputError(
            "retrace_lambda needs each action to be drawn afresh, so it excludes exploration_hold."
        )
