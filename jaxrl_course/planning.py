"""Exact answers for finite tasks, by dynamic programming in double precision.

Without a `horizon`, values are those of the task with no time limit. Pass
`task.max_steps_in_episode` for the value of an episode as it is played.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxrl_course.envs.finite import Tables, tables_of
from jaxrl_course.envs.task import Task
from jaxrl_course.errors import InputError
from jaxrl_course.node import POSITIVE, UNIT, checked
from jaxrl_course.policy import Policy
from jaxrl_course.types import ACTION_MASK

__all__ = ["Solution", "optimality_gap", "policy_evaluation", "policy_iteration", "value_iteration"]

_TOLERANCE, _MOST_SWEEPS = 1e-12, 200_000
PerAction = Float[np.ndarray, "S A"]


class Solution(NamedTuple):
    """Values by state and by action, the greedy actions, and the value of the start."""

    values: Float[np.ndarray, "S"]
    action_values: PerAction
    actions: Int[np.ndarray, "S"]
    start_value: float


def value_iteration(task: Task, gamma: float, horizon: int | None = None) -> Solution:
    """The optimal values, by repeated greedy backups."""
    tables = tables_of(task)
    return _sweep(tables, gamma, horizon, lambda q: _masked(tables, q).max(-1))


def policy_evaluation(
    task: Task, policy: Any, gamma: float, horizon: int | None = None
) -> Solution:
    """The values of a policy.

    `policy` is one action for each state, a table of probabilities, or any trained `Policy`,
    which acts deterministically as in evaluation. For a `Policy` as it samples, pass
    `policy.probabilities(task.tables().observations)`.
    """
    tables = tables_of(task)
    probs = _probabilities(tables, policy)
    return _sweep(tables, gamma, horizon, lambda q: (probs * q).sum(-1))


def policy_iteration(task: Task, gamma: float) -> Solution:
    """The optimal values, by evaluating a policy and making it greedy until it stops changing."""
    if gamma == 1:
        raise InputError("gamma must be below 1 for policy iteration; value_iteration takes 1.")
    tables = tables_of(task)
    states, actions = (
        np.arange(len(tables.start)),
        _masked(tables, tables.rewards[..., 0]).argmax(-1),
    )
    while True:
        solution = policy_evaluation(task, actions, gamma)
        q = solution.action_values
        better = q[states, solution.actions] > q[states, actions] + 1e-9 * (1 + np.abs(q).max())
        if not better.any():
            return solution
        actions = np.where(better, solution.actions, actions)


def optimality_gap(task: Task, policy: Any, gamma: float = 1.0) -> float:
    """How much less than the best possible return a policy expects in one episode."""
    horizon = task.max_steps_in_episode
    best = value_iteration(task, gamma, horizon).start_value
    return best - policy_evaluation(task, policy, gamma, horizon).start_value


def _sweep(
    tables: Tables, gamma: float, horizon: int | None, backup: Callable[[PerAction], np.ndarray]
) -> Solution:
    gamma = checked("gamma", gamma, "float", UNIT)
    horizon = checked("horizon", horizon, "int | None", POSITIVE)
    reward = (tables.transitions * tables.rewards).sum(-1)
    values, q = np.zeros(len(tables.start)), reward
    for _ in range(horizon or _MOST_SWEEPS):
        q = np.where(tables.terminal[:, None], 0.0, reward + gamma * tables.transitions @ values)
        values, before = backup(q), values
        if np.abs(values - before).max() <= _TOLERANCE * (1 + np.abs(values).max()):
            break
    else:
        if horizon is None:
            raise InputError(
                f"The values do not settle at gamma {gamma}: lower it, or give a horizon."
            )
    return Solution(values, q, _masked(tables, q).argmax(-1), float(tables.start @ values))


def _masked(tables: Tables, q: PerAction) -> PerAction:
    obs = tables.observations
    if not isinstance(obs, Mapping) or ACTION_MASK not in obs:
        return q
    return np.where(np.asarray(obs[ACTION_MASK], bool) | tables.terminal[:, None], q, -np.inf)


def _probabilities(tables: Tables, policy: Any) -> PerAction:
    states, actions = tables.transitions.shape[:2]
    if isinstance(policy, Policy):
        policy = policy.probabilities(tables.observations, deterministic=True)
    table = np.asarray(policy, float)
    if table.shape == (states,):
        table = (table[:, None] == np.arange(actions)).astype(float)
    if (
        table.shape != (states, actions)
        or (table < 0).any()
        or not np.allclose(table.sum(-1), 1, atol=1e-4)
    ):
        raise InputError(
            f"policy must be {states} actions below {actions}, or probabilities of shape "
            f"({states}, {actions}) whose rows sum to 1."
        )
    return table / table.sum(-1, keepdims=True)
