"""Actions with several parts, and squashed ones, from the task to the dataset."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, quiet, random_policy

import jaxrl_course as rl
from jaxrl_course.catalog import registry

POLICY_GRADIENT = ["ppo", "a2c", "impala", "trpo", "reinforce", "grpo"]


class Dials(rl.Task):
    """Each dial pays 1 for its shown setting. A masked setting of the second would pay 100."""

    max_steps_in_episode = 1
    action_space = rl.MultiDiscrete([2, 3])
    observation_space = {"shown": rl.MultiDiscrete([2, 3]), "action_mask": rl.Box(0, 1, (5,))}

    def reset(self, key):
        shown = jax.random.randint(key, (2,), 0, jnp.array([2, 3]))
        return shown, {"shown": shown, "action_mask": jnp.arange(5) != 2 + (shown[1] + 1) % 3}

    def step(self, shown, action, key):
        illegal = action[1] == (shown[1] + 1) % 3
        reward = (action == shown).sum() + 100.0 * illegal
        return shown, rl.TimeStep(
            Dials.reset(self, key)[1], reward, True, info={"illegal": illegal}
        )


class Panel(Dials):
    """The dials, a switch that pays 1 when it is on, and a lever that is best at 5."""

    action_space = {
        "switch": rl.Discrete(2),
        "lever": rl.Box(2, 6, (1,)),
        "dials": Dials.action_space,
    }
    observation_space = Dials.observation_space | {"action_mask": {"dials": rl.Box(0, 1, (5,))}}

    def named(self, obs):
        return obs | {"action_mask": {"dials": obs["action_mask"]}}

    def reset(self, key):
        shown, obs = super().reset(key)
        return shown, self.named(obs)

    def step(self, shown, action, key):
        shown, step = super().step(shown, action["dials"], key)
        reward = step.reward + action["switch"] - (action["lever"][0] - 5) ** 2 / 4
        return shown, step._replace(obs=self.named(step.obs), reward=reward)


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("ppo", Dials(), {}),
        ("ppo", Panel(), {"squash_actions": True, "shared_torso": True}),
        ("trpo", Panel(), {}),
        *(
            pytest.param(x, task, {}, marks=pytest.mark.slow)
            for x in POLICY_GRADIENT
            for task in (Dials(), Panel())
        ),
    ],
)
def test_every_part_is_learned_and_no_masked_one_is_taken(name, task, settings):
    agent = rl.preset(name, hidden=(), learning_rate=0.05, **settings)
    result = quiet(agent, task, 40_000, seeds=[1000])
    assert result.curves["illegal"].max() == 0
    assert result.returns[0] == pytest.approx(2 if type(task) is Dials else 3, abs=0.05)
    obs = task.reset(KEY)[1]
    action = result.policy().act(jax.tree.map(np.ndarray.tolist, jax.device_get(obs)))
    assert jax.tree.map(np.shape, action) == jax.tree.map(lambda x: x.shape, task.action_space)


@pytest.mark.parametrize(("task", "word"), [(Dials(), "MultiDiscrete"), (Panel(), "dictionary")])
def test_the_other_agents_refuse_them_by_name(task, word):
    for name in registry.AGENTS.keys() - {"ippo", "mappo"}:
        agent = rl.preset(name)
        if name in POLICY_GRADIENT:
            agent.check(task)
            continue
        with pytest.raises(ValueError, match=f"{type(agent).__name__} needs .* has {word} actions"):
            quiet(agent, task, 1)


def test_joint_actions_are_checked_recorded_saved_and_replayed(tmp_path):
    class Unmasked(Panel):
        observation_space = {"shown": Dials.observation_space["shown"]}

        def named(self, obs):
            return {"shown": obs["shown"]}

    rl.check_task(Panel())
    task = Unmasked()
    rl.record(random_policy(task), task, 8).save(tmp_path / "logs.npz")
    logs = rl.Dataset.load(tmp_path / "logs.npz")
    assert logs.action["dials"].shape == (8, 2)
    np.testing.assert_allclose(rl.replay_records(logs, task).reward, logs.reward, atol=1e-6)


def test_a_part_with_no_allowed_value_is_refused():
    obs = {"shown": [0, 0], "action_mask": {"dials": [1, 1, 0, 0, 0]}}
    with pytest.raises(ValueError, match="allows no action"):
        random_policy(Panel()).act(obs)
    with pytest.raises(ValueError, match="3 is outside its space"):
        random_policy(Panel()).act(obs | {"shown": [0, 3]})


@pytest.mark.parametrize(
    ("actions", "mask", "message"),
    [
        (Dials.action_space, np.ones((2, 3)), r"shape \(2, 3\).*one array of 5 flags"),
        (Panel.action_space, np.ones(7), "must be a dictionary"),
        (Panel.action_space, {"dial": np.ones(5)}, "Nearest: dials"),
        (Panel.action_space, {"lever": np.ones(1)}, r"\['lever'\].*take no mask"),
        ({"a": (rl.Discrete(2),)}, np.ones(2), r"action_space\['a'\] must be"),
        ({}, np.ones(2), "at least one entry"),
    ],
)
def test_a_mask_or_space_of_another_form_is_named(actions, mask, message):
    class Masked(rl.Task):
        action_space = actions

        def reset(self, key):
            return (), {"x": jnp.zeros(1), "action_mask": mask}

        def step(self, state, action, key):
            return (), rl.TimeStep(self.reset(key)[1], 0.0)

    with pytest.raises(ValueError, match=message):
        rl.check_task(Masked())


@pytest.mark.parametrize("sizes", [[], [2, 0], [1.5], 3, [[2, 2]]])
def test_sizes_must_be_a_row_of_counts(sizes):
    with pytest.raises(ValueError, match="sizes must"):
        rl.MultiDiscrete(sizes)


def test_a_squashed_policy_scores_its_actions_exactly_where_tanh_is_flat():
    agent, task = rl.PPO(hidden=(), squash_actions=True), rl.make("SpeedLimit-v0")
    actor = {
        "Dense_0": {"kernel": jnp.zeros((1, 1)), "bias": jnp.array([15.0])},
        "log_std": jnp.array([-2.0]),
    }
    policy = agent.policy(task, rl.State({"actor": actor, "critic": None}))
    steps = rl.collect(task, policy, KEY, "stream", rollout_length=32, record=True).steps
    assert np.std(steps.action) == pytest.approx(np.exp(-2), rel=0.05)
    assert policy.act([0.0], KEY).item() == pytest.approx(1)
    log_prob = policy.head.log_prob(steps.output, steps.action)
    entropy = policy.head.entropy(steps.output).mean().item()
    assert -log_prob.mean().item() == pytest.approx(entropy, abs=0.05)

    unbounded = type("Free", (Dials,), {"action_space": rl.Box(0, np.inf, (2,))})()
    with pytest.raises(ValueError, match="squash_actions needs finite action bounds"):
        agent.check(unbounded)


def test_the_deviation_can_be_an_output_and_the_critic_can_start_at_zero():
    agent = rl.PPO(hidden=(8,), state_dependent_std=True, initial_std=0.5, critic_gain=0.0)
    task = rl.make("Pendulum-v1")
    state = jax.jit(agent.init)(task, KEY)
    output, value = agent.networks(task, state.params, state.normalizer)(state.lanes.obs)
    np.testing.assert_allclose(np.exp(output[:, 1]), 0.5, rtol=0.1)
    assert np.ptp(output[:, 1]) > 0
    assert not value.any()
