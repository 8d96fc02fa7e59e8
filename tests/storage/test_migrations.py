"""Stored runs outlive changes to the inside of `State`, and never load into the wrong code."""

import json
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, Counter, assert_identical, interrupted, quiet, random_policy

import jaxrl_course as rl
from jaxrl_course.compiled import loop
from jaxrl_course.storage import migrations

FIXTURES = ROOT / "tests" / "fixtures"
EXPECTED = json.loads((FIXTURES / "format-1.json").read_text())


def change_dqn(monkeypatch, change):
    """Stand in for a later version, whose DQN has another layout."""
    init = rl.DQN.init
    monkeypatch.setattr(rl.DQN, "init", lambda *args: change(init(*args)))
    initial_state = loop.initial_state  # JAX remembers the shapes that a function gave.
    monkeypatch.setattr(loop, "initial_state", lambda *args: initial_state(*args))


def test_a_policy_loads_from_its_parameters_and_normaliser_alone(monkeypatch):
    change_dqn(monkeypatch, lambda x: x._replace(extra=x.extra | {"new": 0}, target=None))
    result = rl.load(FIXTURES / "format-1-run")
    outputs, _ = result.policy(0).outputs(np.array([0.25, 0.5]))
    np.testing.assert_allclose(outputs, EXPECTED["outputs"], atol=1e-5)
    np.testing.assert_allclose(result.evaluate(4)["episode_return"], EXPECTED["returns"], atol=1e-5)
    with pytest.raises(ValueError, match="does not fit"):
        result.state(0)


def test_old_leaf_paths_and_class_names_go_through_the_table(monkeypatch, tmp_path):
    right = rl.load(FIXTURES / "format-1-run").state(1)
    folder = shutil.copytree(FIXTURES / "format-1-run", tmp_path / "run")
    text = (folder / "manifest.json").read_text()
    (folder / "manifest.json").write_text(text.replace('"DQN"', '"Q"').replace("GridWorld", "Maze"))
    leaves = {
        ("OnlineAgent", "state.extra"): "state.extra.inner",
        ("PPO", "state.params"): "state.elsewhere",
    }
    row = migrations.Migration({"Q": "DQN", "Maze": "GridWorld"}, leaves)
    monkeypatch.setitem(migrations.MIGRATIONS, 1, row)
    change_dqn(monkeypatch, lambda state: state._replace(extra={"inner": state.extra}))
    moved = rl.load(folder).state(1).extra["inner"]
    np.testing.assert_array_equal(moved["noise"], right.extra["noise"])

    logs = rl.Dataset.load(FIXTURES / "format-1-dataset.npz")
    again = rl.replay_records(logs.replace(notes=logs.notes.replace("GridWorld", "Maze")))
    np.testing.assert_allclose(again.returns, EXPECTED["dataset_returns"], atol=1e-5)


def test_a_checkpoint_is_migrated_once(monkeypatch, tmp_path):
    result = quiet(rl.QLearning(), "GridWorld-v0", 5, directory=tmp_path, eval_episodes=0)
    spoil = migrations.Migration(leaves={("Agent", "state.params"): "state.elsewhere"})
    monkeypatch.setitem(migrations.MIGRATIONS, 1, spoil)
    np.testing.assert_array_equal(rl.load(tmp_path).state().params, result.state().params)


def test_an_agent_of_your_own_may_act_from_any_field(tmp_path):
    class Holder(rl.Agent):
        def steps_per_iteration(self, task):
            return 1

        def init(self, task, key):
            return rl.State(None, extra=jnp.zeros(2))

        def step(self, task, state, key, clock):
            return state._replace(extra=jnp.arange(2.0)), {"loss": 0.0}

        def policy(self, task, state):
            policy = random_policy(task)
            return policy.replace(network=policy.network.replace(scores=state.extra))

    quiet(Holder(), Counter(), 1, directory=tmp_path, eval_episodes=0)
    assert rl.load(tmp_path, agent=Holder(), task=Counter()).policy().act([0.0]) == 1


