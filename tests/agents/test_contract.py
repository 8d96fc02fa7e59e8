"""Every registered agent: the probes with their time limit, a sweep, and an exact resume."""

import jax
import numpy as np
import pytest
from helpers import (
    ACTION,
    KEY,
    assert_identical,
    equations,
    interrupted,
    probes_for,
    quiet,
    random_policy,
)

import jaxrl_course as rl
from jaxrl_course.agents.critics import critics_of
from jaxrl_course.agents.tabular.bandits import BanditAgent
from jaxrl_course.agents.tabular.table import TabularAgent
from jaxrl_course.backends.hardware import ACCELERATOR
from jaxrl_course.catalog import registry

# These are tied to one task, or blind to observations, so the probes do not apply.
OWN_TASK = {
    "dpo": "Tokens-v0",
    "nearest-order": "Warehouse-v0",
    "round-robin": "Routing-v0",
    "shortest-queue": "Routing-v0",
}
VARIANTS = {
    # As the spread narrows, the same step becomes a huge KL, which the target stops.
    "ppo:continuous": {"target_kl": 0.2},
    "sac:continuous": {},
    "dqn:quantile": {"distribution": "quantile", "atoms": 4, "double": False},
    "dqn:retrace": {"retrace_lambda": 0.9, "n_steps": 4},
    "options:smdp": {"intra_option": False},
}
CONTINUOUS = ("ppo:continuous", "sac:continuous", "ddpg", "td3")
PLAIN = {
    "hidden": (32,),
    "normalize_rewards": False,
    "learning_rate": 0.01,
    "batch_size": 64,
    "updates_per_step": 1,
    "warmup_steps": 64,
    "buffer_size": 4096,
    "target_period": 64,
    "initial_temperature": 1e-5,
    "target_entropy_share": 0.0,
    "target_entropy": -9.0,
    "tau": 0.2,
    "anneal_learning_rate": True,
    "epsilon": 0.3,
    "tiles": 20,
    "tilings": 1,
    "conservatism": 0.01,
    "value_min": -2.0,
    "value_max": 6.0,
    "rollout_length": 16,
    "options": [[0] * 20, [1] * 20],  # They never stop, so time limits cut them short.
    "members": 2,
    "candidates": 8,
    "elites": 1,
    "rounds": 1,
}


