"""Exact answers for finite tasks, by dynamic programming in double precision.

Without a `horizon`, values are those of the task with no time limit. Pass
`task.max_steps_in_episode` for the value of an episode as it is played.
"""

from jaxrl_course.analysis.planning import (
    Solution,
    optimality_gap,
    policy_evaluation,
    policy_iteration,
    value_iteration,
)

__all__ = ["Solution", "optimality_gap", "policy_evaluation", "policy_iteration", "value_iteration"]
