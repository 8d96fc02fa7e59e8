"""The presets, on seeds that were not used for tuning."""

import numpy as np
import pytest
from helpers import quiet

import jaxrl_course as rl
from jaxrl_course.envs.demonstrations import SpeedLimit
from jaxrl_course.presets.lookup import PRESETS

SEEDS = range(1000, 1064)
SOLVED = {
    "GridWorld-v0": 9.299,
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "Pendulum-v1": -200,
    "MountainCar-v0": -110,
    "MountainCarContinuous-v0": 90,
}
QUICK = {("ppo", "GridWorld-v0"), ("dqn", "GridWorld-v0"), ("ppo", "CartPole-v1")}
# Offline agents are only as good as their logs, and test_examples.py scores them.
DEEP = [
    (agent, task)
    for agent, task in PRESETS
    if task in SOLVED and isinstance(rl.preset(agent), rl.OnlineAgent)
]


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow, id="-".join(pair))
        for pair in DEEP
    ],
)
@pytest.mark.trains
def test_a_preset_solves_on_nineteen_seeds_in_twenty_and_raises_no_false_alarm(agent, task):
    result = quiet(agent, task, seeds=SEEDS)
    solved, worst = result.returns >= SOLVED[task], np.sort(result.returns)[: len(SEEDS) // 10]
    print(
        f"SCORE {agent} {task}: {result.steps} steps, {solved.sum()}/{len(SEEDS)} solve, "
        f"median {np.median(result.returns):.1f}, worst tenth {worst.mean():.1f}"
    )
    alarms = result.diagnose().explode("runs")
    assert alarms[solved[alarms["runs"].astype(int)]].to_dict("records") == []
    assert solved.mean() >= 0.95


@pytest.mark.parametrize("agent", ["ppo", pytest.param("dqn", marks=pytest.mark.slow)])
def test_bandit_preset(agent):
    result = quiet(agent, "Bandit-v0", seeds=SEEDS[:16])
    gaps = np.array(
        [
            result.task(i).means.max() - result.task(i).means[result.policy(i).act(0)]
            for i in range(16)
        ]
    )
    print(f"SCORE {agent} Bandit-v0: {np.sum(gaps <= 0.1)}/16 within 0.1 of the best arm")
    np.testing.assert_allclose(result.runs["regret"], gaps, atol=1e-5)
    assert np.mean(gaps <= 0.1) >= 0.9
    assert result.diagnose().empty


@pytest.mark.slow
def test_breakout():
    """Two seeds, one at a time, which leaves a core to the other tests. `make scores` has five."""
    results = [quiet("ppo", "Breakout-MinAtar", seeds=[seed]) for seed in SEEDS[:2]]
    returns = [result.returns.item() for result in results]
    print(f"SCORE ppo Breakout-MinAtar: {results[0].steps} steps, {returns}")
    assert min(returns) >= 28
    assert all(result.diagnose().empty for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [rl.PPO(), rl.DQN(), rl.SAC()], ids=["ppo", "dqn", "sac"])
def test_defaults_learn_a_new_small_task(agent):
    task = rl.GridWorld(
        "..#G/.T#./S...", step_reward=-1.0, goal_reward=20.0, max_steps_in_episode=40
    )
    returns = quiet(
        agent, task, 50_000 if isinstance(agent, rl.PPO) else 15_000, SEEDS[:20]
    ).returns
    assert np.mean(returns == 16) >= 0.95


@pytest.mark.slow
def test_a2cs_defaults_learn_the_pendulum_on_most_seeds():
    returns = quiet(rl.A2C(), "Pendulum-v1", 500_000, SEEDS).returns
    print(f"SCORE a2c's defaults, Pendulum-v1: {np.sum(returns >= -200)}/64 solve")
    assert np.mean(returns >= -200) >= 0.75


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
