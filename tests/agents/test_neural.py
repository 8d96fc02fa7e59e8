import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Counter, Probes, quiet, random_policy

import jaxrl_course as rl
from jaxrl_course.compiled import loop
from jaxrl_course.experiment.snapshot import Snapshot, log_arrays
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.rollout.replay import Batch


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: rl.PPO(learning_rate=float("nan")), "learning_rate"),
        (lambda: rl.SAC(learning_rate=-1), "learning_rate"),
        (lambda: rl.DQN(gamma=1.5), "gamma"),
        (lambda: rl.PPO(num_envs=4, rollout_length=10, minibatches=3), "minibatches"),
        (lambda: rl.PPO(num_envs=6, minibatches=4, recurrent=True), "minibatches"),
        (lambda: rl.DQN(buffer_size=64, batch_size=128), "buffer_size"),
        (lambda: rl.PPO(num_envs=2.5), "num_envs"),
        (lambda: rl.PPO(num_envs=True), "num_envs"),
        (lambda: rl.PPO(hidden=(64, 0)), "hidden"),
        (lambda: rl.PPO(activation="sigmod"), "activation"),
        (lambda: rl.PPO(recurrent="no"), "recurrent"),
        (lambda: rl.PPO(network="mlp"), "network"),
        (lambda: rl.preset("ppo", lerning_rate=1), "Nearest: learning_rate"),
        (lambda: rl.preset("PPO2"), "Nearest: ppo"),
        (lambda: rl.run(rl.DQN(), "SpeedLimit-v0", 10), "DQN needs a discrete action space"),
        (lambda: rl.run(rl.TD3(), "GridWorld-v0", 10), "TD3 needs a continuous action space"),
        (lambda: rl.run(rl.QLearning(), "TMaze-v0", 10), "needs Discrete or grid observations"),
        (lambda: rl.run(rl.PPO(cost_limit=1), "GridWorld-v0", 10), "cost_limit"),
        (lambda: rl.run(rl.PPO(), "GridWorld-v0", 0), "steps"),
        (lambda: rl.run(rl.PPO(), "GridWorld-v0", 10, seeds=0), "seeds"),
        (lambda: rl.run(rl.PPO(), "GridWorld-v0", 10, seeds=[1, 1]), "seeds"),
        (lambda: rl.run(rl.PPO(), "GridWorld-v0", 10, sweep={"gamma": [0.9, 2]}), "gamma"),
        (lambda: rl.run(rl.PPO(), "GridWorld-v0", 10, sweep={"gama": [0.9]}), "Nearest: gamma"),
    ],
)
def test_nonsense_is_refused_by_name_before_compiling(build, name, monkeypatch):
    monkeypatch.setattr(
        "jaxrl_course.compiled.program._compile", lambda *_: pytest.fail("compiled")
    )
    with pytest.raises(ValueError, match=name):
        build()


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3", "reinforce", "q-learning"])
def test_no_key_is_used_twice(name):
    task = Probes(continuous=name in ("sac", "td3"))
    with jax.debug_key_reuse(True):
        _, metrics = jax.jit(lambda key: rl.train(rl.preset(name), task, key, 16))(
            jax.random.key(1)
        )
    assert metrics["step"][-1] >= 16


def test_successive_updates_draw_different_noise():
    class Noise(rl.QLearning):
        def step(self, task, state, key, clock):
            return state, {"noise": jax.random.uniform(key)}

    _, metrics = rl.train(Noise(), Probes(), jax.random.PRNGKey(0), 20)
    assert len(set(metrics["noise"].tolist())) == 20


def test_twin_critics_start_apart():
    first, second = jax.jit(rl.SAC(hidden=(4,)).init)(Probes(continuous=True), KEY).params[
        "critics"
    ]
    assert (first["Dense_0"]["kernel"] != second["Dense_0"]["kernel"]).all()


