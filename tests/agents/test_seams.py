"""The places where a researcher changes a method: its loss, and what its networks share and see."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Counter, Probes, quiet
from pytest import approx

import jaxrl_course as rl
from jaxrl_course.catalog import registry
from jaxrl_course.rollout.replay import Batch

A = jnp.array
CLOCK = rl.Clock(jnp.int32(0), jnp.int32(9))
REPLAY = {"warmup_steps": 0, "updates_per_step": 1, "batch_size": 32, "buffer_size": 64}


def one_step(agent, task):
    @jax.jit
    def both():
        state = agent.init(task, KEY)
        after, metrics = agent.step(task, state, KEY, CLOCK)
        return (
            state,
            after,
            {k: x[0] / x[1] if isinstance(x, tuple) else x for k, x in metrics.items()},
        )

    return both()


def test_no_agent_is_a_kind_of_another():
    """But for IPPO and MAPPO, which are PPO itself, for several agents."""
    assert all((x.step, x.loss) == (rl.PPO.step, rl.PPO.loss) for x in (rl.IPPO, rl.MAPPO))
    classes = {registry.agent_class(name) for name in registry.AGENTS} - {rl.IPPO, rl.MAPPO}
    for cls in classes:
        assert all(len(x.__bases__) == 1 for x in cls.__mro__[:-1])
        assert not classes & set(cls.__mro__[1:])
        assert "step" in vars(cls) or issubclass(cls, rl.Heuristic)


def test_ppos_loss_by_hand():
    now = SimpleNamespace(log_prob=jnp.log(A([1.4, 0.6])), value=A([1.0, 2]), entropy=A([0.5, 1.5]))
    then = SimpleNamespace(log_prob=jnp.zeros(2), advantage=A([2.0, -2]), target=A([1.0, 4]))
    total, metrics = rl.PPO().loss(now, then)
    assert metrics == approx(
        {"policy_loss": -0.2, "value_loss": 1, "entropy": 1, "clip_fraction": 1}
    )
    assert total == approx(-0.2 + 0.5 * 1 - 0.01 * 1)


def test_sacs_target_and_its_slow_critics_by_hand():
    agent, task = rl.SAC(hidden=(), initial_temperature=0.1, tau=0.01, **REPLAY), Counter()

    def constant(value):
        return {"Dense_0": {"kernel": jnp.zeros((1, 2)), "bias": jnp.full(2, value)}}

    class Given(rl.SAC):
        def init(self, task, key):
            state = super().init(task, key)
            params = state.params | {"actor": constant(0.0), "critics": [constant(10.0)] * 2}
            return state._replace(params=params, target={"critics": [constant(4.0), constant(9.0)]})

        def loss(self, outputs, batch):
            return 0 * outputs.q.sum(), {}

    before, after, _ = one_step(Given(**agent.settings()), task)
    steps = Batch(jnp.zeros((1, 1)), A([0]), A([1.0]), A([0.5]), jnp.zeros((1, 1)))
    target = jax.jit(agent.prepare)(task, before, steps, KEY).target
    assert target.item() == approx(1 + 0.5 * (4 + 0.1 * np.log(2)))
    assert after.target["critics"][0]["Dense_0"]["bias"].tolist() == approx([4.06] * 2)


def gap(x, y):
    return jnp.abs(x - y).max()


@pytest.mark.parametrize("settings", [{}, {"shared_torso": True, "recurrent": True}])
def test_ppos_batch_holds_what_the_networks_gave_and_what_followed(settings):
    class Still(rl.PPO):
        def loss(self, now, then):
            return 0 * now.value.sum(), {
                "old": gap(now.value, then.value)
                + gap(now.policy, then.policy)
                + gap(now.log_prob, then.log_prob),
                "target": gap(then.target, then.value + then.advantage),
                "next": gap(then.next_obs, then.obs + 1) + gap(then.reward, 3),
                "ends": (then.terminated != (then.next_obs[..., 0] == 3))
                | (then.done != then.terminated),
            }

    agent = Still(
        hidden=(4,),
        rollout_length=8,
        normalize_rewards=False,
        reward_scale=3.0,
        target_kl=1.0,
        **settings,
    )
    before, after, metrics = one_step(agent, Counter(ends_at=3))
    assert [metrics[k] for k in ("old", "target", "next", "ends", "approx_kl")] == approx(
        [0] * 5, abs=1e-5
    )
    jax.tree.map(np.testing.assert_array_equal, before.params, after.params)


def test_dqns_batch_holds_both_networks_values_and_its_loss_sets_the_priorities():
    class Watched(rl.DQN):
        def init(self, task, key):
            state = super().init(task, key)
            return state._replace(target=jax.tree.map(lambda x: -x, state.params))

        def loss(self, now, then):
            rows = jnp.arange(len(then.action))
            next_value = then.next_target_q[rows, then.next_q.argmax(-1)]
            return now.value.sum(), {
                "old": gap(then.target_q, -now.q) + gap(now.q[rows, then.action], now.value),
                "target": gap(then.target, then.reward + then.discount * next_value),
                "size": jnp.abs(now.q).max(),
                "priority": jnp.full_like(now.value, 49.0),
            }

    _, after, metrics = one_step(Watched(hidden=(), prioritized=True, **REPLAY), Probes())
    assert (metrics["old"], metrics["target"]) == approx((0, 0), abs=1e-6)
    assert metrics["size"] > 0.01
    assert after.replay.priorities.largest == approx(7)


@pytest.mark.parametrize(("term", "moved"), [("q", "critics"), ("policy_q", "actor")])
def test_each_of_sacs_outputs_reaches_only_its_own_network(term, moved):
    class OneTerm(rl.SAC):
        def loss(self, outputs, batch):
            return getattr(outputs, term).mean(), {}

    before, after, _ = one_step(OneTerm(hidden=(), **REPLAY), Probes(continuous=True))
    changes = jax.tree.map(gap, before.params, after.params)
    assert [k for k, x in changes.items() if max(jax.tree.leaves(x)) > 0] == [moved]


def test_a_loss_without_metrics_is_told_what_to_return():
    class Bare(rl.PPO):
        def loss(self, outputs, batch):
            return outputs.value.mean()

    with pytest.raises(ValueError, match="loss must return a pair"):
        quiet(Bare(hidden=()), Counter(), 1)


@pytest.mark.parametrize("shared", [False, True])
def test_the_value_loss_moves_the_policy_only_through_a_shared_torso(shared):
    class ValueOnly(rl.PPO):
        def loss(self, outputs, batch):
            return ((outputs.value - batch.target) ** 2).mean(), {}

    agent = ValueOnly(hidden=(4,), rollout_length=4, shared_torso=shared)
    before, after, _ = one_step(agent, Probes())
    torsos = (x.params["actor"]["torso"]["Dense_0"]["kernel"] for x in (before, after))
    assert (gap(*torsos) > 0) == shared
    assert ("torso" in after.params["critic"]) != shared


class Secret(rl.Task):
    """Pays the secret, which only the critic may see, and 1 more for matching the hint."""

    continuous: bool = False

    @property
    def action_space(self):
        return rl.Box(-1, 1, (1,)) if self.continuous else rl.Discrete(2)

    def reset(self, key):
        hint, secret = jax.random.bernoulli(key, shape=(2, 1)).astype(float)
        obs = {"a_secret": 4 * secret + 10, "hint": hint}
        return obs, obs

    def step(self, obs, action, key):
        right = 1 - jnp.abs(action - obs["hint"]) if self.continuous else action == obs["hint"]
        return obs, rl.TimeStep(obs, (right + obs["a_secret"] - 10)[0], True)


@pytest.mark.trains
def test_a_privileged_critic_learns_what_the_actor_cannot_see(tmp_path):
    agent = rl.PPO(
        hidden=(8,), learning_rate=0.02, normalize_rewards=False, privileged=["a_secret"]
    )
    quiet(agent, Secret(), 20_000, directory=tmp_path)
    result = rl.load(tmp_path, task=Secret())
    policy = result.policy()
    assert result.curves["explained_variance"].iloc[-1] > 0.98
    assert policy.act({"hint": [[0.0], [1.0]]}).tolist() == [0, 1]
    told = [policy.probabilities({"hint": [1.0], "a_secret": [x]}) for x in (10, np.nan)]
    np.testing.assert_array_equal(*told)
    assert rl.evaluate(policy, Secret())["episode_return"].min() == 1


@pytest.mark.parametrize("name", ["a2c", "impala", "trpo", "reinforce", "sac", "td3"])
def test_only_the_critics_have_an_input_for_a_privileged_entry(name):
    agent, task = rl.preset(name, hidden=(), privileged="a_secret"), Secret(continuous=True)
    state = jax.eval_shape(lambda: agent.step(task, agent.init(task, KEY), KEY, CLOCK)[0])
    critic, action = (
        (state.params["critics"][0], 1)
        if "critics" in state.params
        else (state.params["critic"], 0)
    )
    assert [len(x["Dense_0"]["kernel"]) for x in (state.params["actor"], critic)] == [1, 2 + action]


@pytest.mark.parametrize(
    ("settings", "task", "message"),
    [
        ({"privileged": "secret"}, Secret(), "Nearest: a_secret"),
        ({"privileged": ("hint", "a_secret")}, Secret(), "nothing to see"),
        ({"privileged": "x"}, Counter(), "needs a dictionary observation"),
        ({"privileged": 3}, Secret(), "list of names"),
        ({"privileged": "hint", "shared_torso": True}, Secret(), "privileged needs separate"),
        ({"clip_separately": True, "shared_torso": True}, Secret(), "clip_separately needs"),
    ],
)
def test_a_mistake_is_named(settings, task, message):
    with pytest.raises(ValueError, match=message):
        quiet(rl.PPO(**settings), task, 1)
