"""Options on four rooms, against exact planning."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import quiet

import jaxrl_course as rl
from jaxrl_course.envs.gridworld import parse

ROOMS = rl.make("FourRooms-v0")
SMALL = ROOMS.replace(layout="S.#../...../..#.G", max_steps_in_episode=12)


def exact(task, gamma):
    """The value of following each action, and then each option, and acting best once it stops."""
    tables, best = task.tables(), rl.planning.value_iteration(task, gamma)
    columns, states = [best.action_values], np.arange(len(best.values))
    for actions in task.options():
        moves = tables.transitions[states, actions]
        reward = (moves * tables.rewards[states, actions]).sum(1)
        goes_on, stops = (actions >= 0) & ~tables.terminal, (actions < 0) & ~tables.terminal
        system = np.eye(len(states)) - gamma * moves * goes_on
        values = np.linalg.solve(system, reward + gamma * moves @ (stops * best.values))
        columns.append(np.where(actions >= 0, values, np.nan)[:, None])
    floor = (parse(task.layout).cells != "#") & ~tables.terminal
    return np.where(floor[:, None], np.hstack(columns), np.nan)


def test_each_room_has_an_option_for_each_doorway():
    layout, ends = parse(ROOMS.layout), []
    for actions in ROOMS.options():
        cells = np.flatnonzero(actions >= 0)
        for _ in range(12):  # The longest way across a room is shorter.
            cells = np.where(actions[cells] < 0, cells, layout.entered[cells, actions[cells]])
        (end,) = set(cells)
        ends.append(divmod(end, 11))
    assert sorted(ends) == sorted([(2, 5), (5, 1), (6, 8), (9, 5)] * 2)
    assert sorted((ROOMS.options() >= 0).sum(1)) == [21, 21, 26, 26, 26, 26, 31, 31]


@pytest.mark.trains
@pytest.mark.parametrize("intra_option", [True, False])
@pytest.mark.parametrize(
    ("task", "steps"),
    [(SMALL, 200_000), pytest.param(ROOMS, 4_000_000, marks=pytest.mark.slow)],
    ids=["two rooms", "four rooms"],
)
def test_values_agree_with_exact_planning(task, steps, intra_option):
    """Episodes start anywhere. In two rooms, many are cut short in the middle of an option."""
    anywhere = task.replace(layout=task.layout.replace(".", "S"))
    agent = rl.Options(gamma=0.9, epsilon=1.0, learning_rate=0.03, anneal_learning_rate=True)
    result = quiet(agent.replace(intra_option=intra_option), anywhere, steps, 2, eval_episodes=0)
    error = np.abs([result.state(run).params - exact(task, 0.9) for run in range(2)])
    print(
        f"SCORE options {intra_option=}: mean {np.nanmean(error):.4f}, most {np.nanmax(error):.4f}"
    )
    assert np.nanmean(error) < 0.015
    assert np.nanmax(error) < 0.08
    assert rl.planning.optimality_gap(task, result.policy(), 0.9) < 0.01


def test_a_wrapped_task_keeps_its_options():
    np.testing.assert_array_equal(rl.Options().given(rl.Bonus(ROOMS, on=5)), ROOMS.options())


def test_an_option_stops_before_a_masked_action():
    class Gate(rl.Task):
        """Action 1 is allowed on every other step, and is counted where it is not."""

        action_space = rl.Discrete(2)
        observation_space = {"time": rl.Discrete(2), "action_mask": rl.Box(0, 1, (2,))}

        def reset(self, key):
            return 0, {"time": 0, "action_mask": jnp.array([True, True])}

        def step(self, time, action, key):
            obs = {"time": 1 - time, "action_mask": jnp.array([True, time == 1])}
            return 1 - time, rl.TimeStep(obs, action, info={"broke": action * time})

    agent, task = rl.Options(options=[[1, 1]], epsilon=0.5), Gate(max_steps_in_episode=10)
    result = quiet(agent, task, 500)
    assert (result.curves["broke"].max(), result.returns[0]) == (0, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (None, "GridWorld-v0 has no options"),
        ([[0, 1]], r"shape \(options, 25\)"),
        ([[4] * 25], "actions from 0 to 3"),
        ([[0.5] * 25], "actions from 0 to 3"),
        ("north", "options"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        quiet(rl.Options(options=options), "GridWorld-v0", 10)