@pytest.mark.filterwarnings("ignore:buffer_size is rounded")
@pytest.mark.parametrize("envs", [8, 7])
def test_the_target_is_updated_once_in_each_period(envs):
    class Watched(rl.DQN):
        def step(self, task, state, key, clock):
            after, _ = super().step(task, state, key, clock)
            return after, {
                "moved": (after.target["Dense_0"]["bias"] != state.target["Dense_0"]["bias"]).any()
            }

    agent = Watched(num_envs=envs, target_period=500, warmup_steps=0, hidden=(4,), batch_size=8)
    _, metrics = jax.jit(lambda: rl.train(agent, Probes(), KEY, 4000, log_points=1000))()
    assert (metrics["step"][metrics["moved"] > 0] // 500).tolist() == list(range(1, 9))


def test_schedules_and_logs_hold_past_two_billion_steps():
    agent, task = (
        rl.DQN(num_envs=1024, hidden=(4,), exploration_fraction=1.0, epsilon_end=0.0),
        Probes(),
    )
    experiment = Experiment.of(agent, task, 2**33, 1, None, 0, 4)
    budget, start = experiment.budget(0), 2**32 // 1024 - 2
    run = jax.jit(
        lambda: loop.advance(
            agent, task, KEY, loop.begin(agent, task, KEY, 4), budget, start, start + 4
        )
    )()
    curves = Snapshot(
        experiment, [0], start + 4, log_arrays(jax.tree.map(lambda x: x[None], run.log))
    ).curves()
    assert curves["step"].tolist() == [2**31, 2**32, 2**32 + 2048]
    assert curves["epsilon"][1:].tolist() == pytest.approx([0.5, 0.5], abs=1e-4)
    assert np.isfinite(curves["value_loss"][1:]).all()


def test_a_window_with_no_finished_episode_is_missing_and_steps_round_up():
    result = quiet(
        rl.PPO(num_envs=3, rollout_length=8, hidden=(4,), stagger_episodes=False),
        Counter(max_steps_in_episode=20),
        10_000,
        log_points=1000,
    )
    assert result.curves["episode_return"][:5].tolist() == pytest.approx(
        [np.nan, np.nan, 20, np.nan, 20], nan_ok=True
    )
    assert result.steps == 10_008
    assert result.returns.tolist() == [20]
    assert {"approx_kl", "clip_fraction", "entropy", "explained_variance"} <= set(result.curves)


def test_kl_stops_an_iteration_early():
    agent = rl.PPO(hidden=(8,), learning_rate=0.05, target_kl=1.0)
    result = quiet(agent, Probes(), 1024, sweep={"target_kl": [1e-4, 100.0]}, eval_episodes=0)
    stopped, full = result.curves["updates"]
    assert 1 <= stopped < full == 16


def test_normalisers_follow_the_data():
    agent = rl.A2C(num_envs=2, rollout_length=3, hidden=(4,), gamma=0.5)
    state, _ = jax.jit(lambda: rl.train(agent, Counter(ends_at=4), KEY, 24))()
    (moments,) = state.normalizer
    assert (moments.count, moments.mean[0], moments.variance[0]) == pytest.approx((24, 1.5, 1.25))
    sums = np.array([1, 1.5, 1.75, 1.875])
    assert state.reward_scaler.moments.root_mean_square == pytest.approx(np.sqrt((sums**2).mean()))


class Gated(rl.Task):
    """Dictionary observations, an image among them. The masked action would pay 100."""

    blocked: float = 0.0
    max_steps_in_episode = 4
    action_space = rl.Discrete(3)

    def reset(self, key):
        banned = jax.random.randint(key, (), 0, 3)
        mask = (jnp.arange(3) != banned) & (self.blocked == 0)
        return banned, {"image": jnp.ones((3, 3, 1)), "number": jnp.ones(1), "action_mask": mask}

    def step(self, banned, action, key):
        state, obs = self.reset(key)
        return state, rl.TimeStep(
            obs, 100.0 * (action == banned), info={"illegal": action == banned}
        )


class TabularGated(Gated):
    observation_space = {"cell": rl.Discrete(1), "action_mask": rl.Box(0, 1, (3,))}

    def reset(self, key):
        banned, obs = super().reset(key)
        return banned, {"cell": 0, "action_mask": obs["action_mask"]}


DEEP = ["ppo", "dqn", "sac", "pqn"]
RARER = [
    "a2c",
    "impala",
    "trpo",
    "reinforce",
    "grpo",
    "rainbow",
    "sarsa",
    "expected-sarsa",
    "double-q-learning",
    "dyna-q",
    "monte-carlo",
    "td",
    "ucb",
    "thompson",
    "gradient-bandit",
    "epsilon-greedy",
]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *((name, 10_000) for name in [*DEEP, "q-learning"]),
        *(pytest.param(x, 10**6, marks=pytest.mark.slow) for x in [*DEEP, "q-learning", *RARER]),
    ],
)
def test_a_masked_action_is_never_taken(name, steps):
    agent = rl.preset(name)
    sizes = {"hidden": (4,), "epochs": 1, "episodes": 512, "groups": 64}
    sizes["num_envs"] = 512 if steps == 10**6 else 32
    agent = agent.replace(**{k: x for k, x in sizes.items() if k in agent.settings()})
    seeds = 1 if "hidden" in agent.settings() else 100
    task = Gated() if name == "dqn" else TabularGated()
    result = quiet(agent, task, steps // seeds, seeds, eval_episodes=0)
    assert result.curves["illegal"].max() == 0
    assert not result.diverged.any()
    if "entropy" in result.curves:
        assert result.curves["entropy"].max() <= np.log(2) + 1e-4


@pytest.mark.parametrize("double", [False, True])
def test_a_masked_value_never_enters_a_target(double):
    agent, task = rl.DQN(hidden=(), double=double), TabularGated()
    params = {"Dense_0": {"kernel": jnp.zeros((1, 3)), "bias": jnp.array([1.0, 1000, 2])}}
    obs = {"cell": jnp.zeros(1, int), "action_mask": jnp.array([[True, False, True]])}
    steps = Batch(obs, None, jnp.zeros(1), jnp.ones(1), obs)
    assert agent.prepare(task, rl.State(params, target=params), steps, 1.0).target.tolist() == [2]


def test_masked_values_stay_out_of_tabular_targets():
    for agent in (rl.QLearning(gamma=0.5), rl.ExpectedSARSA(gamma=0.5), rl.SARSA(gamma=0.5)):

        class Never(TabularGated):
            def reset(self, key):
                return 1, {"cell": 0, "action_mask": jnp.array([True, False, True])}

        state, _ = rl.train(agent.replace(initial_value=50.0, epsilon=1.0), Never(), KEY, 2000)
        np.testing.assert_allclose(state.params[0], [0, 50, 0], atol=1e-3)


def test_a_state_with_no_valid_action_is_reported():
    with pytest.warns(UserWarning, match="allows no action"):
        result = quiet(rl.A2C(hidden=(4,)), TabularGated(blocked=1.0), 256)
    assert result.runs["no_valid_action"].tolist() == [4]
    with pytest.raises(ValueError, match="allows no action"):
        result.policy().act({"cell": 0, "action_mask": np.zeros(3, bool)})
    with pytest.raises(ValueError, match="allows no action"):
        rl.check_task(TabularGated(blocked=1.0))


class Ours(nn.Module):
    @nn.compact
    def __call__(self, obs, carry):
        return nn.relu(nn.Dense(16)(obs)), carry


@pytest.mark.trains
def test_a_users_network_learns_and_must_be_passed_in_again(tmp_path):
    agent = rl.SAC(network=Ours(), learning_rate=0.005, gamma=0.5)
    result = quiet(agent, Probes(continuous=True), 8000, eval_episodes=0, directory=tmp_path)
    np.testing.assert_allclose(result.policy().act([4, 5]).ravel(), [-1, 1], atol=0.5)
    with pytest.raises(ValueError, match=r"your own network, Ours.*network=\.\.\."):
        rl.load(tmp_path)
    with pytest.raises(
        ValueError, match=r"your own task, Probes.*continuous is True in the folder and False here"
    ):
        rl.load(tmp_path, network=Ours(), task=Probes())
    loaded = rl.load(tmp_path, network=Ours(), task=Probes(continuous=True))
    assert loaded.policy().act(4) == result.policy().act(4)


@pytest.mark.parametrize("name", ["ppo", "pqn"])
@pytest.mark.trains
def test_a_recurrent_policy_remembers_and_acts_step_by_step(name, tmp_path):
    task = rl.make("TMaze-v0")
    quiet(name, task, seeds=[1000], directory=tmp_path)
    result = rl.load(tmp_path)
    assert result.returns.tolist() == [1]
    policy = result.policy()
    for seed in range(4):
        (state, obs), carry, step = task.reset(jax.random.key(seed)), policy.initial_carry(), None
        for _ in range(task.max_steps_in_episode):
            action, carry = policy.step(obs, carry)
            state, step = task.step(state, action, KEY)
            obs = step.obs
            if step.terminated:
                break
        assert step.reward == 1
    with pytest.raises(ValueError, match="has memory"):
        policy.act(obs)


def test_replaying_a_rollout_through_a_recurrent_network_gives_the_outputs_it_acted_on():
    agent, task = rl.PPO(hidden=(4,), recurrent=True), Counter(ends_at=3)
    state = jax.jit(agent.init)(task, KEY)
    policy = agent.policy(task, state)
    steps = rl.collect(task, policy, KEY, "stream", num_envs=2, rollout_length=7, record=True).steps
    assert steps.carry[2].any()
    assert not steps.carry[3].any()
    np.testing.assert_allclose(
        policy.network.unroll(steps.obs, steps.carry[0], steps.done)[0], steps.output, atol=1e-6
    )


def test_impala_acts_with_the_policy_of_lag_updates_ago():
    class Watched(rl.IMPALA):
        def step(self, task, state, key, clock):
            state, behaviour = self.stale_policy(task, state, clock)
            older = behaviour.network.params["Dense_0"]["bias"][0]
            newer = jax.tree.map(lambda x: x + 1, state.params)
            return state._replace(params=newer), {"version": older}

    _, metrics = rl.train(
        Watched(policy_lag=2, num_envs=1, rollout_length=1, hidden=()), Counter(), KEY, 6
    )
    assert metrics["version"].tolist() == [0, 0, 0, 1, 2, 3]


def test_vtrace_learns_nothing_from_actions_the_policy_would_no_longer_take():
    """The behaviour is uniform and the policy all but always takes 0, so 1 has no weight."""

    class PaysOne(Counter):
        def step(self, time, action, key):
            return time, rl.TimeStep(jnp.zeros(1), 1.0 - action, True)

    agent, task = rl.IMPALA(hidden=(), entropy_coef=0.0, normalize_rewards=False), PaysOne()
    state = agent.init(task, KEY)
    behaviour = agent.policy(task, state)
    sure = {"Dense_0": {"kernel": jnp.zeros((1, 2)), "bias": jnp.array([20.0, 0.0])}}
    state = state._replace(params=state.params | {"actor": sure})
    state, steps, _ = jax.jit(lambda: agent.collect(task, state, behaviour, KEY, 16))()
    _, metrics = jax.jit(lambda: agent.learn(task, state, steps, rl.Clock(0, 1)))()
    assert metrics["policy_loss"] == pytest.approx(0, abs=1e-5)


class BlowsUp(Counter):
    """The observation on which an episode ends is NaN."""

    ends_at: int = 2
    max_steps_in_episode = 4

    def step(self, time, action, key):
        time, step = super().step(time, action, key)
        return time, step._replace(obs=jnp.where(step.terminated, jnp.nan, step.obs))


def test_the_last_observation_of_an_ended_episode_may_be_nan():
    """Every agent gets its steps from the collectors, and these hold no NaN."""
    task = BlowsUp()
    rl.check_task(task)
    steps = rl.collect(
        task, random_policy(task), KEY, "stream", rollout_length=2, record=True
    ).steps
    assert steps.next_obs[:, 0, 0].tolist() == [1, 0]
    logs = rl.record(random_policy(task), task, 1)
    assert (logs.next_obs.ravel().tolist(), logs.stop_reason.tolist()) == ([1, 0], [0])
    agent = rl.preset("rainbow", hidden=(), warmup_steps=0, buffer_size=128, atoms=2)
    _, metrics = jax.jit(lambda: rl.train(agent, task, KEY, 64))()
    assert np.isfinite(metrics["value_loss"]).all()
