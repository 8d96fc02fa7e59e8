"""RLHF's penalty: each reward falls by `kl_coef` times the log ratio to a reference policy."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import State, with_extra
from jaxrl_course.agents.reward_scaler import scale_apart
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import REFERENCE_LOGITS, Metrics, Transition, applied
from jaxrl_course.envs.task import Task, step_shapes


def check(task: Task) -> None:
    if REFERENCE_LOGITS not in applied(step_shapes(task)[1].obs):
        raise InputError(f"kl_coef is set, but {task.name} shows no obs['reference_logits'].")


def start(state: State) -> State:
    return with_extra(state, penalized_scaler=state.reward_scaler)


def penalize(
    agent: Any, task: Task, state: State, steps: Transition, metrics: Metrics
) -> tuple[State, Float[Array, "T B"], Metrics]:
    """The penalised rewards, scaled by their own size: the penalty may be all that there is."""
    policy = agent.policy(task, state)
    reference = policy._constrain(jnp.zeros_like(steps.output), steps.obs)
    ours, theirs = (policy.head.log_prob(x, steps.action) for x in (steps.output, reference))
    reward = steps.reward - agent.kl_coef * (ours - theirs)
    state, reward = scale_apart(agent, state, "penalized_scaler", reward, steps.done)
    return state, reward, metrics | {"reference_kl": (ours - theirs).mean()}
