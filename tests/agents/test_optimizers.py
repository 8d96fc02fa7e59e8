"""`optimizer=`: what each form does to one step, and in sweeps, folders and resumes."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, Probes, assert_identical, interrupted, probes_for, quiet, random_policy

import jaxrl_course as rl
from jaxrl_course.agents.optimizers import optax_optimizers
from jaxrl_course.catalog import registry
from jaxrl_course.storage.describe import describe, differences

SMALL = {"hidden": (4,), "num_envs": 2, "rollout_length": 4, "epochs": 1, "minibatches": 2}
QUICK = {"eval_episodes": 0}


def stepped(agent, iteration=0):
    """The change in one step from 1, down a slope of (3, 4) in the actor and 12 in the critic."""

    def loss(params):
        return params["actor"] @ jnp.array([3.0, 4]) + 12 * params["critic"], None

    params = {"actor": jnp.ones(2), "critic": jnp.ones(())}
    after = agent.descend(loss, params, agent.optimizer_state(params), rl.Clock(iteration, 4))[0]
    return np.append(after["actor"], after["critic"]) - 1


@pytest.mark.parametrize(
    ("settings", "iteration", "right"),
    [
        ({"optimizer": optax.sgd, "max_grad_norm": None}, 0, [-0.3, -0.4, -1.2]),
        ({"optimizer": "sgd", "max_grad_norm": None}, 2, [-0.15, -0.2, -0.6]),
        ({"optimizer": optax.inject_hyperparams(optax.sgd)}, 2, [-0.015, -0.02, -0.06]),
        ({"optimizer": optax.sgd}, 0, [-0.03, -0.04, -0.12]),
        ({"optimizer": optax.sgd, "clip_separately": True}, 0, [-0.078, -0.104, -0.13]),
        ({"optimizer": functools.partial(optax.adamw, weight_decay=0.5)}, 0, [-0.15] * 3),
        ({"optimizer": optax.sgd(0.01)}, 2, [-0.03, -0.04, -0.12]),  # no clipping or annealing
        ({"optimizer": optax.MultiSteps(optax.sgd(1.0), 2)}, 0, [0, 0, 0]),
        ({"optimizer": optax.polyak_sgd(f_min=2.1)}, 0, [-0.3, -0.4, -1.2]),  # (19 - 2.1) / 13^2
    ],
)
def test_one_step_by_hand(settings, iteration, right):
    agent = rl.PPO(learning_rate=0.1, max_grad_norm=1.3).replace(**settings)
    np.testing.assert_allclose(stepped(agent, iteration), right, atol=1e-5)


NEURAL = {
    cls: name
    for name in registry.AGENTS
    if "hidden" in (cls := registry.agent_class(name)).fields()
}


@pytest.mark.parametrize("name", NEURAL.values())
def test_every_neural_agent_steps_with_the_optimizer_that_it_is_given(name):
    counts = optax.GradientTransformation(
        lambda params: jnp.zeros(()),
        lambda gradient, count, _: (optax.tree.zeros_like(gradient), count + 1),
    )
    agent = rl.preset(name, optimizer=counts, hidden=())
    task = rl.make("Tokens-v0") if name == "dpo" else probes_for(agent, continuous=name == "ddpg")
    small = {"warmup_steps": 0, "buffer_size": 128, "pairs": 8, "distribution": None}
    small["weight_decay"] = None
    if "dataset" in agent.settings():
        small["dataset"] = rl.record(random_policy(task), task, 4)
    agent = agent.replace(**{k: x for k, x in small.items() if k in agent.settings()})

    @jax.jit
    def before_and_after():
        state = agent.init(task, KEY)
        return state, agent.step(task, state, KEY, rl.Clock(jnp.int32(0), jnp.int32(9)))[0]

    before, after = before_and_after()
    assert min(jax.tree.leaves(after.optimizer)) >= 1
    part = (lambda x: x["critic"]) if name == "trpo" else (lambda x: x)
    jax.tree.map(np.testing.assert_array_equal, part(before.params), part(after.params))


def test_a_function_of_the_learning_rate_is_swept_in_one_program_and_stored_by_name(tmp_path):
    decayed = functools.partial(optax.adamw, weight_decay=0.1)
    sweep = {"optimizer": [decayed, optax.sgd], "learning_rate": [0.01, 0.02]}
    run = (rl.PPO(**SMALL), "GridWorld-v0", 64)
    interrupted(*run, sweep=sweep, directory=tmp_path, **QUICK)
    assert json.loads((tmp_path / "manifest.json").read_text())["waves"] == [[0, 1], [2, 3]]
    resumed = rl.resume(tmp_path, progress=False)
    assert_identical(resumed, quiet(*run, sweep=sweep, **QUICK))
    assert resumed.runs["optimizer"].tolist() == ["adamw(weight_decay=0.1)"] * 2 + ["sgd"] * 2


def scheduled(steps=16):
    noise = optax.add_noise(0.01, 0.5, key=0)  # Its state holds a random key.
    return optax.chain(noise, optax.adamw(optax.cosine_decay_schedule(0.01, steps)))


def test_a_users_own_optimizer_is_needed_to_resume_and_not_to_act(tmp_path):
    run = (rl.PPO(**SMALL, optimizer=scheduled()), "GridWorld-v0", 64)
    interrupted(*run, directory=tmp_path, **QUICK)
    with pytest.raises(ValueError, match=r"your own optimizer.*optimizer=\.\.\."):
        rl.resume(tmp_path)
    with pytest.raises(ValueError, match=r"decay_steps is 16\S* in the folder and 17\S* here"):
        rl.resume(tmp_path, optimizer=scheduled(17))
    with pytest.raises(ValueError, match="different experiment"):
        quiet(run[0].replace(optimizer=optax.adam(0.01)), *run[1:], directory=tmp_path, **QUICK)
    unbroken = quiet(*run, **QUICK)
    assert_identical(rl.resume(tmp_path, optimizer=scheduled(), progress=False), unbroken)
    assert "learning_rate" not in unbroken.curves

    loaded, obs = rl.load(tmp_path), np.zeros(2)
    assert loaded.state().optimizer is None
    np.testing.assert_array_equal(*(x.policy().outputs(obs)[0] for x in (loaded, unbroken)))


def test_finished_optimizers_are_swept_by_their_place(tmp_path):
    listed = [optax.sgd(0.0), optax.sgd(0.1)]
    agent = rl.DPO(hidden=(), pairs=8)
    result = quiet(agent, "Tokens-v0", 2, sweep={"optimizer": listed}, directory=tmp_path, **QUICK)
    assert [result.state(i).params["Dense_0"]["bias"].any() for i in (0, 1)] == [False, True]
    assert rl.load(tmp_path).runs["optimizer"].tolist() == ["own 1", "own 2"]
    assert rl.load(tmp_path, optimizer=listed).agent(1).optimizer is listed[1]


@pytest.mark.parametrize(
    ("optimizer", "sweep", "message"),
    [
        ("adamv", None, "Nearest: adam"),
        (0.01, None, "optimizer must be an Optax transformation"),
        (lambda rate: rate, None, "must return an Optax transformation"),
        (lambda: optax.adam(0.1), None, "optimizer failed"),
        (optax.adam(0.1), {"learning_rate": [0.1, 0.2]}, "learning_rate would change nothing"),
    ],
)
def test_a_mistake_is_named(optimizer, sweep, message):
    with pytest.raises(ValueError, match=message):
        quiet(rl.PPO(optimizer=optimizer), "GridWorld-v0", 1, sweep=sweep)


def test_a_manifest_can_name_only_optaxs_optimizers(jaxrl, tmp_path):
    flags = ("--optimizer", "sgd", "--steps", 1, "--hidden", "--eval-episodes", 0)
    assert jaxrl("train", "dpo", "Tokens-v0", *flags, "--out", tmp_path)[0] == 0
    file = tmp_path / "manifest.json"
    file.write_text(file.read_text().replace('"sgd"', '{"optax": "chain", "settings": {}}'))
    with pytest.raises(ValueError, match="Unknown optimizer 'chain'"):
        rl.load(tmp_path)


@pytest.mark.parametrize("wrap", [property, lambda method: method])
def test_a_subclass_keeps_its_own_method_named_optimizer(wrap):
    class Mine(rl.PPO):
        optimizer = wrap(lambda self: "mine")

    agent = Mine(learning_rate=0.1)
    assert (agent.optimizer if wrap is property else agent.optimizer()) == "mine"
    assert "optimizer" not in agent.settings()
    np.testing.assert_allclose(stepped(agent), [-0.1] * 3, atol=1e-5)


@pytest.mark.parametrize("agent", [rl.SAC(), rl.PPO(optimizer=optax.adam(0.1))])
def test_clipping_apart_is_refused_when_nothing_is_clipped(agent):
    with pytest.raises(ValueError, match="clip_separately would do nothing"):
        rl.run(agent.replace(clip_separately=True), Probes(), 1)


@pytest.mark.parametrize("name", ["learning_rate", "max_grad_norm"])
def test_a_setting_that_a_finished_optimizer_replaces_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} would do nothing"):
        rl.run(rl.PPO(optimizer=optax.adam(0.1), **{name: 0.3}), Probes(), 1)
    from_a_preset = rl.preset("ppo", "CartPole-v1", optimizer=optax.adam(0.1))
    jax.eval_shape(lambda key: rl.train(from_a_preset, "CartPole-v1", key, 1), jax.random.key(0))


def test_every_optimizer_is_told_from_itself_with_another_number():
    def stored(optimizer):
        return json.loads(json.dumps(describe(rl.BC(optimizer=optimizer), {})))

    makers = [x for name, x in optax_optimizers().items() if name != "noisy_sgd"]
    makers += [
        lambda x: optax.noisy_sgd(x, key=0),
        lambda x: optax.MultiSteps(optax.adam(x), 2),
        lambda x: optax.MultiSteps(optax.adam(0.1), int(10 * x)),
        lambda x: optax.partition({"actor": optax.sgd(x)}, {"actor": "actor"}),
        lambda x: optax.inject_hyperparams(optax.adam)(x),
        lambda x: optax.adam(optax.warmup_cosine_decay_schedule(0, x, 5, 10)),
    ]
    for make in makers:
        assert not any(differences(stored(make(0.1)), stored(make(0.1)))), make
        assert any(differences(stored(make(0.1)), stored(make(0.2)))), make
