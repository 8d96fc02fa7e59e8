"""The engine sees what a task produces: its dtypes, its masks, its ends and its parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Counter, quiet, random_policy
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxrl_course as rl
from jaxrl_course.core.trees import cast_like, in_lasting_dtypes

TINY = rl.PPO(hidden=(8,), num_envs=4, rollout_length=8, epochs=1, minibatches=1)


@given(st.permutations(range(5)))
def test_a_fraction_survives_however_late_it_reaches_a_leaf(order):
    def step(state):
        passed = dict(zip(order, [0.5, *(state[i] for i in order)], strict=False))
        return [passed[i] for i in range(5)]

    first = in_lasting_dtypes(step, [0] * 5)
    last = jax.lax.fori_loop(0, 5, lambda _, state: cast_like(step(state), state), first)
    assert [float(x) for x in last] == [0.5] * 5


def test_a_task_whose_state_turns_into_floats_on_its_third_step():
    class Pipe(Counter):
        max_steps_in_episode = 6

        def reset(self, key):
            return (0, 0, 0), jnp.zeros(1)

        def step(self, pipe, action, key):
            return (0.25, *pipe[:2]), rl.TimeStep(jnp.zeros(1), pipe[2])

    assert rl.evaluate(random_policy(Pipe()), Pipe(), 1)["episode_return"][0] == 0.75


def test_an_agents_state_is_never_cut_to_fit():
    class Averaging(rl.A2C):
        def init(self, task, key):
            return super().init(task, key)._replace(extra={"mean": jnp.asarray(0)})

        def step(self, task, state, key, clock):
            after, metrics = super().step(task, state, key, clock)
            return after._replace(extra={"mean": state.extra["mean"] + 0.5}), metrics

    with pytest.raises(ValueError, match=r"'mean'.* begins as int32 and becomes float32"):
        quiet(Averaging(), Counter(ends_at=2), 1)


class Trap(rl.Task):
    """The first step pays 2, and leads to where nothing is allowed."""

    action_space = rl.Discrete(2)
    observation_space = {"at": rl.Discrete(2), "action_mask": rl.Box(0, 1, (2,))}

    def see(self, at):
        return {"at": jnp.minimum(at, 1), "action_mask": jnp.full(2, at == 0)}

    def reset(self, key):
        return 0, self.see(0)

    def step(self, at, action, key):
        return at + 1, rl.TimeStep(self.see(at + 1), 2.0 * (at == 0), at == 1)


@pytest.mark.parametrize("name", ["q-learning", "double-q-learning", "expected-sarsa", "sarsa"])
def test_a_dead_end_is_worth_zero_in_a_table(name):
    with pytest.warns(UserWarning, match="allows no action"):
        result = quiet(rl.preset(name, learning_rate=0.5), Trap(), 2000, eval_episodes=0)
    assert result.policy().outputs(Trap().see(0))[0].max() == approx(2, abs=0.01)


@pytest.mark.filterwarnings("ignore:The task showed states")
@pytest.mark.parametrize("agent", [rl.DQN, rl.SAC])
def test_a_dead_end_is_worth_zero_in_a_target(agent):
    class Watched(agent):
        def loss(self, outputs, batch):
            total, metrics = super().loss(outputs, batch)
            return total, metrics | {"beyond": jnp.abs(batch.target - batch.reward).max()}

    small = Watched(hidden=(4,), warmup_steps=16, batch_size=8, buffer_size=64)
    assert quiet(small, Trap(), 64, eval_episodes=0).curves["beyond"].max() == 0


def test_a_mask_in_info_is_refused():
    class Late(Counter):
        def step(self, time, action, key):
            time, seen = super().step(time, action, key)
            return time, seen._replace(info={"action_mask": jnp.ones(2, bool)})

    with pytest.raises(ValueError, match="action_mask must be in the observation"):
        rl.check_task(Late())


def test_the_default_limit_does_not_cut_a_longer_episode():
    with pytest.raises(ValueError, match="episodes last 2,400 steps"):
        quiet(TINY, Counter(ends_at=2400), 1)
    rl.check_task(Counter(ends_at=2400, max_steps_in_episode=2400))
    rl.check_task(Counter(ends_at=2400, max_steps_in_episode=50))


def test_an_index_that_only_training_reaches_is_an_error():
    class Strays(Counter):
        observation_space = rl.Discrete(300)

        def reset(self, key):
            return 0, jnp.asarray(0)

        def step(self, time, action, key):
            return time + 1, rl.TimeStep(time + 1, 1.0)

    with pytest.raises(ValueError, match="In training, Strays showed an observation outside"):
        quiet(rl.QLearning(), Strays(max_steps_in_episode=400), 400, eval_episodes=0)


def test_an_image_of_bytes_is_scaled_without_declared_bounds():
    class Camera(Counter):
        def reset(self, key):
            return 0, jnp.full((5, 5, 3), 51, jnp.uint8)

        def step(self, time, action, key):
            return 0, rl.TimeStep(self.reset(key)[1], 0.0)

    image = Camera().reset(KEY)[1][None]
    for agent, right in ((TINY, 0.2), (TINY.replace(infer_images=False), 51)):
        (seen,) = jax.tree.leaves(agent.build(Camera(), outputs=1).encode(image))
        np.testing.assert_allclose(seen, right, rtol=1e-6)


@pytest.mark.parametrize("changes", [{"masscart": 4.0}, {"masspole": 2.0}, {"length": 3.0}])
def test_cartpole_follows_its_masses_and_length(changes):
    """From rest and upright, a force F gives the cart F / (M + m / 4) and the pole -3a / 4l."""
    task, now = rl.make("CartPole-v1", **changes), {"masscart": 1, "masspole": 0.1, "length": 0.5}
    cart, pole, length = (now | changes).values()
    rest = jax.tree.map(jnp.zeros_like, task.reset(KEY)[0])
    _, speed, _, spin = task.step(rest, 1, KEY)[1].obs.tolist()
    speed, spin = speed / 0.02, spin / 0.02
    assert speed == approx(10 / (cart + pole / 4), rel=1e-4)
    assert spin == approx(-3 * speed / (4 * length), rel=1e-4)


def test_a_parameter_that_gymnax_never_reads_is_refused():
    with pytest.raises(ValueError, match="never reads link_length_2"):
        quiet(TINY, "Acrobot-v1", 1, sweep={"link_length_2": [1.0, 2.0]})
