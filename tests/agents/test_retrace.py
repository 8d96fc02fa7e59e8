"""Retrace in DQN, against exact planning."""

import numpy as np
import pytest
from helpers import quiet

import jaxrl_course as rl


def corridor():
    """Four steps. At each, action 0 pays 1 and action 1 pays nothing."""
    transitions = np.zeros((5, 2, 5))
    transitions[np.arange(5), :, [1, 2, 3, 4, 4]] = 1
    return rl.TableTask(transitions, np.tile([1.0, 0], (5, 1)), terminal=np.arange(5) == 4)


@pytest.mark.trains
def test_it_learns_the_greedy_values_from_random_steps_where_plain_sums_do_not():
    """The whole run is warm-up but for its end, so nearly all of the buffer is random play."""
    agent = rl.DQN(
        hidden=(),
        gamma=1.0,
        n_steps=4,
        warmup_steps=8000,
        updates_per_step=20,
        target_period=8,
        epsilon_end=0.0,
        learning_rate=0.02,
        anneal_learning_rate=False,
        normalize_rewards=False,
    )
    best = rl.planning.value_iteration(corridor(), 1.0).action_values[:4]
    found = quiet(agent, corridor(), 8400, sweep={"retrace_lambda": [None, 1.0]}, eval_episodes=0)
    plain, corrected = (found.policy(run).outputs(np.arange(4))[0] for run in range(2))
    np.testing.assert_allclose(corrected, best, atol=0.1)
    assert best[0, 0] - plain[0, 0] > 1  # It sums three random actions' rewards, 1.5 too few.


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({}, "n_steps"),
        ({"n_steps": 2, "distribution": "quantile"}, "distribution"),
        ({"n_steps": 2, "exploration_hold": 2}, "exploration_hold"),
    ],
)
def test_what_it_cannot_correct_is_refused(settings, word):
    with pytest.raises(ValueError, match=f"retrace_lambda .*{word}"):
        rl.DQN(retrace_lambda=0.9, **settings)