def test_saved_arrays_that_the_network_would_ignore_are_refused(tmp_path):
    def network(layers):
        class Own(nn.Module):
            @nn.compact
            def __call__(self, obs):
                x = obs["prefix"]
                for _ in range(layers):
                    x = nn.Dense(2)(x)
                return x

        return Own()

    def run(layers):
        agent = rl.DPO(network=network(layers), pairs=4, batch_size=2)
        return quiet(agent, "Tokens-v0", 1, directory=tmp_path, eval_episodes=0)

    run(2)
    with pytest.raises(ValueError, match=r"network has changed, in Own\.__call__"):
        run(1)
    with pytest.raises(ValueError, match=r"also holds params\.torso\.Dense_1"):
        rl.load(tmp_path, network=network(1), allow_changed_code=True)


def test_a_folder_resumes_from_its_own_settings_and_refuses_others(tmp_path):
    def train(**settings):
        agent = rl.preset("dqn", "CartPole-v1", hidden=(4,), **settings)
        return quiet(agent, "CartPole-v1", 16, directory=tmp_path, eval_episodes=0)

    first = train(n_steps=4, learning_rate=1e-3)
    with pytest.raises(ValueError, match=r"n_steps is 4 in the folder and 8 here.*rl\.resume"):
        train()
    assert rl.resume(tmp_path, progress=False).agent() == first.agent()


def test_a_subclass_opens_a_folder_from_before_its_base_had_a_setting(tmp_path):
    class Mine(rl.PPO):
        pass

    agent = Mine(hidden=(), num_envs=2, rollout_length=2, optimizer=optax.adam)
    quiet(agent, "GridWorld-v0", 1, directory=tmp_path, eval_episodes=0)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    released = (FIXTURES / "public-baab95c.txt").read_text().split("agent ppo:")[1].split("\n")[0]
    settings = {name: manifest["agent"]["settings"][name] for name in released.split()}
    own = {"user_class": "adam", "settings": {}}  # how format 1 stored a user's field of this name
    manifest["agent"]["settings"] = settings | {"optimizer": own}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert rl.load(tmp_path, agent=agent).finished
    with pytest.raises(ValueError, match="shared_torso is False in the folder and True here"):
        rl.load(tmp_path, agent=agent.replace(shared_torso=True))


def test_the_call_that_made_a_released_folder_keeps_its_former_defaults(tmp_path):
    def train(**settings):
        agent = rl.A2C(hidden=(4,), num_envs=2, **settings)
        return quiet(agent, "GridWorld-v0", 64, directory=tmp_path, eval_episodes=0)

    former = {"learning_rate": 3e-3, "entropy_coef": 0.01, "trace_lambda": 0.95}
    first = train(**former, layer_norm=False, stagger_episodes=False)
    with pytest.raises(ValueError, match="holds a different experiment"):
        train()  # In today's format, those settings were a choice.
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for name in ("layer_norm", "flatten_images", "initial_std", "critic_network", "bonus_coef"):
        del manifest["agent"]["settings"][name]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.warns(UserWarning, match=r"earlier release, and keeps .*layer_norm=False"):
        assert_identical(train(), first)
    assert rl.load(tmp_path).agent() == first.agent()


def test_a_batch_that_sweeps_a_field_that_has_become_static_is_split(tmp_path):
    def task(kind):
        return type("Ends", (Counter,), {"__annotations__": {"ends_at": kind}, "ends_at": 3})()

    run = {"steps": 40, "sweep": {"ends_at": [2, 3]}, "eval_episodes": 1}
    interrupted(rl.UCB(), task(object), **run, directory=tmp_path)
    static = task(int)
    with pytest.warns(UserWarning, match="begins again"):
        result = rl.resume(tmp_path, task=static, progress=False)
    assert result.returns.tolist() == [2, 3]
    assert_identical(rl.load(tmp_path, task=static), quiet(rl.UCB(), static, **run))
