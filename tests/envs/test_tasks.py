import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control.cartpole import CartPole
from gymnax.wrappers.purerl import FlattenObservationWrapper, LogWrapper
from helpers import KEY, Counter, Probes, quiet, random_policy

import jaxrl_course as rl
from jaxrl_course.catalog import registry
from jaxrl_course.envs.adapters import gymnax_task
from jaxrl_course.envs.check import check_shapes

OWN = {
    "task": Probes,
    "object": CartPole,
    "wrapped": lambda: LogWrapper(FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])),
    "drift": lambda: rl.make("Bandit-v0", distribution="bernoulli", drift=0.1),
    "stacked": lambda: rl.StackObservations(rl.make("Routing-v0"), 3),
    "randomized": lambda: rl.Randomize(rl.make("CartPole-v1"), {"gravity": (5, 15)}),
}


@pytest.fixture
def mnist(monkeypatch):
    """Stands in for the download, so that no test needs the network."""
    gymnax_task._shared_env.cache_clear()
    yield lambda load: monkeypatch.setattr("gymnax.utils.load_mnist.load_mnist", load)
    gymnax_task._shared_env.cache_clear()


@pytest.mark.parametrize("name", [*registry.task_ids(), *OWN])
def test_contract_under_jit_and_vmap(name, mnist):
    mnist(lambda: ((np.zeros((4, 28, 28), np.uint8), np.arange(4)), None))
    task = rl.make(OWN[name]() if name in OWN else name)
    check_shapes(task)
    task = task.replace(max_steps_in_episode=8)
    agents = (task.agents,) if isinstance(task, rl.MultiAgentTask) else ()
    agent = (rl.IPPO if agents else rl.PPO)(hidden=(4,), num_envs=3, rollout_length=20)

    def play(key):
        state = agent.init(task, key)
        # Constant weights spare each task the compiling of the orthogonal initialiser.
        state = state._replace(params=jax.tree.map(lambda x: jnp.full_like(x, 0.01), state.params))
        return agent.collect(task, state, agent.policy(task, state), key, 20)[1]

    keys = jax.vmap(jax.random.key)(jnp.array([0, 0, 1]))
    steps = jax.device_get(jax.jit(jax.vmap(play))(keys))
    assert (steps.reward.shape, steps.reward.dtype) == ((3, 20, 3, *agents), jnp.float32)
    assert steps.done[:, :8].any(1).all()
    assert not (steps.terminated & steps.truncated).any()
    for x in jax.tree.leaves(steps):
        assert np.isfinite(x).all()
        np.testing.assert_allclose(x[0], x[1], atol=1e-6)
    going = ~steps.done[:, :-1]
    for obs, following in zip(
        jax.tree.leaves(steps.obs), jax.tree.leaves(steps.next_obs), strict=True
    ):
        np.testing.assert_array_equal(obs[:, 1:][going], following[:, :-1][going])


def test_a_failed_download_says_so(mnist):
    def offline():
        raise OSError("no route to host")

    mnist(offline)
    with pytest.raises(ValueError, match="MNISTBandit-bsuite must download its data"):
        rl.make("MNISTBandit-bsuite")


@pytest.mark.parametrize(
    "name",
    ["DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc", "DeepSea-bsuite"],
)
def test_a_horizon_that_is_part_of_the_task_terminates(name):
    task = rl.make(name)
    steps = rl.collect(task, random_policy(task), KEY, episodes=2, record=True).steps
    assert (steps.terminated.sum(), steps.truncated.sum()) == (2, 0)


def test_a_gymnax_wrapper_is_not_skipped():
    assert rl.make(OWN["wrapped"]()).step(rl.make(OWN["wrapped"]()).reset(KEY)[0], 0, KEY)[
        1
    ].obs.shape == (50,)


def test_making_an_id_twice_gives_the_same_static_parts():
    first, second = rl.make("CartPole-v1"), rl.make("CartPole-v1", gravity=3)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert rl.make("DeepSea-bsuite", size=4).observation_space.shape == (4, 4)
    assert rl.make("Pendulum-v1", max_torque=3).action_space.high == 3


def walk(task, actions):
    state, _ = task.reset(KEY)
    steps = []
    for action in actions:
        state, step = task.step(state, jnp.array(action), KEY)
        steps.append(step)
    return steps


