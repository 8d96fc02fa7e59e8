"""Expensive resets are drawn as episodes end, and each episode still has a draw of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_identical, equations, interrupted, quiet, random_policy
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_course as rl
from jaxrl_course.backends import sparse
from jaxrl_course.backends.hardware import ACCELERATOR
from jaxrl_course.backends.sharding import ENV_AXIS
from jaxrl_course.catalog import registry
from jaxrl_course.envs.task import example_action

DRAWN = []


class Expensive(rl.Task):
    """Shows its draw, which takes long to make, and its time. Episodes last 5 to 44 steps."""

    offset: float = 0.0
    action_space = rl.Box(-1.0, 1.0, (1,))

    def draw(self, key):
        settled = jax.lax.fori_loop(0, 200, lambda _, x: jnp.sin(x), jax.random.normal(key, (64,)))
        return jax.random.uniform(key) + 1e-12 * settled.sum()

    def reset(self, key):
        state = jnp.array([self.draw(key) + self.offset, 0.0])
        return state, state

    def step(self, state, action, key):
        state = state.at[1].add(1)
        ended = state[1] >= 5 + jnp.floor(40 * (state[0] - self.offset))
        return state, rl.TimeStep(state, action[0] * state[0], ended)


class Counted(Expensive):
    def draw(self, key):
        def note(x):
            DRAWN.extend(np.ravel(x))
            return x

        x = jax.random.uniform(key)
        return jax.pure_callback(note, x, x, vmap_method="expand_dims")


class Large(Expensive):
    """Its state is long enough to be restarted env by env, and counts the env's episodes."""

    def reset(self, key):
        state, obs = super().reset(key)
        return (jnp.tile(state, (200, 1)), 0.0), obs

    def step(self, state, action, key):
        rows, seen = jax.vmap(super().step, (0, None, None))(state[0], action, key)
        return (rows, state[1]), rl.TimeStep(rows[-1], state[1], seen.terminated[0])

    def restart(self, last, fresh):
        return fresh[0], last[1] + 1


def streamed(task, key=KEY, envs=8, length=256):
    options = {"num_envs": envs, "rollout_length": length, "record": True}
    return rl.collect(task, random_policy(task), key, "stream", **options).steps


@pytest.mark.parametrize("task", [Expensive(), Counted()])
def test_every_episode_starts_from_its_own_draw(task):
    steps = streamed(task)
    obs, done = np.asarray(steps.obs), np.asarray(steps.done)
    np.testing.assert_array_equal(obs[1:, :, 1] == 0, done[:-1])
    starts = obs[obs[..., 1] == 0][:, 0]
    assert len(set(starts)) == len(starts) > 60
    assert abs(starts.mean() - 0.5) < 0.1
    np.testing.assert_array_equal(steps.next_obs[..., 0], obs[..., 0])  # never the reset's


@pytest.mark.parametrize("agent", [rl.PPO(num_envs=8), rl.SAC(hidden=(8,), updates_per_step=0.25)])
def test_resets_number_the_episodes_that_end(agent):
    DRAWN.clear()
    quiet(agent, Counted(), 2048, eval_episodes=0)
    assert 2048 / 44 < len(DRAWN) < 2048 / 16  # An episode lasts 24.5 steps on average.


def test_runs_under_vmap_pay_only_for_their_own_episodes_and_keep_their_numbers():
    keys, offsets = jax.random.split(KEY, 6), jnp.arange(6.0)
    play = jax.jit(lambda key, offset: streamed(Counted(offset=offset), key, 4, 64))
    DRAWN.clear()
    together = jax.block_until_ready(jax.vmap(play)(keys, offsets))
    assert len(DRAWN) == 6 * 4 + together.done.sum()
    for run in (0, 5):
        np.testing.assert_array_equal(together.obs[run], play(keys[run], offsets[run]).obs)


def test_a_large_state_restarts_as_a_small_one_does():
    keys = jax.random.split(KEY, 3)
    small, large = (
        jax.vmap(lambda key, x=x: streamed(x, key))(keys) for x in (Expensive(), Large())
    )
    np.testing.assert_array_equal(large.obs, small.obs)
    np.testing.assert_array_equal(large.reward, small.done.cumsum(1) - small.done)


def test_envs_spread_over_devices_keep_their_starts():
    envs = 4 * jax.device_count()
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), (ENV_AXIS,))):
        spread = streamed(Large(), envs=envs, length=64).obs
    assert len(spread.devices()) == jax.device_count()
    np.testing.assert_array_equal(spread, streamed(Expensive(), envs=envs, length=64).obs)


class Physics(Expensive):
    """As a robot's, its step costs more than its reset."""

    def step(self, state, action, key):
        state, step = super().step(state, action, key)
        return state, step._replace(reward=sum(map(self.draw, jax.random.split(key))))


@pytest.mark.parametrize(("kind", "waits"), [(Expensive, True), (Physics, False)])
def test_the_hardware_changes_no_start(kind, waits):
    with ACCELERATOR.in_use():
        jax.clear_caches()
        wide = streamed(kind(), length=64).obs
        traced = jax.make_jaxpr(lambda: streamed(kind(), length=64))()
    assert any(x.primitive.name == "while" for x in equations(traced.jaxpr)) == waits
    jax.clear_caches()
    np.testing.assert_array_equal(wide, streamed(kind(), length=64).obs)


@pytest.mark.parametrize("kind", [Expensive, Large])
def test_a_stream_of_expensive_resets_has_a_gradient(kind):
    def seen(offset):
        return streamed(kind(offset=offset), envs=2, length=50).obs[..., 0].sum()

    assert jax.grad(seen)(0.0) == 100


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    experiment = rl.PPO(hidden=(8,), num_envs=4, rollout_length=16), Expensive(), 2048, 2
    interrupted(*experiment, directory=tmp_path)
    assert_identical(quiet(*experiment, directory=tmp_path), quiet(*experiment))


@pytest.mark.parametrize("id", [*registry.TASKS, "CartPole-v1", "Breakout-MinAtar"])
def test_a_cheap_task_gets_no_loop_of_unknown_length(id):
    def loops(function):
        return sum(x.primitive.name == "while" for x in equations(jax.make_jaxpr(function)().jaxpr))

    task = rl.make(id).for_run(KEY)
    state, _ = task.reset(KEY)
    own = loops(lambda: task.step(state, example_action(task), KEY))
    assert loops(lambda: streamed(task, envs=1, length=1)) == own


@jax.jit(static_argnums=2)
def filled(empty, due, width):
    def one(scale, empty, due):
        return sparse.fill(jnp.multiply, scale, jnp.arange(5), -jnp.ones(5, int), empty, due, width)

    return jax.vmap(jax.vmap(one), (None, 0, 0))(jnp.arange(1, 4), empty, due)


@given(st.integers(0, 2**30), st.sampled_from([1, 4, 100]))
def test_what_is_due_is_filled_under_two_vmaps(seed, width):
    empty, due = np.random.default_rng(seed).random((2, 2, 3, 5)) < 0.5
    table, still = map(np.asarray, filled(empty, due, width))
    right = np.broadcast_to(np.outer([1, 2, 3], range(5)), table.shape)
    assert not (still & (due | ~empty)).any()
    np.testing.assert_array_equal(table[empty & ~still], right[empty & ~still])
    assert (empty & ~still).sum() < (empty & due).sum() + width
