"""The presets, on seeds that were not used for tuning."""

import numpy as np
import pytest
from helpers import quiet

import jaxrl_course as rl
from jaxrl_course.envs.demonstrations import SpeedLimit

SEEDS = range(1000, 1016)
MEDIAN = None


def row(agent, task, score, share, quick=False):
    return pytest.param(
        agent, task, score, share, marks=() if quick else pytest.mark.slow, id=f"{agent}-{task}"
    )


@pytest.mark.parametrize(
    ("agent", "task", "score", "share"),
    [
        row("ppo", "GridWorld-v0", 9.299, 0.95, quick=True),
        row("dqn", "GridWorld-v0", 9.299, 0.95, quick=True),
        row("sac", "GridWorld-v0", 9.299, 0.95),
        row("ppo", "CartPole-v1", 475, 0.9, quick=True),
        row("ppo", "Acrobot-v1", -85, MEDIAN),
        row("dqn", "Acrobot-v1", -85, MEDIAN),
        row("dqn", "MountainCar-v0", -115, MEDIAN),
        row("sac", "Pendulum-v1", -165, MEDIAN),
        row("ppo", "Pendulum-v1", -185, MEDIAN),
        row("ppo", "MountainCarContinuous-v0", 90, MEDIAN),
        row("reinforce", "GridWorld-v0", 9.23, MEDIAN),
        *(
            row(name, "CartPole-v1", 475, MEDIAN)
            for name in ("a2c", "impala", "trpo", "pqn", "rainbow")
        ),
        row("td3", "Pendulum-v1", -170, MEDIAN),
        row("ddpg", "Pendulum-v1", -170, MEDIAN),
    ],
)
@pytest.mark.trains
def test_preset(agent, task, score, share):
    # DQN misses on a seed or two in a hundred. Rounding decides which, and 95% of 16 allows none.
    many = (agent, task) == ("dqn", "GridWorld-v0")
    result = quiet(agent, task, seeds=range(1000, 1064) if many else SEEDS)
    returns = result.returns
    print(
        f"SCORE {agent} {task}: {result.steps} steps, median {np.median(returns):.1f}, {np.sum(returns >= score)}/{len(returns)} reach {score}"
    )
    assert np.median(returns) >= score if share is MEDIAN else np.mean(returns >= score) >= share


@pytest.mark.slow
def test_dqn_solves_cartpole_on_nine_seeds_in_ten():
    returns = quiet("dqn", "CartPole-v1", seeds=range(1000, 1064)).returns
    print(f"SCORE dqn CartPole-v1: median {np.median(returns)}, {np.sum(returns >= 475)}/64")
    assert np.mean(returns >= 475) >= 0.9


@pytest.mark.parametrize("agent", ["ppo", pytest.param("dqn", marks=pytest.mark.slow)])
def test_bandit_preset(agent):
    result = quiet(agent, "Bandit-v0", seeds=SEEDS)
    gaps = np.array(
        [
            result.task(i).means.max() - result.task(i).means[result.policy(i).act(0)]
            for i in range(16)
        ]
    )
    print(f"SCORE {agent} Bandit-v0: {np.sum(gaps <= 0.1)}/16 within 0.1 of the best arm")
    np.testing.assert_allclose(result.runs["regret"], gaps, atol=1e-5)
    assert np.mean(gaps <= 0.1) >= 0.9


@pytest.mark.slow
def test_breakout():
    """One seed at a time, which leaves a core to the other tests."""
    results = [quiet("pqn", "Breakout-MinAtar", seeds=[seed]) for seed in SEEDS[:3]]
    returns = [result.returns.item() for result in results]
    print(f"SCORE pqn Breakout-MinAtar: {results[0].steps} steps, {returns}")
    assert results[0].steps <= 10_000_000
    assert np.median(returns) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("agent", [rl.PPO(), rl.DQN(), rl.SAC()], ids=["ppo", "dqn", "sac"])
def test_defaults_learn_a_new_small_task(agent):
    task = rl.GridWorld(
        "..#G/.T#./S...", step_reward=-1.0, goal_reward=20.0, max_steps_in_episode=40
    )
    assert (
        np.median(quiet(agent, task, 50_000 if isinstance(agent, rl.PPO) else 15_000, 4).returns)
        == 16
    )


@pytest.mark.slow
def test_memory_is_needed_in_the_t_maze():
    agent = rl.preset("ppo", "TMaze-v0")
    result = quiet(
        agent,
        "TMaze-v0",
        rl.preset_steps("ppo", "TMaze-v0"),
        SEEDS[:8],
        sweep={"recurrent": [False, True]},
    )
    print(f"SCORE\n{result}")
    assert result.returns[:8].max() < 0.65
    assert np.median(result.returns[8:]) == 1


@pytest.mark.trains
def test_a_cost_limit_is_kept_where_the_free_agent_breaks_it():
    costs = quiet(
        "ppo", "SpeedLimit-v0", seeds=SEEDS[:8], sweep={"cost_limit": [12.0, 1000.0]}
    ).runs["cost"]
    print(
        f"SCORE cost with limit 12: {costs[:8].round(1).tolist()}; with no binding limit: {costs[8:].mean():.1f}"
    )
    assert costs[:8].mean() == pytest.approx(12, rel=0.1)
    assert costs[8:].min() > 30


@pytest.mark.trains
def test_a_cost_is_learned_in_its_own_units_whatever_the_reward():
    class Paid(SpeedLimit):
        pay: float = 1.0

        def step(self, state, action, key):
            state, step = super().step(state, action, key)
            return state, step._replace(reward=self.pay * step.reward)

    agent = rl.preset("ppo", "SpeedLimit-v0", cost_limit=3.0)
    result = quiet(agent, Paid(), 200_000, SEEDS[:1], sweep={"pay": [0.0, 1e-6, 1e3]})
    unpaid, *paid = result.runs["cost"]
    assert paid == pytest.approx([3, 3], rel=0.1)
    assert unpaid < 3.3  # With no reward, every policy within the limit is optimal.
    assert result.curves["value_loss"].max() < 10


def test_a_kl_penalty_is_sized_with_the_reward_it_is_part_of():
    unpaid = rl.make("Tokens-v0", reward_model=rl.RewardModel(layers=(), weights=np.zeros(20)))
    agent = rl.PPO(hidden=(), num_envs=4, rollout_length=8, kl_coef=0.5)
    assert quiet(agent, unpaid, 320, eval_episodes=0).curves["value_loss"].max() < 100
