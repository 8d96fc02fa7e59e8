"""The default estimate is neither flattered nor biased by how its data came about."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import Counter, quiet, random_policy
from pytest import approx

import jaxrl_course as rl

fit = rl.preferences.fit_reward_model


def ranked_pairs(responses):
    """Every pair among each prompt's responses, which are in order from the best."""
    sides = np.array([*itertools.combinations(range(responses.shape[1]), 2)]).T
    return [responses[:, side].reshape(-1, responses.shape[2]) for side in sides]


@pytest.mark.filterwarnings("ignore:The comparisons are perfectly separable")
def test_rankings_by_chance_score_no_better_than_chance():
    """A line through 100 features can all but learn 160 responses by heart."""
    draws = np.random.default_rng(0).normal(size=(4, 20, 8, 100))
    scores = [fit(*ranked_pairs(responses)).held_out_accuracy for responses in draws]
    assert np.mean(scores) == approx(0.5, abs=0.12)


def test_rows_of_one_prompt_are_held_out_together(tmp_path):
    """Each prompt has a feature of its own, so nothing carries over to a new prompt."""
    random, prompts = np.random.default_rng(0), np.arange(40).repeat(20)
    chosen, rejected = 0.3 * random.normal(size=(2, 800, 40))
    chosen[np.arange(800), prompts] += 3 * random.choice([-1, 1], 40)[prompts]
    assert fit(chosen, rejected).held_out_accuracy > 0.8

    table = pd.DataFrame(chosen).add_prefix("chosen_").assign(prompt_id=prompts)
    table.join(pd.DataFrame(rejected).add_prefix("rejected_")).to_csv(tmp_path / "rows.csv")
    rows = rl.preferences.read_comparisons(tmp_path / "rows.csv")
    assert fit(*rows, prompts=rows.prompts).held_out_accuracy < 0.7


def logs(lengths, stop_reasons):
    """Every step pays 1, and shows the same."""
    steps = np.zeros(np.sum(lengths), np.float32)
    return rl.Dataset(
        obs=steps[:, None],
        action=steps.astype(np.int32),
        reward=steps + 1,
        next_obs=steps[:, None],
        log_prob=steps,
        from_policy=steps == 0,
        length=np.asarray(lengths, np.int32),
        stop_reason=np.asarray(stop_reasons, np.int32),
        seconds=np.zeros(len(lengths), np.float32),
    )


def test_long_episodes_count_for_those_whose_collection_failed():
    """Half last 2 steps and half 10. Of the long ones, three in four are lost after 5."""
    found = logs([2] * 80 + [10] * 20 + [5] * 60, [0] * 100 + [2] * 60)
    estimates = rl.evaluate_offline(found, random_policy(found.stand_in()), gamma=1.0)
    assert estimates["value"].drop("fitted_q").tolist() == approx([6] * 4, abs=0.01)

    none_whole = logs([2] * 10 + [5] * 10, [0] * 10 + [2] * 10)
    with pytest.raises(ValueError, match="In 10 of its 20, the collection failed"):
        rl.evaluate_offline(none_whole, random_policy(found.stand_in()))


def test_one_long_episode_pads_no_others():
    """Padded, one table of these would take 800 MB."""
    found = logs([2] * 20_000 + [5000], [0] * 20_001)
    policy = random_policy(found.stand_in())
    tracemalloc.start()
    try:
        rl.evaluate_offline(found, policy, gamma=0.9)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_bonus_is_scaled_with_the_reward_that_it_joins():
    class Barren(Counter):
        def step(self, time, action, key):
            time, seen = super().step(time, action, key)
            return time, seen._replace(reward=0.0)

    class Watched(rl.DQN):
        bonus: float = 0.0

        def collect(self, *arguments):
            state, steps, metrics = super().collect(*arguments)
            return state, steps._replace(reward=steps.reward + self.bonus), metrics

    agent, task = Watched(hidden=(4,), gamma=0.0, buffer_size=256), Barren(ends_at=3)
    result = quiet(agent, task, 64, sweep={"bonus": [0.0, 1e-3]}, eval_episodes=0)
    assert agent.scaled(result.state(0), 0.5) == 0.5
    assert agent.scaled(result.state(1), 1e-3) == approx(1, rel=0.01)
