"""Bandits, planning, tables and shaping, against textbook and exact answers."""

import tracemalloc

import jax
import numpy as np
import pytest
from helpers import KEY, quiet
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxrl_course as rl
from jaxrl_course.analysis import planning

GRID = rl.make("GridWorld-v0")


@pytest.mark.parametrize(
    ("agent", "right"),
    [
        (rl.EpsilonGreedy(epsilon=0.0), (1.01, 1.02, 0.35)),
        (rl.preset("epsilon-greedy"), (1.31, 1.37, 0.80)),
        (rl.preset("optimistic"), (1.30, 1.50, 0.86)),
        (rl.preset("ucb"), (1.39, 1.49, 0.85)),
        (rl.preset("gradient-bandit"), (1.35, 1.50, 0.85)),
    ],
    ids=["greedy", "epsilon", "optimistic", "ucb", "gradient"],
)
@pytest.mark.trains
def test_ten_armed_testbed(agent, right):
    curves = quiet(agent, "Bandit-v0", 1000, 6000, log_points=10, eval_episodes=0).curves
    last = curves[curves["step"] == 1000]
    found = (
        curves["episode_return"].mean(),
        last["episode_return"].mean(),
        last["best_arm"].mean(),
    )
    print(f"SCORE {type(agent).__name__} on the testbed: {np.round(found, 3)}")
    assert found == approx(right, abs=0.03)
    assert (curves["episode_return"] + curves["regret"]).mean() == approx(
        1.539, abs=0.03
    )  # E[max of ten]


@pytest.mark.parametrize("distribution", ["gaussian", "bernoulli"])
def test_thompson_sampling_has_less_regret_than_epsilon_greedy(distribution):
    task = rl.make("Bandit-v0", distribution=distribution)
    ours, other = (
        quiet(x, task, seeds=60, eval_episodes=0).curves["regret"].mean()
        for x in ("thompson", "epsilon-greedy")
    )
    print(f"SCORE regret on {distribution} arms: {ours:.3f}, epsilon-greedy {other:.3f}")
    assert ours < 0.7 * other


def test_known_optima():
    assert planning.value_iteration(GRID, 0.95).start_value == approx(6.380, abs=5e-4)
    assert planning.policy_iteration(GRID, 0.95).start_value == approx(6.380, abs=5e-4)
    assert planning.value_iteration(GRID, 1.0, 60).start_value == approx(9.3)
    assert planning.value_iteration(rl.make("CliffWalking-v0"), 1.0).start_value == approx(-13)
    loop = rl.TableTask([[[1.0]]], [[1.0]])
    assert planning.value_iteration(loop, 0.9).start_value == approx(10)
    with pytest.raises(ValueError, match="do not settle"):
        planning.value_iteration(loop, 1.0)


@given(st.integers(0, 9999), st.integers(1, 5), st.integers(1, 3), st.floats(0, 0.95))
def test_planners_against_a_linear_solve(seed, states, actions, gamma):
    random = np.random.default_rng(seed)
    transitions, rewards = (
        random.dirichlet(np.ones(states), (states, actions)),
        random.normal(size=(states, actions)),
    )
    task = rl.TableTask(transitions, rewards)

    def solve(probs):
        return np.linalg.solve(
            np.eye(states) - gamma * np.einsum("sa,sat->st", probs, transitions),
            (probs * rewards).sum(1),
        )

    probs = random.dirichlet(np.ones(actions), states)
    np.testing.assert_allclose(
        planning.policy_evaluation(task, probs, gamma).values, solve(probs), atol=1e-8
    )
    best = np.max(
        [solve(np.eye(actions)[list(choice)]) for choice in np.ndindex(*[actions] * states)], 0
    )
    for planner in (planning.value_iteration, planning.policy_iteration):
        np.testing.assert_allclose(planner(task, gamma).values, best, atol=1e-7)


def test_the_exact_value_of_a_deep_policy_matches_its_evaluation():
    task = rl.make("GridWorld-v0", slip=0.3)
    result = quiet("ppo", task, 30_000, eval_episodes=8000)
    exact = planning.policy_evaluation(task, result.policy(), 1.0, 60).start_value
    assert result.returns[0] == approx(exact, abs=0.25)
    assert 0 <= planning.optimality_gap(task, result.policy()) < 3


