"""A replay that stores each frame once gives the batches of one that stores whole steps."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, interrupted, quiet

import jaxrl_course as rl
from jaxrl_course.compiled.loop import state_shapes
from jaxrl_course.core.trees import nbytes
from jaxrl_course.core.types import Transition
from jaxrl_course.envs.task import FrameStack
from jaxrl_course.rollout import frames, replay

ENVS = 3


def played(seed, steps, count, axis, end_chance):
    """Steps of random frames. An episode begins with a whole stack of them."""
    rng = np.random.default_rng(seed)

    def shown(stack):
        return stack.copy() if axis == 0 else np.concatenate(stack.swapaxes(0, 1), -1)

    def draw(n):
        return rng.integers(256, size=(ENVS, n, 2, 3, 2), dtype=np.uint8)

    stack = draw(count)
    for t in range(steps):
        after = np.concatenate([stack[:, 1:], draw(1)], 1)
        done, falls = rng.random((2, ENVS)) < [[end_chance], [0.5]]
        number = np.arange(ENVS, dtype=np.int32) + t * ENVS
        ends = done & falls, done & ~falls
        yield Transition(shown(stack), number, np.float32(number), *ends, shown(after))
        stack = np.where(done.reshape(-1, 1, 1, 1, 1), draw(count), after)


@jax.jit
def add_and_draw(storage, step, iteration):
    buffer = replay.Replay.add(storage, step, iteration)
    index = buffer.draw_uniform(jax.random.fold_in(KEY, iteration), 64)
    return buffer.storage, replay.fold(*buffer.window(index, 3), 0.5)


@pytest.mark.parametrize(("count", "axis"), [(4, 0), (3, -1), (1, 0)])
@pytest.mark.parametrize("end_chance", [0.15, 1.0])
def test_batches_equal_those_of_a_plain_buffer(count, axis, end_chance):
    steps = list(played(count, 40, count, axis, end_chance))
    plain, shared = (
        replay.allocate(steps[0], 21, stack=x) for x in (None, FrameStack(count, axis))
    )
    for t, step in enumerate(steps):
        (plain, theirs), (shared, ours) = (add_and_draw(x, step, t) for x in (plain, shared))
        np.testing.assert_equal(*jax.device_get((ours, theirs)))


def test_steps_that_have_lost_a_frame_are_never_drawn(monkeypatch):
    """There is room for 15 first observations, and the 90 steps held begin about 45 episodes."""
    monkeypatch.setattr(frames, "_SPARE_FRAMES", 0)
    steps = list(played(0, 80, 2, 0, 0.5))
    storage = replay.allocate(steps[0], 90, True, FrameStack(2, 0, short_episode=15))
    every = jax.tree.map(lambda *x: np.concatenate(x), *steps)

    @jax.jit
    def add(storage, step, t):
        buffer = replay.Replay.add(storage, step, t)
        likely = replay.draw_prioritized(buffer.storage.priorities, KEY, 200, 1.0)[0]
        index = jnp.concatenate([buffer.draw_uniform(KEY, 200), likely])
        return buffer.storage, buffer.at(index), buffer.held

    for t, step in enumerate(steps):
        storage, drawn, held = add(storage, step, t)
        np.testing.assert_array_equal(drawn.obs, every.obs[drawn.action])
        np.testing.assert_array_equal(drawn.next_obs, every.next_obs[drawn.action])
    assert 10 < held < 45
    assert set(drawn.action[:200].tolist()) == set(range(240 - held, 240))


class Noise(rl.Task):
    """Random pictures, and episodes that end at random."""

    action_space = rl.Discrete(2)
    max_steps_in_episode = 6

    def reset(self, key):
        return (), jax.random.bits(key, (64, 64, 1), jnp.uint8)

    def step(self, state, action, key):
        obs = self.reset(key)[1]
        return (), rl.TimeStep(obs, 1.0 * action, obs[0, 0, 0] < 40)


SMALL = rl.DQN(
    network="small",
    hidden=(4,),
    num_envs=2,
    batch_size=4,
    buffer_size=24,
    warmup_steps=8,
    updates_per_step=1,
    n_steps=2,
)


def test_training_is_unchanged_and_resumes(tmp_path):
    task = rl.StackObservations(Noise(), 2)
    plain = quiet(SMALL.replace(store_frames_once=False), task, 80, eval_episodes=0)
    interrupted(SMALL, task, 80, eval_episodes=0, directory=tmp_path)
    shared = quiet(SMALL, task, 80, eval_episodes=0, directory=tmp_path)
    assert shared.curves["replay_steps"].iloc[-1] == 24
    np.testing.assert_allclose(shared.curves["value_loss"], plain.curves["value_loss"], rtol=1e-5)


def test_gymnasiums_stack_counts_unless_a_wrapper_above_may_change_it():
    class Screen(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, (64, 64), np.uint8)
        action_space = gymnasium.spaces.Discrete(2)

    wrappers = gymnasium.wrappers

    def stacked():
        return wrappers.ClipReward(wrappers.FrameStackObservation(Screen(), 4), -1, 1)

    def flipped():
        return wrappers.TransformObservation(stacked(), np.flip, None)

    assert [frames.frame_stack(rl.make(x)).frames for x in (stacked, flipped)] == [4, 1]


def test_a_million_atari_steps_fit_in_seven_and_a_half_gigabytes():
    task = rl.make("atari/Pong-v5")
    agent = rl.preset("dqn", task, buffer_size=10**6, prioritized=True, n_steps=3)
    assert 7.056e9 < nbytes(state_shapes(agent, task).replay) <= 7.5e9
