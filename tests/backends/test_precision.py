"""Products that must be exact say so, since an accelerator rounds the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Probes, equations

import jaxrl_course as rl
from jaxrl_course.backends.hardware import ACCELERATOR

EXACT = (jax.lax.Precision.HIGHEST,) * 2


def products(function, *args):
    """The precision of each."""
    with ACCELERATOR.in_use():
        found = equations(jax.make_jaxpr(function)(*args).jaxpr)
    return [
        x.params["precision"]
        for x in found
        if x.primitive.name in ("dot_general", "conv_general_dilated")
    ]


def rounded(function, x, digits):
    """`function(x)` on a device that keeps `digits` bits of each factor, unless told not to."""
    closed = jax.make_jaxpr(function)(x)
    values = dict(
        zip(closed.jaxpr.constvars + closed.jaxpr.invars, [*closed.consts, x], strict=True)
    )
    for step in closed.jaxpr.eqns:
        given = [v.val if hasattr(v, "val") else values[v] for v in step.invars]
        if step.primitive.name == "dot_general" and step.params["precision"] != EXACT:
            given = [jax.lax.reduce_precision(jnp.asarray(v), 8, digits) for v in given]
        values[step.outvars[0]] = step.primitive.bind(*given, **step.params)
    return values[closed.jaxpr.outvars[0]]


@pytest.mark.parametrize("digits", [10, 7], ids=["tf32", "bfloat16"])
def test_a_reward_model_tells_years_apart(digits):
    years = np.sort(2020 + 2 * np.random.default_rng(0).normal(size=(2, 500, 1)), axis=0)
    model = rl.preferences.fit_reward_model(years[1], years[0], hidden=(8,)).model
    later, earlier = (rounded(model, jnp.asarray(x), digits) for x in years[::-1])
    assert (later > earlier).mean() > 0.99

    (weights, bias), years = model.layers[0], jnp.asarray(years[::-1])
    careless = rounded(lambda x: jnp.tanh(x @ weights + bias) @ model.weights, years, digits)
    assert (careless[0] > careless[1]).mean() < 0.95


@pytest.mark.parametrize("setting", [None, "default"])
def test_trpos_natural_gradient_is_exact_whatever_the_networks_precision(setting):
    agent, task = rl.TRPO(hidden=(16, 16), matmul_precision=setting), Probes()
    state, seen = jax.eval_shape(lambda: agent.init(task, KEY)), []

    class Watched(rl.TRPO):
        def improve(self, *args):
            seen.extend(products(lambda: super(Watched, self).improve(*args)))
            return super().improve(*args)

    watched = Watched(**agent.settings())
    everything = products(lambda state: watched.step(task, state, KEY, rl.Clock(0, 1)), state)
    assert len(seen) > 10
    assert set(seen) == {EXACT}
    assert set(everything) > {EXACT}


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        (rl.PPO(shared_torso=True, recurrent=True), "Breakout-MinAtar"),
        (rl.SAC(warmup_steps=0), "Pendulum-v1"),
    ],
    ids=["ppo", "sac"],
)
def test_the_setting_reaches_every_product_and_gradient(agent, task):
    def train(key):
        return rl.train(agent.replace(matmul_precision="highest"), task, key, 1)

    assert set(products(train, KEY)) == {EXACT}


def test_a_policy_keeps_the_setting_and_without_one_follows_jax():
    task = rl.make("CartPole-v1")

    def act(agent):
        return lambda obs: agent.policy(task, agent.init(task, KEY)).act(obs)

    high = (jax.lax.Precision.HIGH,) * 2
    assert set(products(act(rl.DQN(matmul_precision="high")), jnp.zeros(4))) == {high}
    assert set(products(act(rl.DQN()), jnp.zeros(4))) == {None}
    with jax.default_matmul_precision("highest"):
        assert set(products(act(rl.DQN()), jnp.zeros(4))) == {EXACT}
    with pytest.raises(ValueError, match="matmul_precision"):
        rl.PPO(matmul_precision="float8")
