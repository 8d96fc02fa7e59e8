"""Several agents: matrix games with known answers, and who may see what."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, TeamProbes, quiet

import jaxrl_course as rl

SMALL = {"hidden": (16,), "rollout_length": 16, "learning_rate": 0.01}


class Secret(rl.MultiAgentTask):
    """Each agent sees a sign of its own, and is paid the sign of the next agent."""

    agents: int = 3
    action_space = rl.Box(-1.0, 1.0, (1,))

    def reset(self, key):
        signs = jax.random.rademacher(key, (self.agents, 1), float)
        return signs, signs

    def step(self, signs, action, key):
        return signs, rl.TimeStep(signs, jnp.roll(signs[:, 0], -1), True)


@pytest.mark.parametrize("name", ["ippo", "mappo"])
def test_matrix_games_end_in_their_equilibria(name):
    games = {
        (1, 1): [[[3, 0], [5, 1]], [[3, 5], [0, 1]]],  # The prisoner's dilemma: both defect.
        (3, 3): [[[4, 0], [3, 3]], [[4, 3], [0, 3]]],  # The stag hunt: both play safe.
        (2, 5): [[[1, 2], [0, 0]], [[0, 5], [0, 1]]],  # Only choosing unlike each other is stable.
    }
    sweep = {"payoffs": [np.array(x, float) for x in games.values()]}
    runs = quiet(rl.preset(name, **SMALL), "MatrixGame-v0", 5000, 2, sweep=sweep).runs
    right = np.repeat(list(games), 2, axis=0)
    np.testing.assert_allclose(runs[["agent_0_return", "agent_1_return"]], right)
    np.testing.assert_allclose(runs["episode_return"], right.mean(1))


def test_a_symmetric_game_needs_one_table():
    game = rl.make("MatrixGame-v0", payoffs=[[3, 0], [5, 1]])
    assert game.step(0, jnp.array([0, 1]), KEY)[1].reward.tolist() == [0, 5]
    with pytest.raises(ValueError, match=r"payoffs must be .* got shape \(2, 3\)"):
        rl.make("MatrixGame-v0", payoffs=np.zeros((2, 3)))


def test_only_the_central_critic_knows_what_the_others_see():
    signs, values = jnp.array([[[1.0], [-1.0], [1.0]]]), {}
    for kind in (rl.IPPO, rl.MAPPO):
        result = quiet(kind(**SMALL, normalize_rewards=False), Secret(), 8000, eval_episodes=0)
        state = result.state()
        networks = result.agent().networks(Secret(), state.params, state.normalizer)
        values[kind] = networks.value(signs)[0]
        # Acting is decentralised: one agent's observation is enough.
        alone = [result.policy().act(own) for own in signs[0]]
        np.testing.assert_allclose(result.policy().act(signs[0]), alone, atol=1e-6)
    np.testing.assert_allclose(values[rl.MAPPO], [-1, 1, 1], atol=0.1)
    np.testing.assert_allclose(values[rl.IPPO], 0, atol=0.2)


def test_memory_stacked_frames_and_whole_episodes_keep_the_agent_axis():
    task = rl.StackObservations(TeamProbes(), 2)
    agent = rl.MAPPO(hidden=(4,), recurrent=True, num_envs=4, rollout_length=4, minibatches=2)
    policy = quiet(agent, task, 32, eval_episodes=0).policy()
    played = rl.collect(task, policy, KEY, episodes=8, record=True)
    assert played.steps.reward.shape[-1] == played.steps.action.shape[-1] == 2
    each = played.totals["agent_0_return"] + played.totals["agent_1_return"]
    np.testing.assert_allclose(played.totals["episode_return"], each / 2)


def test_mismatches_are_named():
    class Shared(Secret):
        def step(self, signs, action, key):
            return signs, rl.TimeStep(signs, 1.0, True)

    game = rl.make("MatrixGame-v0")
    for message, call in {
        "DQN trains one agent, but MatrixGame-v0 has several": lambda: quiet("dqn", game),
        "IPPO trains several agents, but CartPole-v1 has one": lambda: quiet("ippo", "CartPole-v1"),
        "reward needs the 3 agents as its first axis": lambda: rl.check_task(Shared()),
        "several agents": lambda: rl.Bonus(game, on=0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
