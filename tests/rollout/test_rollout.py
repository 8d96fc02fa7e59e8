import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Counter, random_policy
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_course as rl
from jaxrl_course.bench.straggler import Countdown
from jaxrl_course.core.types import Transition
from jaxrl_course.rollout import replay


def stream(task, length, envs=1, key=KEY):
    return rl.collect(
        task, random_policy(task), key, "stream", num_envs=envs, rollout_length=length, record=True
    )


def test_a_time_limit_truncates_and_shows_the_true_last_observation():
    steps = stream(Counter(max_steps_in_episode=3), 4).steps
    assert steps.truncated.ravel().tolist() == [False, False, True, False]
    assert not steps.terminated.any()
    assert steps.obs.ravel().tolist() == [0, 1, 2, 0]
    assert steps.next_obs.ravel().tolist() == [1, 2, 3, 1]


def test_termination_wins_over_the_time_limit():
    steps = stream(Counter(ends_at=3, max_steps_in_episode=3), 3).steps
    assert (steps.terminated[2, 0], steps.truncated[2, 0]) == (True, False)


def test_every_episode_of_a_env_has_its_own_start():
    steps = stream(rl.make("CartPole-v1", max_steps_in_episode=1), 100).steps
    assert len(np.unique(steps.obs[:, 0], axis=0)) == 100


def test_envs_and_seeds_have_their_own_noise():
    first, second = (stream(Counter(), 64, 2, jax.random.key(seed)).steps.action for seed in (0, 1))
    assert len({tuple(x.tolist()) for x in (*first.T, *second.T)}) == 4


def test_evaluation_does_not_favour_short_episodes():
    task = Countdown(lengths=np.array([1, 100]))
    lengths = rl.evaluate(random_policy(task), task, 4000)["episode_length"]
    assert set(lengths) == {1, 100}
    assert lengths.mean() == pytest.approx(50.5, abs=3 * 49.5 / 4000**0.5)


@given(
    st.lists(st.integers(1, 30), min_size=6, max_size=6),
    st.sampled_from([1, 4, 32]),
    st.integers(0, 99),
)
def test_barrier_and_refill_play_the_same_episodes_and_count_as_the_model_does(table, envs, seed):
    task, found = Countdown(lengths=np.array(table), max_steps_in_episode=25), {}
    for mode in ("barrier", "refill"):
        found[mode] = rl.collect(
            task,
            random_policy(task),
            jax.random.key(seed),
            mode,
            num_envs=envs,
            episodes=22,
            record=True,
        )
        lengths = np.asarray(found[mode].totals["episode_length"])
        model = rl.stragglers.schedule(lengths, min(envs, 22), mode)
        assert found[mode].utilization == pytest.approx(model.utilization)
        assert found[mode].executed.max() == model.makespan
    for a, b in zip(*(jax.tree.leaves(x[:2]) for x in found.values()), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_stream_is_never_idle():
    found = stream(Counter(ends_at=3), 10, 4)
    assert (found.useful.sum(), found.executed.sum(), found.totals["episode_return"]) == (40, 40, 3)


def fill(capacity, envs, rows, done=lambda number: number < 0):
    """Step number k, from 1, has observation k, reward k and next observation k + 0.5."""

    def row(i):
        k = jnp.arange(envs) + 1.0 + i * envs
        return Transition(k, k.astype(int), k, k < 0, done(k), k + 0.5)

    storage = replay.allocate(row(0), capacity)
    for i in range(rows):
        buffer = replay.Replay.add(storage, row(i), jnp.array(i))
        storage = buffer.storage
    return buffer


@pytest.mark.parametrize(
    ("capacity", "rows", "held"),
    [(8, 3, range(5, 13)), (10, 3, range(1, 13)), (10, 4, range(5, 17)), (40, 1, range(1, 5))],
)
def test_replay_wraps_and_never_draws_an_unwritten_row(capacity, rows, held):
    buffer = fill(capacity, 4, rows)
    assert set(buffer.at(buffer.draw_uniform(KEY, 500)).obs.tolist()) == set(held)


def test_a_rounded_capacity_says_so():
    with pytest.warns(UserWarning, match="buffer_size is rounded up to 12"):
        rl.DQN(num_envs=4, buffer_size=10, batch_size=4).check(Counter())


def test_windows_cross_no_cursor_env_or_episode_end():
    buffer = fill(15, 3, 8, done=lambda k: k % 5 == 0)
    batch = replay.fold(*buffer.window(jnp.arange(15), 3), 0.5)
    assert sorted(batch.obs.tolist()) == list(range(10, 25))
    for first, reward, discount, following in zip(
        batch.obs.tolist(), batch.reward, batch.discount, batch.next_obs, strict=True
    ):
        window = [first]
        while len(window) < 3 and window[-1] % 5 and window[-1] + 3 <= 24:
            window.append(window[-1] + 3)
        assert reward == sum(0.5**i * k for i, k in enumerate(window))
        assert (discount, following) == (0.5 ** len(window), window[-1] + 0.5)


def test_importance_weights_undo_priorities():
    example = Transition(*[jnp.zeros(2)] * 6)
    priorities = replay.allocate(example, 4, prioritized=True).priorities
    priorities = replay.reprioritize(priorities, jnp.arange(2), jnp.array([1.0, -9.0]), 0.5)
    index, weight = replay.draw_prioritized(priorities, KEY, 20_000, 1.0)
    assert index.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(weight, np.where(index == 1, 1 / 3, 1), rtol=1e-4)
