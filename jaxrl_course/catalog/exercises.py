"""The hand-worked cases on which the notebooks' exercises are marked. They give the answers away.

Each exercise maps a situation, which is all that a student is told, to (arguments, result).
A list stands for an array, and a tuple of results for several.
"""

from math import e, log, pi, sqrt
from typing import Any

NO, YES = False, True
_MOVES = [[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [1.0, 0.0]]]
_NORMAL = -0.5 * log(2 * pi)

CASES: dict[str, dict[str, tuple[tuple[Any, ...], Any]]] = {
    "interquartile_mean": {
        "the scores are in order": (([1.0, 2, 4, 100],), 3),
        "they are out of order": (([9.0, 0, 50, 2, 3, 1, 5, 4],), 3.5),
        "four does not divide their count": (([7.0, 1, 2, 100, 3, 4],), 4),
    },
    "new_estimate": {
        "it is the arm's first pull": ((5.0, 1.0, 2.0), 2),
        "the arm has been pulled before": ((1.0, 4.0, 3.0), 1.5),
    },
    "upper_bounds": {
        "every arm has been tried": (
            ([1.0, 0], [4.0, 1], 5.0, 2.0),
            [1 + sqrt(log(5)), 2 * sqrt(log(5))],
        ),
        "an arm is untried": (([0.5, 0], [1.0, 0], 1.0, 2.0), [0.5, float("inf")]),
    },
    "bellman_backup": {
        "nothing is paid": (([2.0, 10], _MOVES, [[0.0, 0], [0, 0]], 0.5), [3, 5]),
        "a reward changes the best action": (([2.0, 10], _MOVES, [[4.0, 0], [0, 1]], 0.5), [5, 5]),
    },
    "q_update": {
        "the episode goes on": ((4.0, 2.0, [1.0, 6], NO, 0.1, 0.9), 4.34),
        "the step ends the episode": ((4.0, 2.0, [1.0, 6], YES, 0.1, 0.9), 3.8),
    },
    "double_q_target": {
        "the two networks agree": (([1.0], [0.5], [[0.0, 3]], [[0.0, 4]]), [3]),
        "they disagree": (([1.0, 0], [0.5, 1], [[5.0, 3], [0, 1]], [[2.0, 8], [9, 7]]), [2, 7]),
        "the step ends the episode": (([1.0], [0.0], [[5.0, 3]], [[2.0, 8]]), [1]),
    },
    "advantages": {
        "no episode ends": (([1.0, 3], [0.9] * 2, [NO] * 2, [0.9, 1], [1.0, 0], 0.8), [2.44, 2]),
        "an episode terminates": (
            ([1.0, 3], [0, 0.9], [YES, NO], [2.0, 1], [5.0, 0], 0.8),
            [-1, 2],
        ),
        "an episode reaches its time limit": (
            ([1.0, 3], [0.9] * 2, [YES, NO], [2.0, 1], [5.0, 0], 0.8),
            [3.5, 2],
        ),
        "there are several environments": (
            (
                [[1.0, 0], [2, 4]],
                [[1.0] * 2] * 2,
                [[NO, YES], [NO] * 2],
                *[[[0.0] * 2] * 2] * 2,
                0.5,
            ),
            [[2, 0], [2, 4]],
        ),
    },
    "clipped_loss": {
        "nothing is clipped": (([1.1, 0.9], [2.0, 4], 0.2), -2.9),
        "a good action has become much likelier": (([1.5], [2.0], 0.2), -2.4),
        "a bad action has become much rarer": (([0.6], [-2.0], 0.2), 1.6),
        "the policy has moved far the wrong way": (([1.5, 0.5], [-2.0, 2], 0.2), 1),
    },
    "soft_target": {
        "the episode goes on": (([1.0], [0.5], [5.0], [2.0], 0.1), [3.6]),
        "the step ends the episode": (([1.0], [0.0], [5.0], [2.0], 0.1), [1]),
    },
    "actor_loss": {
        "the temperature is 0": (([1.0, 3], [4.0, 4], 0.0), -2),
        "entropy is paid for": (([1.0, 3], [2.0, 4], 0.5), -3.5),
    },
    "shop_day": {
        "there is enough for everyone": ((1.0, 3, 1, 0.2), (3, 0.4)),
        "the shop sells out": ((1.0, 1, 4, 0.2), (0, 2)),
        "the order does not fit on the shelves": ((9.0, 4, 2, 0.5), (8, -2)),
    },
    "start_times": {
        "there is a worker for every rollout": (([3.0, 1], 2), [0, 0]),
        "one worker does them all": (([3.0, 1, 2], 1), [0, 3, 4]),
        "one rollout is far longer": (([8.0, 1, 2, 1, 6], 2), [0, 0, 1, 3, 4]),
    },
    "preference_loss": {
        "the rewards are equal": (([1.0, 5], [1.0, 5]), log(2)),
        "the chosen one has the higher reward": (([log(3)], [0.0]), log(4 / 3)),
        "the model is very sure, and wrong": (([0.0], [200.0]), 200),
    },
    "expectile_loss": {
        "tau is a half": (([2.0, -4], 0.5), 5),
        "the error is positive": (([2.0], 0.9), 3.6),
        "the error is negative": (([-2.0], 0.9), 0.4),
    },
    "gaussian_log_prob": {
        "the action is the mean": (([[1.0]], [[1.0]], [[0.0]]), [_NORMAL]),
        "the spread is not 1": (([[5.0]], [[1.0]], [[log(2)]]), [_NORMAL - 2 - log(2)]),
        "there are two joints": (([[1.0, 2]], [[0.0, 0]], [[0.0, 0]]), [2 * _NORMAL - 2.5]),
    },
    "warm_cosine": {
        "it is warming up": ((0.05, 0.2), 0.25),
        "the warm-up has just ended": ((0.2, 0.2), 1),
        "it is falling": ((0.4, 0.1), 0.75),
        "the run is over": ((1.0, 0.2), 0),
    },
    "chance_of_improvement": {
        "one side always wins": (([3.0, 4], [1.0, 2]), 1),
        "the sides have unlike numbers of runs": (([1.0, 5], [0.0, 2, 3]), 2 / 3),
        "there are ties": (([1.0, 2], [1.0, 1]), 0.75),
    },
    "refit": {
        "one plan is kept": (([[1.0, 2], [3, 4]], [0.0, 5], 1), ([3, 4], [0, 0])),
        "two are kept": (([[1.0, 2], [9, 9], [3, 8]], [-1.0, -7, -2], 2), ([2, 5], [1, 3])),
    },
    "option_targets": {
        "every option stops": ((1.0, 0.5, [2.0, 6], [YES] * 2, [NO] * 2), [4, 4]),
        "a worse option goes on": ((1.0, 0.5, [2.0, 6], [YES] * 2, [YES, NO]), [2, 4]),
        "an option cannot start there": ((0.0, 0.5, [-2.0, 6], [YES, NO], [NO] * 2), [-1, -1]),
    },
    "linear_bound": {
        "nothing has been seen": (([[1.0, 0], [0, 1]], [0.0, 0], [3.0, 4], 2.0), 10),
        "the confidence is 0": (([[2.0, 1], [1, 2]], [4.0, 5], [1.0, 3], 0.0), 7),
        "both terms count": (([[4.0, 0], [0, 1]], [2.0, 1], [2.0, 0], 0.5), 1.5),
    },
    "retrace_target": {
        "lambda is 0": (([1.0, 2], [0.5] * 2, [0.0, 1], [4.0, 10], [1.0, 1], 0.0), 3),
        "an action is rare for the target": (
            ([1.0, 2], [0.5] * 2, [0.0, 1], [4.0, 10], [0.1, 0.5], 0.8),
            4.2,
        ),
        "a ratio is above 1": (([1.0, 2], [0.5] * 2, [7.0, 1], [4.0, 10], [1.0, 3], 1.0), 6),
        "the episode ends": (([1.0, 2], [0, 0.5], [0.0, 1], [4.0, 10], [1.0, 1], 1.0), 1),
        "there are three steps": (
            ([0.0, 0, 8], [1.0] * 3, *[[0.0] * 3] * 2, [1, 0.5, 0.5], 1.0),
            2,
        ),
    },
    "action_values": {
        "both agents are sure": (
            ([[[4.0, 0], [3, 3]], [[1, 2], [5, 7]]], [1.0, 0], [0.0, 1]),
            ([0, 3], [1, 2]),
        ),
        "both are unsure": (
            ([[[4.0, 0], [3, 3]], [[1, 2], [5, 7]]], [0.5, 0.5], [0.25, 0.75]),
            ([1, 3], [3, 4.5]),
        ),
    },
    "tracking_reward": {
        "the robot moves as it is told": (([[1.0, -2]], [[1.0, -2]], 0.25), [1]),
        "it is off in both directions": (([[1.0, 0], [0, 0]], [[0.0, 2], [0, 0]], 5.0), [1 / e, 1]),
    },
    "group_advantages": {
        "there is one group": (([[1.0, 2, 3]],), [[-0.9999, 0, 0.9999]]),
        "the groups have unlike rewards": (
            ([[0.0, 0, 0, 4], [6, 6, 6, 2]],),
            [[-0.499975] * 3 + [1.499925], [0.499975] * 3 + [-1.499925]],
        ),
        "a group's rewards are all equal": (([[1.0, 1]],), [[0, 0]]),
    },
    "human_normalized": {
        "a random player scores 0": ((30.0, 0.0, 20.0), 1.5),
        "a random player scores below 0": ((-5.0, -20.0, 10.0), 0.5),
    },
}
