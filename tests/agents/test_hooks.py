"""A bonus, the replayed batch and the critic's network can each be changed by public names."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import KEY, Counter, assert_identical, interrupted, quiet

import jaxrl_course as rl

TINY = {"hidden": (4,), "num_envs": 4}
REPLAY = {**TINY, "warmup_steps": 8, "batch_size": 16, "updates_per_step": 1}


class Once(Counter):
    """One step, which pays 1."""

    ends_at = 1


class Steer(Once):
    action_space = rl.Box(-1.0, 1.0, (1,))


class Gift:
    """A bonus of `size`, which counts the rollouts that it has seen."""

    size = 3.0

    def init_bonus(self, task, key):
        return {"rollouts": 0}

    def bonus_for(self, task, state, steps):
        return jnp.full_like(steps.reward, self.size)

    def update_bonus(self, task, state, steps, clock):
        return {"rollouts": state.bonus["rollouts"] + 1}, {"seen": state.bonus["rollouts"]}


def with_gift(base, **attributes):
    return type("Gifted", (Gift, base), attributes)


@pytest.mark.parametrize(
    ("normalize", "size", "right"), [(False, 3.0, 2 + 0.5 * 3), (True, 1e3, 2 + 0.5)]
)
def test_a_bonus_is_scaled_apart_from_the_tasks_reward(normalize, size, right):
    def loss(self, outputs, batch):
        return outputs.value.sum() * 0, {"reward": batch.reward}

    agent = with_gift(rl.PPO, size=size, loss=loss)(**TINY, rollout_length=4, epochs=1)
    agent = agent.replace(normalize_rewards=normalize, reward_scale=2.0, bonus_coef=0.5)
    result = quiet(agent, Once(), 48, eval_episodes=2)
    np.testing.assert_allclose(result.curves["reward"], right, rtol=1e-5)
    assert result.curves["bonus.seen"].tolist() == [0, 1, 2]
    assert set(result.curves["episode_return"].dropna()) == set(result.returns) == {1}


@pytest.mark.trains
@pytest.mark.parametrize("base", [rl.DQN, rl.SAC, rl.TD3, rl.PQN])
def test_action_values_include_the_bonus(base):
    settings = {**TINY, "rollout_length": 2, "minibatches": 1} if base is rl.PQN else REPLAY
    agent = with_gift(base)(**settings, normalize_rewards=False, learning_rate=0.05)
    result = quiet(agent, Steer() if base is rl.TD3 else Once(), 2000, eval_episodes=0)
    assert result.curves["q_value"].iloc[-1] == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize("base", [rl.A2C, rl.IMPALA, rl.TRPO])
def test_state_values_include_the_bonus(base):
    agent = with_gift(base)(hidden=(), num_envs=4, rollout_length=4, normalize_rewards=False)
    agent = agent.replace(learning_rate=1e-9)
    assert quiet(agent, Once(), 16, eval_episodes=0).curves["value_loss"].item() == pytest.approx(8)


def test_a_bonus_is_resumed_with_its_run(tmp_path):
    agent, options = with_gift(rl.DQN)(**REPLAY), {"steps": 400, "eval_episodes": 1}
    interrupted(agent, Once(), **options, directory=tmp_path)
    resumed = rl.resume(tmp_path, agent=agent, task=Once(), progress=False)
    assert_identical(resumed, quiet(agent, Once(), **options))
    assert resumed.state().bonus == {"rollouts": 100}


def test_a_bonus_that_cannot_be_used_is_refused():
    with pytest.raises(ValueError, match="would never call bonus_for"):
        quiet(with_gift(rl.REINFORCE)(), Once(), 1)
    with pytest.raises(ValueError, match=r"one number for each step, shaped \(64, 16\)"):
        quiet(with_gift(rl.PPO, bonus_for=lambda self, *_: 1.0)(), Once(), 1)


@pytest.mark.trains
@pytest.mark.parametrize("base", [rl.DQN, rl.SAC, rl.TD3])
def test_critics_learn_from_the_batch_that_the_hook_returns(base):
    class Rewritten(base):
        def replay_batch(self, task, state, batch, key):
            counts = jax.random.bernoulli(key, shape=batch.reward.shape)
            return batch._replace(reward=jnp.where(counts, -2.0, 50.0), weight=counts)

    agent = Rewritten(**REPLAY, learning_rate=0.05)
    result = quiet(agent, Steer() if base is rl.TD3 else Once(), 2000, eval_episodes=0)
    assert result.curves["q_value"].iloc[-1] == pytest.approx(-2, abs=0.05)


class Parabola(nn.Module):
    """A whole critic, whose best action is 0.5."""

    @nn.compact
    def __call__(self, obs, action):
        return self.param("top", nn.initializers.normal(), ()) - 50 * (action[:, 0] - 0.5) ** 2


class Features(nnx.Module):
    def __init__(self, obs, action, rngs):
        self.layer = nnx.Linear(obs.shape[-1] + action.shape[-1], 3, rngs=rngs)

    def __call__(self, obs, action):
        return self.layer(jnp.hstack([obs, action]))


class OfObs(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(obs)


@pytest.mark.trains
@pytest.mark.parametrize("base", [rl.SAC, rl.TD3])
def test_the_actor_climbs_the_users_critic(base, tmp_path):
    agent = base(**REPLAY, critic_network=Parabola(), learning_rate=0.02)
    quiet(agent, Steer(), 2000, eval_episodes=0, directory=tmp_path)
    with pytest.raises(ValueError, match=r"rl\.load\(directory, critic_network=\.\.\.\)"):
        rl.load(tmp_path, task=Steer())
    policy = rl.load(tmp_path, task=Steer(), critic_network=Parabola()).policy()
    assert policy.act([0.0]) == pytest.approx(0.5, abs=0.05)
    policy.save(tmp_path / "actor.npz")  # It holds none of the user's code.
    assert rl.Policy.load(tmp_path / "actor.npz").act([0.0]) == policy.act([0.0])


def test_critics_of_features_get_an_output_layer_and_weights_of_their_own():
    critics = rl.SAC(**REPLAY, critic_network=Features, critics=3).init(Steer(), KEY).params
    kernels = [x["torso"]["layer-kernel"] for x in critics["critics"]]
    assert len({x.tobytes() for x in kernels}) == 3
    assert critics["critics"][0]["Dense_0"]["kernel"].shape == (3, 1)
    params = rl.PPO(**TINY, critic_network=OfObs()).init(Once(), KEY).params
    assert [params[x]["Dense_0"]["kernel"].shape for x in ("actor", "critic")] == [(4, 2), (3, 1)]


@pytest.mark.parametrize(
    ("agent", "task", "message"),
    [
        (lambda: rl.TD3(critic_network=OfObs()), Steer(), r"called as \(obs, action\)"),
        (lambda: rl.SAC(critic_network=Parabola()), Once(), "only a continuous one"),
        (lambda: rl.PPO(critic_network=Parabola()), Steer(), "Only the critic_network of SAC"),
        (lambda: rl.PPO(critic_network=OfObs(), shared_torso=True), Once(), "excludes shared"),
        (lambda: rl.SAC(critic_network=Parabola(), critic_hidden=(4,)), Steer(), "replaces it"),
        (lambda: rl.SAC(optimizer=optax.sgd(1.0), weight_decay=0.1), Steer(), "would do nothing"),
    ],
)
def test_a_critic_that_cannot_work_says_why(agent, task, message):
    with pytest.raises(ValueError, match=message):
        quiet(agent(), task, 1)