def test_gridworld_layout():
    task = rl.make("GridWorld-v0")
    best = walk(task, [1] * 4 + [2] * 4)
    assert sum(x.reward for x in best) == pytest.approx(9.3)
    assert [bool(x.terminated) for x in best] == [False] * 7 + [True]
    trap = walk(task, [1, 1, 2, 2])[-1]
    assert (trap.reward, trap.terminated, trap.obs.tolist()) == (-10, True, [0.5, 0.5])
    assert walk(task, [0, 3])[-1].obs.tolist() == [0, 0]
    assert walk(task, [1, 1, 1, 2])[-1].obs.tolist() == [0, 0.75]
    assert task.max_steps_in_episode == 60


def test_the_cliff_sends_back_to_the_start():
    (step,) = walk(rl.make("CliffWalking-v0"), [1])
    assert (step.reward, step.terminated, step.obs.tolist()) == (-100, False, [1, 0])


def test_a_map_as_people_type_it():
    assert (
        rl.GridWorld("\n  s . #\r\n  . . g\n\n").tables().transitions.tolist()
        == rl.GridWorld("S.#/..G").tables().transitions.tolist()
    )


@pytest.mark.parametrize("task", [rl.GridWorld("S.C/.TG", slip=0.4), rl.make("RandomWalk-v0")])
def test_tables_describe_the_steps(task):
    played = rl.collect(task, random_policy(task), KEY, episodes=4000).totals["episode_return"]
    uniform = np.full(task.tables().transitions.shape[:2], 1 / task.action_space.n)
    exact = rl.planning.policy_evaluation(task, uniform, 1.0, task.max_steps_in_episode).start_value
    assert played.mean() == pytest.approx(exact, abs=4 * float(played.std()) / 4000**0.5)


def test_bandit_arms_are_kept_for_a_run_and_drift_across_pulls():
    task = rl.make("Bandit-v0", noise=0.0).for_run(KEY)
    steps = rl.collect(task, random_policy(task), KEY, "stream", num_envs=2, record=True).steps
    np.testing.assert_allclose(steps.reward, task.means[steps.action], atol=1e-6)
    drifting = rl.make("Bandit-v0", means=[0.0], noise=0.0, drift=0.1)
    steps = rl.collect(
        drifting,
        random_policy(drifting),
        KEY,
        "stream",
        num_envs=2000,
        rollout_length=101,
        record=True,
    ).steps
    assert steps.reward[100].std() == pytest.approx(1.0, rel=0.1)
    coins = rl.make("Bandit-v0", means=[0.2], distribution="bernoulli")
    assert rl.evaluate(random_policy(coins), coins, 4000)["episode_return"].mean() == pytest.approx(
        0.2, abs=0.02
    )


def test_business_rewards_are_the_weighted_measures():
    for name, weights in {
        "Warehouse-v0": {"throughput": 1, "delay": -0.01, "congestion": -0.1, "energy": -0.02},
        "Routing-v0": {"served": 1, "latency": -0.05, "spend": -1},
    }.items():
        task = rl.make(name)
        totals = rl.collect(task, random_policy(task), KEY, episodes=16).totals
        assert all(totals[measure].any() for measure in weights)
        np.testing.assert_allclose(
            totals["episode_return"], sum(w * totals[k] for k, w in weights.items()), atol=0.01
        )


def test_stacking_shows_the_last_frames():
    assert [x.obs.tolist() for x in walk(rl.StackObservations(Counter(), 3), [0] * 3)] == [
        [0, 0, 1],
        [0, 1, 2],
        [1, 2, 3],
    ]


def test_randomized_parameters_hold_for_one_episode():
    task = rl.Randomize(rl.GridWorld("S.", max_steps_in_episode=4), {"step_reward": (1, 2)})
    reward = rl.collect(
        task, random_policy(task), KEY, "stream", num_envs=1, rollout_length=40, record=True
    ).steps.reward.reshape(10, 4)
    assert (reward == reward[:, :1]).all()
    assert len(set(reward[:, 0].tolist())) == 10
    assert 1 <= reward.min() <= reward.max() <= 2


def test_actions_reach_the_whole_range_and_never_leave_it():
    space = rl.Box([0, -1], [10, 1])
    assert space.from_unit(jnp.array([[-1.0, 1], [1, -1], [0, 0], [7, -7]])).tolist() == [
        [0, 1],
        [10, -1],
        [5, 0],
        [10, -1],
    ]
    assert space.to_unit(jnp.array([2.5, 1])).tolist() == [-0.5, 1]