@pytest.mark.parametrize(
    "agent",
    [
        rl.TD(),
        rl.TD(n_steps=3),
        rl.TD(trace_lambda=0.8),
        rl.MonteCarlo(),
        rl.MonteCarlo(first_visit=False),
    ],
    ids=["td0", "n-step", "lambda", "first-visit", "every-visit"],
)
@pytest.mark.trains
def test_prediction_on_the_random_walk(agent):
    task = rl.make("RandomWalk-v0", max_steps_in_episode=60)
    agent = agent.replace(gamma=1.0, anneal_learning_rate=True)
    state, _ = jax.jit(jax.vmap(lambda key: rl.train(agent, task, key, 10_000)))(
        jax.random.split(KEY, 16)
    )
    np.testing.assert_allclose(state.params.mean(0)[1:6, 0], np.arange(1, 6) / 6, atol=0.025)


def test_first_and_every_visit_differ_as_worked_by_hand():
    """One state for three steps, reward 1 each: the returns are 3, 2 and 1."""
    task = rl.TableTask([[[1.0]]], [[1.0]], max_steps_in_episode=3)
    for first_visit, right in ((True, 3), (False, 2)):
        assert (
            rl.train(rl.MonteCarlo(gamma=1.0, first_visit=first_visit), task, KEY, 3)[0].params[
                0, 0
            ]
            == right
        )


def test_on_the_cliff_q_learning_takes_the_edge_and_sarsa_earns_more_while_learning():
    q, sarsa = (
        quiet(name, "CliffWalking-v0", seeds=100, eval_episodes=1)
        for name in ("q-learning", "sarsa")
    )
    assert (q.returns == -13).all()
    assert -19 <= np.median(sarsa.returns) <= -15
    late_q, late_sarsa = (
        x.curves.query("step > 10000")["episode_return"].mean() for x in (q, sarsa)
    )
    print(f"SCORE cliff: Q-learning {np.median(q.returns)}, SARSA {np.median(sarsa.returns)}")
    print(f"SCORE cliff, while exploring: Q-learning {late_q:.1f}, SARSA {late_sarsa:.1f}")
    assert late_sarsa > late_q + 10


@pytest.mark.trains
def test_dyna_needs_several_times_fewer_real_steps():
    maze = rl.GridWorld(
        ".......#G/..#....#./S.#....#./..#....../.....#.../.........",
        step_reward=0.0,
        goal_reward=1.0,
        max_steps_in_episode=5000,
    )

    def steps_to_learn(planning_steps):
        agent = rl.DynaQ(planning_steps=planning_steps, gamma=0.95)
        curves = quiet(agent, maze, 12_000, 50, eval_episodes=0, log_points=120).curves
        return curves[curves["episode_length"] < 25].groupby("run")["step"].min().median()

    without, with_planning = steps_to_learn(0), steps_to_learn(50)
    print(
        f"real steps until episodes are under 25 long: {without} without planning, {with_planning} with"
    )
    assert 3 * with_planning < without


@pytest.mark.trains
def test_tile_coded_sarsa_climbs_the_mountain():
    median = np.median(quiet("linear-sarsa", "MountainCar-v0", seeds=range(1000, 1016)).returns)
    print(f"median {median}")
    assert median >= -130


@given(st.integers(0, 999))
def test_potential_shaping_keeps_the_best_actions(seed):
    task, potential = (
        rl.make("GridWorld-v0", slip=0.1),
        np.random.default_rng(seed).normal(0, 5, 25),
    )
    plain, shaped = (
        planning.value_iteration(x, 0.95)
        for x in (task, rl.PotentialShaping(task, potential, gamma=0.95))
    )
    np.testing.assert_allclose(
        shaped.action_values - shaped.values[:, None],
        plain.action_values - plain.values[:, None],
        atol=1e-4,
    )


