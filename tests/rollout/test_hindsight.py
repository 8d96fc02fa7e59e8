"""Goals: relabelling against a plain Python model, the task BitFlip, and success rates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Counter, quiet
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_course as rl
from jaxrl_course.core.types import STEP_IN_EPISODE, Transition
from jaxrl_course.rollout import hindsight, replay

ENVS, ROWS = 2, 8


class Line(rl.Task):
    """Only its rules are used. Its goals are numbers."""

    max_steps_in_episode = 6

    def compute_reward(self, achieved_goal, desired_goal):
        return (achieved_goal == desired_goal) - 1.0


class EndingLine(Line):
    def compute_terminated(self, achieved_goal, desired_goal):
        return achieved_goal == desired_goal


@jax.jit
def filled(time, terminated, truncated, desired):
    """Env e reaches the goal 100 e + t + 1 on step t."""

    def row(t):
        def obs(t):
            return {"achieved_goal": 100.0 * jnp.arange(ENVS) + t, "desired_goal": desired[at]}

        at = t
        reward = Line().compute_reward(obs(t + 1)["achieved_goal"], desired[t])
        ends, info = (terminated[t], truncated[t]), {STEP_IN_EPISODE: time[t]}
        return Transition(obs(t), jnp.zeros(ENVS), reward, *ends, obs(t + 1), info=info)

    storage = replay.allocate(row(0), ENVS * ROWS)
    for t in range(len(time)):
        storage = replay.Replay.add(storage, row(t), t).storage
    return storage, row(len(time) - 1)


def buffer_of(ends, terminated=False, desired=-1.0):
    ends, time = np.array(ends), np.zeros(np.shape(ends), np.int32)
    for t in range(1, len(ends)):
        time[t] = np.where(ends[t - 1], 0, time[t - 1] + 1)
    desired = np.broadcast_to(np.float32(desired), ends.shape)
    storage, last = filled(time, ends & terminated, ends & (not terminated), desired)
    return replay.Replay.add(storage, last, len(ends) - 1)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=11, max_size=11), st.booleans())
def test_the_rest_of_an_episode_is_found_across_the_seam_and_never_past_the_cursor(ends, full):
    ends = ends if full else ends[:5]
    held = range(max(0, len(ends) - ROWS), len(ends))
    pairs = [(t, env) for t in held for env in range(ENVS)]
    index = jnp.array([t % ROWS * ENVS + env for t, env in pairs])
    last = [next((u for u in held if u >= t and ends[u][env]), held[-1]) for t, env in pairs]
    right = [u - t for u, (t, _) in zip(last, pairs, strict=True)]
    assert hindsight.steps_left(buffer_of(ends), index, 100).tolist() == right


def relabelled(task, buffer, row, n_steps=1, draws=4000):
    index = jnp.full(draws, row * ENVS)
    steps, stop = buffer.window(index, n_steps)
    steps = hindsight.relabel(task, buffer, index, steps, KEY, 4)
    return replay.fold(steps, stop | steps.done, 0.5)


def outcomes(batch):
    columns = batch.obs["desired_goal"], batch.reward, batch.discount
    return {tuple(row) for row in np.stack(columns, 1).tolist()}


FOUR_STEPS = [(t == 3, False) for t in range(6)]


def test_four_goals_in_five_are_drawn_evenly_from_later_in_the_episode():
    batch = relabelled(Line(), buffer_of(FOUR_STEPS), 1)
    goals, counts = np.unique(batch.obs["desired_goal"], return_counts=True)
    assert goals.tolist() == [-1, 2, 3, 4]
    np.testing.assert_allclose(counts / 4000, [0.2, *[0.8 / 3] * 3], atol=0.025)
    np.testing.assert_array_equal(batch.obs["desired_goal"], batch.next_obs["desired_goal"])
    assert outcomes(batch) == {(-1, -1, 0.5), (2, 0, 0.5), (3, -1, 0.5), (4, -1, 0.5)}


def test_a_window_stops_where_its_new_goal_terminates():
    batch = relabelled(EndingLine(), buffer_of(FOUR_STEPS), 1, n_steps=3)
    assert outcomes(batch) == {(-1, -1.75, 0.125), (2, 0, 0), (3, -1, 0), (4, -1.5, 0)}


@pytest.mark.parametrize("task", [Line(), EndingLine()], ids=["unsaid", "said"])
@pytest.mark.parametrize(("desired", "discount"), [(4.0, 0.25), (-1.0, 0.0)], ids=["won", "fell"])
def test_only_an_end_that_was_not_for_the_real_goal_survives(task, desired, discount):
    buffer, index = buffer_of(FOUR_STEPS, True, desired), jnp.array([2 * ENVS])
    steps, _ = buffer.window(index, 2)
    goal, chosen = jnp.full((2, 1), 9.0), jnp.ones((2, 1), bool)
    reward, ends = hindsight._outcomes(task, steps, goal, chosen)
    batch = replay.fold(steps._replace(reward=reward, terminated=ends), steps.done, 0.5)
    assert (batch.reward.item(), batch.discount.item()) == (-1.5, discount)


def test_bit_flip_follows_the_convention():
    task = rl.make("BitFlip-v0", bits=3)
    assert (task.max_steps_in_episode, task.replace(bits=5).max_steps_in_episode) == (3, 5)
    assert task.replace(max_steps_in_episode=9).replace(bits=5).max_steps_in_episode == 9
    assert task.compute_reward([[0, 1, 1], [1, 1, 1]], [0, 1, 1]).tolist() == [0, -1]
    _, obs = jax.vmap(task.reset)(jax.random.split(KEY, 200))
    assert (obs["achieved_goal"] != obs["desired_goal"]).any(1).all()
    _, step = task.step((jnp.array([0.0, 0, 1]), jnp.array([0.0, 1, 1])), 1, KEY)
    assert (step.reward, step.terminated, step.info["is_success"]) == (0, True, True)


@pytest.mark.trains
def test_dqn_flips_fifteen_bits_only_with_hindsight():
    result = quiet("dqn", "BitFlip-v0", seeds=[1000, 1001], sweep={"hindsight": [0, 4]})
    rates = result.runs["success_rate"]
    assert rates[:2].max() <= 0.02
    assert rates[2:].min() >= 0.95


class Reach(rl.Task):
    """A point must stop near a goal that is always the same, and too far to find by chance."""

    max_steps_in_episode = 20
    action_space = rl.Box(-1.0, 1.0, (2,))

    def show(self, place):
        return {"observation": place, "achieved_goal": place, "desired_goal": jnp.full(2, 0.8)}

    def reset(self, key):
        return jnp.zeros(2), self.show(jnp.zeros(2))

    def step(self, place, action, key):
        place = jnp.clip(place + 0.1 * action, -1, 1)
        reward = self.compute_reward(place, jnp.full(2, 0.8))
        return place, rl.TimeStep(self.show(place), reward, info={"is_success": reward == 0})

    def compute_reward(self, achieved_goal, desired_goal):
        return (jnp.linalg.norm(achieved_goal - desired_goal) < 0.1) - 1.0


@pytest.mark.slow
@pytest.mark.parametrize("agent", [rl.SAC, rl.TD3])
def test_actor_critics_reach_a_fixed_goal_only_with_hindsight(agent):
    result = quiet(agent(gamma=0.95), Reach(), 20_000, 4, sweep={"hindsight": [0, 4]})
    rates = result.runs["success_rate"]
    assert rates[4:].mean() >= 0.75 > 0.25 >= rates[:4].mean()


def test_hindsight_names_what_a_task_lacks():
    class Unpaid(Reach):
        compute_reward = rl.Task.compute_reward

        def step(self, place, action, key):
            return Reach().step(place, action, key)

    with pytest.raises(ValueError, match="entries achieved_goal and desired_goal"):
        quiet(rl.DQN(hindsight=4), Counter(), 1)
    with pytest.raises(ValueError, match=r"compute_reward.*which Unpaid lacks"):
        quiet(rl.SAC(hindsight=4), Unpaid(), 1)
    with pytest.raises(ValueError, match="excludes hindsight"):
        rl.DQN(hindsight=4, n_steps=2, retrace_lambda=0.9)


@pytest.mark.parametrize(
    ("name", "steps", "rate"),
    [
        ("success", (2, 3), 1),
        ("success", (), 0),
        ("is_success", (2, 3), 0),
        ("is_success", (3, 4), 1),
    ],
)
def test_success_counts_on_any_step_and_is_success_on_the_last(name, steps, rate):
    class Reports(Counter):
        def step(self, time, action, key):
            time, step = super().step(time, action, key)
            return time, step._replace(info={name: jnp.isin(time, jnp.array(steps))})

    agent = rl.A2C(hidden=(), num_envs=2, rollout_length=4)
    result = quiet(agent, Reports(max_steps_in_episode=4), 32, eval_episodes=2)
    assert result.runs[["success_rate", name]].to_numpy().tolist() == [[rate, len(steps)]]
    assert set(result.curves["success_rate"].dropna()) == {rate}


def gymnasium_bits(reports=True):
    gymnasium = pytest.importorskip("gymnasium")

    class Bits(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(8)
        names = "observation", "achieved_goal", "desired_goal"
        observation_space = gymnasium.spaces.Dict(
            dict.fromkeys(names, gymnasium.spaces.Box(0, 1, (8,)))
        )

        def show(self):
            return dict(zip(self.names, (self.bits, self.bits, self.goal), strict=True))

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.bits, self.goal = self.np_random.integers(2, size=(2, 8)).astype(np.float32)
            return self.show(), {}

        def step(self, action):
            self.bits[action] = 1 - self.bits[action]
            reward = self.compute_reward(self.bits, self.goal, {})
            info = {"is_success": True} if reports and reward == 0 else {}  # silent until it wins
            return self.show(), reward, reward == 0, False, info

        def compute_reward(self, achieved_goal, desired_goal, info):
            return (achieved_goal == desired_goal).all(-1) - 1.0

    return rl.make(lambda: Bits(), max_steps_in_episode=8)


def test_a_gymnasium_environment_is_asked_for_its_rewards():
    task = gymnasium_bits(reports=False)
    assert task.compute_reward(np.eye(8)[:2], np.eye(8)[1]).tolist() == [-1, 0]
    agent = rl.DQN(hindsight=4, hidden=(), warmup_steps=8, batch_size=4)
    result = quiet(agent, task, 160, eval_episodes=2)
    tables = result.runs, result.curves, result.evaluate(2), rl.evaluate(result.policy(), task, 2)
    assert not any("success_rate" in table for table in tables)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_hindsight_solves_a_gymnasium_environment(workers):
    task = gymnasium_bits().replace(workers=workers)
    result = quiet(rl.DQN(hindsight=4, updates_per_step=1), task, 20_000)
    assert result.runs["success_rate"].item() >= 0.9
    assert result.curves["success_rate"].min() < 0.5