def test_each_dimension_is_scaled_by_its_own_bounds():
    class Aim(rl.Task):
        action_space = rl.Box([100, -np.inf, 50], [200, np.inf, np.inf])

        def reset(self, key):
            return (), jnp.zeros(1)

        def step(self, state, action, key):
            miss = (action - jnp.array([170, 0.5, 51])) / jnp.array([50, 1, 1])
            return (), rl.TimeStep(jnp.zeros(1), -(miss**2).sum(), True)

    agent = rl.PPO(hidden=(), learning_rate=0.03, entropy_coef=0.0)
    action = quiet(agent, Aim(), 20_000, eval_episodes=0).policy().act([0.0])
    assert (np.abs(action - np.array([170, 0.5, 51])) < [3, 0.1, 0.1]).all()
    assert Aim.action_space.to_unit(np.array([175.0, 7, 52])).tolist() == [0.5, 7, 2]


def broken(**changes):
    return type("Broken", (Counter,), changes)()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": 2}, "action_space must be"),
        (
            {"observation_space": rl.Box(0, 1, (3,))},
            r"from reset has shape \(1,\), but observation_space has \(3,\)",
        ),
        ({"reset": lambda self, key: jnp.zeros(1)}, r"reset must return \(state, obs\)"),
        ({"step": lambda self, s, a, k: (s, jnp.zeros(1), 0.0, False)}, "step must return"),
        (
            {"step": lambda self, s, a, k: (s, rl.TimeStep(jnp.zeros(2), 0.0))},
            r"from step has shape \(2,\)",
        ),
        (
            {"step": lambda self, s, a, k: (jnp.zeros(2), rl.TimeStep(jnp.zeros(1), 0.0))},
            "the state from step",
        ),
        (
            {"step": lambda self, s, a, k: (s, rl.TimeStep(jnp.zeros(1), jnp.zeros(2)))},
            "reward must be a scalar",
        ),
        (
            {"step": lambda self, s, a, k: (s, rl.TimeStep(jnp.zeros(1), 1.0 if a else 0.0))},
            "jnp.where",
        ),
        (
            {"step": lambda self, s, a, k: (s, rl.TimeStep(jnp.zeros(1), jnp.log(-1.0 - a)))},
            "reward is NaN",
        ),
    ],
)
def test_the_checker_names_the_fault(changes, message):
    with pytest.raises(ValueError, match=f"Task Broken: .*{message}"):
        rl.check_task(broken(**changes))


def test_a_gymnax_object_with_a_wrong_shape_is_named():
    class Wrong(CartPole):
        def observation_space(self, params):
            return gymnax.environments.spaces.Box(0, 1, (7,))

    with pytest.raises(ValueError, match=r"Wrong: .*\(4,\).*\(7,\)"):
        rl.run(rl.PPO(), Wrong(), 100)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rl.make("cartpole"), "Nearest: CartPole-v1"),
        (lambda: rl.make("CartPole-v1", gravty=1), "Nearest: gravity"),
        (lambda: rl.make("CartPole-v1", max_steps_in_episode=0), "max_steps_in_episode"),
        (lambda: rl.GridWorld("S./G"), "row 2 has 1 cells"),
        (lambda: rl.GridWorld("S?G"), "row 1 has '[?]'"),
        (lambda: rl.GridWorld("..G"), "no start"),
        (lambda: rl.GridWorld(slip=2), "slip"),
        (
            lambda: rl.TableTask(np.full((2, 1, 2), 0.4), np.zeros((2, 1))),
            r"transitions\[0, 0\].*sums to 0.8",
        ),
        (
            lambda: rl.TableTask(np.full((2, 1, 2), 0.5), np.zeros((3, 1))),
            "rewards must have shape",
        ),
        (
            lambda: rl.TableTask(np.full((2, 1, 2), 0.5), np.zeros((2, 1)), start=[1, 1]),
            "start must be",
        ),
        (
            lambda: rl.Randomize(rl.make("Pendulum-v1"), {"max_torque": (1, 2)}),
            "max_torque cannot be drawn",
        ),
    ],
)
def test_bad_tasks_are_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()
