"""Users' gymnax environments and wrappers, in the old style and the new."""

import functools

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import (
    FlattenObservationWrapper,
    GymnaxWrapper,
    LogWrapper,
    StickyActionWrapper,
)
from helpers import KEY, quiet, random_policy

import jaxrl_course as rl


@struct.dataclass
class Params:
    max_steps_in_episode: int = 3
    ends_at: int = 99
    pace: float = 1.0


class Old(environment.Environment):
    """As written for gymnax 0.0.9: `done` holds the time limit. It pays 1, and shows the time."""

    default_params = Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        done = (time >= params.max_steps_in_episode) | (time >= params.ends_at)
        return jnp.full(1, params.pace * time), environment.EnvState(time), 1.0, done, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 9, (1,))


class OwnReset(Old):
    """With the five-value `step` of gymnax 0.0.9."""

    def step(self, key, state, action, params):
        *after, reward, done, info = self.step_env(key, state, action, params)
        fresh = list(self.reset_env(key, params))
        return *jax.tree.map(functools.partial(jnp.where, done), fresh, after), reward, done, info


class Five(GymnaxWrapper):
    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params=None):
        obs, state, reward, done, _ = self._env.step(key, state, action, params)
        return obs, state, reward, done, {}


class Scale(GymnaxWrapper):
    """It leaves `info` alone."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 100 * obs, state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return 100 * obs, *rest


class Restarts(GymnaxWrapper):
    """Resets the episode itself when it ends."""

    def step(self, key, state, action, params=None):
        *after, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        fresh, choose = (
            list(self._env.reset(key, params)),
            functools.partial(jnp.where, terminated | truncated),
        )
        return *jax.tree.map(choose, fresh, after), reward, terminated, truncated, info


STYLES = {
    "old": (Old, 1),
    "five values": (lambda: Five(Old()), 1),
    "gymnax's adapter": (lambda: Five(LegacyStepAPIWrapper(Old())), 1),
    "scaled": (lambda: Scale(Old()), 100),
    "mixed": (lambda: LogWrapper(Five(Scale(FlattenObservationWrapper(Old())))), 100),
    "restarts": (lambda: Restarts(Old()), 1),
    "own reset": (lambda: Scale(OwnReset()), 100),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_limit_truncates_and_every_observation_is_wrapped(style):
    build, scale = STYLES[style]
    task = rl.make(build())

    def play(**settings):
        sizes = {"num_envs": 1, "rollout_length": 4, "record": True}
        found = rl.collect(task.replace(**settings), random_policy(task), KEY, "stream", **sizes)
        return jax.tree.map(lambda x: x.ravel().tolist(), jax.device_get(found.steps))

    steps = play()
    assert (steps.truncated, any(steps.terminated)) == ([0, 0, 1, 0], False)
    assert steps.obs == [0, scale, 2 * scale, 0]
    assert steps.next_obs == [scale, 2 * scale, 3 * scale, scale]
    steps = play(ends_at=3)  # A true end on the last allowed step is still an end.
    assert (steps.terminated, any(steps.truncated)) == ([0, 0, 1, 0], False)
    if style != "own reset":  # That one never shows its last observation.
        assert steps.next_obs[2] == 3 * scale


def test_dqn_bootstraps_through_a_limit_inside_done():
    task = rl.make(Old(), max_steps_in_episode=5, pace=0.0)
    plain = {"normalize_rewards": False, "normalize_observations": False, "warmup_steps": 64}
    agent = rl.DQN(
        gamma=0.9, hidden=(), learning_rate=0.1, target_period=32, batch_size=16, **plain
    )
    values, _ = quiet(agent, task, 4000, eval_episodes=0).policy().outputs(np.zeros(1))
    np.testing.assert_allclose(values, 10, atol=0.1)


def test_a_wrapped_environment_draws_what_gymnax_draws():
    env = StickyActionWrapper(gymnax.make("FrozenLake-misc")[0], 0.5)
    task, keys = rl.make(env), jax.random.split(KEY, 32)
    state, _ = task.reset(KEY)
    ours = jax.jit(jax.vmap(lambda key: task.step(state, 1, key)[1].obs))(keys)
    theirs = jax.jit(jax.vmap(lambda key: env.step(key, state, 1)[-1]["final_observation"]))(keys)
    np.testing.assert_array_equal(ours, theirs)
    assert len(set(ours.tolist())) > 1


def test_wrapped_environments_are_told_apart(tmp_path):
    def run(id, stickiness=0.0, **options):
        env = StickyActionWrapper(gymnax.make(id, **options)[0], stickiness)
        return quiet(rl.UCB(), LogWrapper(env), 1, directory=tmp_path, eval_episodes=0)

    assert run("Catch-bsuite").finished
    assert run("Catch-bsuite").task().name == "Catch-bsuite"
    for arguments, options, message in (
        (["Breakout-MinAtar"], {}, "over Catch in the folder and .* over MinBreakout here"),
        (["Catch-bsuite"], {"rows": 4}, "rows is 10 in the folder and 4 here"),
        (["Catch-bsuite", 0.5], {}, "sticky_action_prob is 0.0 in the folder"),
    ):
        with pytest.raises(ValueError, match=message):
            run(*arguments, **options)


def test_a_gymnax_object_gets_the_preset_of_its_id():
    assert (
        rl.preset("ppo", gymnax.make("CartPole-v1")) == rl.preset("ppo", "CartPole-v1") != rl.PPO()
    )


def declaring(**declared):
    return type("Declares", (Old,), {k: lambda *_, x=x: x for k, x in declared.items()})()


def test_spaces_are_honoured_or_refused_by_name():
    shifted, bits = gymnasium.spaces.Discrete(3, start=-1), gymnasium.spaces.MultiBinary(3)
    for declared, message in (
        ({"action_space": shifted}, "start=-1"),
        ({"observation_space": shifted}, "start=-1"),
        ({"action_space": gymnasium.spaces.MultiDiscrete([2, 3], start=[0, 1])}, "start at 0"),
    ):
        with pytest.raises(ValueError, match=message):
            rl.make(declaring(**declared))
    assert rl.make(declaring(observation_space=bits)).observation_space == rl.Box(0, 1, (3,))
    joint = gymnasium.spaces.Dict(a=gymnasium.spaces.MultiDiscrete([2, 3]))
    assert rl.make(declaring(action_space=joint)).action_space == {"a": rl.MultiDiscrete([2, 3])}
    assert rl.make(declaring(action_space=bits)).action_space == rl.MultiDiscrete([2, 2, 2])
    whole = rl.make(declaring(action_space=spaces.Box(0, 5, (1,), jnp.int32))).action_space
    assert whole.from_unit(jnp.array([[-2.0], [-0.5], [0.3], [1.0]])).tolist() == [
        [0],
        [1],
        [3],
        [5],
    ]


def test_spaces_follow_the_parameters():
    task = rl.make("MountainCar-v0")
    assert task.replace(max_speed=0.2).observation_space.high[1] == pytest.approx(0.2)
    stacked = rl.StackObservations(task, 1)
    assert stacked.replace(max_speed=0.2).observation_space.high[1] == pytest.approx(0.2)
    assert stacked.replace(task=rl.make("GridWorld-v0")).max_steps_in_episode == 60
    assert rl.Randomize(task, {"max_speed": (0.05, 0.2)}).ranges == {"max_speed": (0.05, 0.2)}


def test_a_constructor_takes_lists():
    task = rl.make("FrozenLake-misc", desc=["SF", "FG"], reward_schedule=np.arange(3.0))
    assert task.observation_space == rl.Discrete(4)
    with pytest.raises(ValueError, match="FrozenLake-misc does not take"):
        rl.make("FrozenLake-misc", desc=["SS"])


def test_a_time_limit_in_the_code_is_named():
    class Fixed(Old):
        default_params = Params(max_steps_in_episode=50)

        def step_env(self, key, state, action, params):
            obs, state, reward, _, info = super().step_env(key, state, action, params)
            return obs, state, reward, state.time >= 7, info

    with pytest.raises(ValueError, match="every random episode terminates at step 7"):
        rl.check_task(Fixed())
    rl.check_task(Old())