def case(name):
    """An agent, its task and a budget of steps."""
    base = name.split(":")[0]
    agent = rl.preset(base)
    if isinstance(agent, BanditAgent) or base in OWN_TASK:
        small = {"hidden": (8,), "pairs": 64} if base == "dpo" else {}
        return agent.replace(**small), rl.make(OWN_TASK.get(base, "Bandit-v0")), 300
    task = probes_for(agent, "continuous" in name or rl.Discrete not in agent.action_spaces)
    agent = agent.replace(
        **{k: x for k, x in PLAIN.items() if k in agent.settings()} | VARIANTS.get(name, {})
    )
    if "dataset" in agent.settings():
        logs = rl.record(random_policy(task), task, 2000)
        if base == "bc":  # It can only copy, so show it episodes that went well.
            logs = logs.replace(from_policy=(logs.obs // 2 != ACTION) | (logs.reward > 0))
        return agent.replace(dataset=logs), task, 1000
    if "buffer_size" in agent.settings() and task.continuous:
        # The critic must see the reward's curve before the actor runs to a bound and sticks.
        slower = {
            "hidden": (32, 32),
            "learning_rate": 3e-3,
            "updates_per_step": 2,
            "warmup_steps": 1024,
        }
        soft = {"initial_temperature": 0.01, "target_entropy": -1.0} if base == "sac" else {}
        return agent.replace(**slower, **soft), task, 16_000
    if isinstance(agent, rl.MPC):
        return agent.replace(num_envs=8), task, 12_000
    if isinstance(agent, TabularAgent):
        return agent.replace(learning_rate=0.1), task, 20_000
    return agent, task, 12_000 if "buffer_size" in agent.settings() else 80_000


def state_values(agent, task, state, obs):
    policy = agent.policy(task, state)
    if isinstance(agent, rl.TD):
        return state.params[obs, 0]
    if isinstance(agent, rl.MPC):
        planner = policy.network
        return jax.vmap(lambda x: planner.returns(x, planner.plan(x)[None])[0])(obs)
    if isinstance(agent, rl.IPPO):
        return agent.networks(task, state.params, state.normalizer).value(obs)[:, 0]
    if hasattr(agent, "networks"):
        return agent.networks(task, state.params, state.normalizer).value(obs)
    if isinstance(state.params, dict) and "critics" in state.params:
        critics = critics_of(agent, task, state.params["critics"], state.normalizer)
        return critics.of_action(obs, task.action_space.to_unit(policy.act(obs))).mean(0)
    return policy.outputs(obs)[0].max(-1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.trains if name in (*CONTINUOUS, "mpc") else ())
        for name in [*registry.AGENTS, *VARIANTS]
    ],
)
def test_contract(name, tmp_path):
    agent, task, steps = case(name)
    floats = [k for k, x in (agent.settings() | task.settings()).items() if isinstance(x, float)]
    sweep = {next(k for k in ("gamma", "learning_rate", *floats) if k in floats): [0.5, 0.8]}
    if "learning_rate" in sweep:
        sweep = {"learning_rate": [0.005, 0.01]}
    options = {"seeds": [5], "sweep": sweep, "eval_episodes": 0}
    unbroken = quiet(agent, task, steps, **options)
    assert not unbroken.diverged.any()
    assert (
        steps
        <= unbroken.runs["steps"].min()
        <= unbroken.runs["steps"].max()
        < steps + agent.steps_per_iteration(task)
    )

    # Shorter, but past every warm-up and target period, and long enough for the replay to wrap.
    short = (agent, task, min(steps, max(steps // 8, PLAIN["buffer_size"] + 1000)))
    interrupted(*short, **options, directory=tmp_path)
    assert not rl.load(tmp_path, task=task).finished
    assert_identical(rl.resume(tmp_path, task=task, progress=False), quiet(*short, **options))

    if not hasattr(task, "show"):
        return
    obs = task.show(np.arange(10))
    for run, gamma in enumerate([0.5, 0.8]):
        if "gamma" in sweep:
            values = np.asarray(
                jax.jit(state_values)(unbroken.agent(run), task, unbroken.state(run), obs)
            )
            best = 0.5 if isinstance(agent, rl.TD) else 1
            np.testing.assert_allclose(
                values[[0, 1, 2, 3, 6, 7]], [1, 1, -1, 1, gamma, gamma], atol=0.12
            )
            np.testing.assert_allclose(values[4:6], best, atol=0.25)
            # If the time limit were read as the end, this would be below 1 + gamma + gamma^2.
            np.testing.assert_allclose(values[8:], 1 / (1 - gamma), rtol=0.08)
        if not isinstance(agent, rl.TD):
            actions = np.reshape(unbroken.policy(run).act(obs[4:6]), (2, -1))[:, 0]
            np.testing.assert_allclose(actions, [-1, 1] if task.continuous else [0, 1], atol=0.5)


@pytest.mark.parametrize("name", [*registry.AGENTS, "ppo:image"])
def test_training_lowers_for_accelerators_and_never_waits_for_the_host(name):
    agent, task, _ = case(name)
    task = rl.make("Breakout-MinAtar") if name == "ppo:image" else task
    steps, keys = 200 * agent.steps_per_iteration(task), jax.random.split(KEY, 2)
    train = jax.jit(jax.vmap(lambda key: rl.train(agent, task, key, steps)))
    with ACCELERATOR.in_use():
        traced = train.trace(keys)
        text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    waits = [x.primitive.name for x in equations(traced.jaxpr.jaxpr)]
    whole_episodes = name in ("reinforce", "grpo", "monte-carlo")
    assert (waits.count("while"), waits.count("cond")) == (2 * whole_episodes, 0)
    assert "stablehlo.while" in text
    assert not any(
        word in text
        for word in ("python_cpu_callback", "python_gpu_callback", "stablehlo.send", "outfeed")
    )
    assert ("stablehlo.convolution" in text) == (name == "ppo:image")