def test_a_repeatable_bonus_makes_a_loop_optimal_and_agents_agree():
    looping = rl.Bonus(GRID, 2.0, on=1, repeatable=True)
    best = planning.value_iteration(looping, 0.95).actions
    assert planning.policy_evaluation(GRID, best, 1.0, 60).start_value == approx(-6)
    small = planning.value_iteration(looping.replace(amount=0.1), 0.95).actions
    assert planning.policy_evaluation(GRID, small, 1.0, 60).start_value == approx(9.3)

    agent = rl.QLearning(gamma=0.95, learning_rate=0.5, epsilon=0.5, initial_value=10.0)
    distance = rl.PotentialShaping(GRID, lambda obs: 3 * obs.sum(), gamma=0.95)
    for task, right in ((looping, -6), (distance, 9.3), (rl.Bonus(GRID, 0.2, on=1), 9.3)):
        result = quiet(agent, task, 30_000, 8, eval_episodes=1)
        assert np.median(result.returns) == approx(right, abs=1e-4)  # reported without the shaping
    assert np.median(result.runs["shaping"]) == approx(0.2)


def test_heuristics_do_what_they_say():
    task = rl.make("Routing-v0")
    obs = task.reset(KEY)[1] | {
        "queues": np.array([4, 3, 1, 2]),
        "last": 3,
        "action_mask": np.arange(5) > 0,
    }
    assert rl.preset("round-robin").policy(task, None).act(obs) == 1
    assert rl.preset("shortest-queue").policy(task, None).act(obs) == 2
    task = rl.make("Warehouse-v0")
    policy, obs = (
        rl.preset("nearest-order").policy(task, None),
        task.reset(KEY)[1] | {"orders": np.array([0.0, 1, 3, 0])},
    )
    assert [policy.act(obs | change) for change in ({}, {"load": 4.0}, {"battery": 0.1})] == [
        1,
        4,
        5,
    ]


def open_map(size, **settings):
    rows = ["S" + "." * (size - 1), *["." * size] * (size - 2), "." * (size - 1) + "G"]
    return rl.GridWorld("/".join(rows), **settings)


@pytest.mark.parametrize("size", [64, 200])
def test_planning_takes_memory_for_the_transitions_that_exist(size):
    task, moves = open_map(size), 2 * (size - 1)
    exact = -0.1 * (1 - 0.99 ** (moves - 1)) / 0.01 + 10 * 0.99 ** (moves - 1)
    potential = np.random.default_rng(0).normal(size=size**2)
    tracemalloc.start()
    plain = rl.planning.value_iteration(task, 0.99)
    shaped = rl.planning.value_iteration(rl.PotentialShaping(task, potential), 0.99)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plain.start_value == approx(exact)
    assert shaped.start_value == approx(exact - potential[0], abs=1e-5)
    assert peak < 2**23 + 2000 * size**2  # A dense table alone has 32 size^4 bytes.


def test_a_list_of_transitions_plans_as_its_tables_do():
    slippery = rl.make("CliffWalking-v0", slip=0.3)
    bonus = rl.Bonus(slippery, 0.5, on=3, repeatable=True)
    for task in (slippery, rl.PotentialShaping(bonus, np.arange(48.0)), rl.make("RandomWalk-v0")):
        moves, rewards, _, terminal, _ = task.tables()
        values = np.zeros(len(terminal))
        for _ in range(300):
            values = ~terminal * (moves * (rewards + 0.9 * values)).sum(-1).max(-1)
        for plan in (rl.planning.value_iteration, rl.planning.policy_iteration):
            np.testing.assert_allclose(plan(task, 0.9).values, values, atol=1e-7)


def test_planning_takes_an_id_and_honours_rewritten_tables():
    class Doubled(rl.GridWorld):
        def tables(self):
            return super().tables()._replace(rewards=2 * super().tables().rewards)

    best = rl.planning.value_iteration("GridWorld-v0", 0.9)
    assert best.start_value == approx(-0.1 * (1 - 0.9**7) / 0.1 + 10 * 0.9**7)
    assert rl.planning.optimality_gap("GridWorld-v0", best.actions) == approx(0)
    assert rl.planning.value_iteration(Doubled(), 0.9).values == approx(2 * best.values)
    assert len(rl.preferences.sequence_probabilities("Tokens-v0")) > 1
    with pytest.raises(ValueError, match="CartPole-v1 is not a finite task"):
        rl.planning.value_iteration("CartPole-v1", 0.9)
    with pytest.raises(ValueError, match="must be a Tokens-v0"):
        rl.preferences.sample_comparisons("GridWorld-v0", 2)
