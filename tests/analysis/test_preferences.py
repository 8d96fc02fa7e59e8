import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, quiet, random_policy
from make_sample import WEIGHTS, sample
from pytest import approx
from sklearn.linear_model import LogisticRegression

import jaxrl_course as rl
from jaxrl_course import preferences
from jaxrl_course.envs import tool_use
from jaxrl_course.rollout.replay import Batch

CLEAN = "id,chosen_a,chosen_b,rejected_a,rejected_b\nx,1.5,2,0.25,3\ny,4,0.5,1,1\n"


def test_bradley_terry():
    assert rl.RewardModel(layers=(), weights=np.ones(1)).probability([3.0], [1.0]) == approx(
        0.881, abs=5e-4
    )


def test_the_linear_model_is_logistic_regression_and_finds_the_true_weights(jaxrl, tmp_path):
    report = json.loads(
        jaxrl("reward-model", preferences.sample_file(), "--test-fraction", 0, "--json")[1]
    )
    chosen, rejected, _ = preferences.read_comparisons(preferences.sample_file())
    x = np.concatenate([chosen - rejected, rejected - chosen])
    theirs = (
        LogisticRegression(C=1e9, fit_intercept=False, tol=1e-8)
        .fit(x, np.arange(len(x)) < len(chosen))
        .coef_[0]
    )
    assert list(report["weights"].values()) == approx(theirs, abs=1e-3)
    assert report["held_out_accuracy"] is None
    assert report["weights"] == approx(WEIGHTS, abs=0.1)
    report = json.loads(
        jaxrl("reward-model", "--sample", "--json", "--plot", tmp_path / "a.png")[1]
    )
    assert (report["held_out_count"], report["held_out_accuracy"]) == (500, approx(0.82, abs=0.04))


def test_weights_are_in_the_features_own_units():
    chosen, rejected, _ = preferences.read_comparisons(preferences.sample_file())
    units = np.array([1000, 1, 1e-3, 0])
    plain, scaled = (
        preferences.fit_reward_model(chosen[:300] * x, rejected[:300] * x).model.weights
        for x in (units > 0, units)
    )
    np.testing.assert_allclose(scaled * units, plain, atol=1e-5)


@pytest.mark.parametrize("count", [3000, 30_000])
def test_bootstrap_intervals_have_the_width_that_theory_gives(count):
    table = sample(count).to_numpy()[:, 1:].astype(float)
    fit = preferences.fit_reward_model(table[:, :4], table[:, 4:], test_fraction=0)
    x, p = table[:, :4] - table[:, 4:], fit.probabilities
    errors = np.sqrt(np.diag(np.linalg.inv((x.T * p * (1 - p)) @ x)))
    np.testing.assert_allclose(
        np.ptp(list(fit.intervals.values()), axis=1), 3.92 * errors, rtol=0.2
    )


def test_separable_data_gives_finite_weights():
    with pytest.warns(UserWarning, match="separable"):
        fit = preferences.fit_reward_model(np.arange(1.0, 21)[:, None], np.zeros((20, 1)))
    assert 0 < fit.weights["0"] < 100
    assert fit.held_out_accuracy == 1


def test_a_neural_model_learns_what_a_linear_one_cannot():
    pair = np.random.default_rng(0).normal(50, 10, (2, 2000, 1))
    pair = np.take_along_axis(pair, np.abs(pair - 50).argsort(0), 0)
    assert preferences.fit_reward_model(*pair).held_out_accuracy < 0.6
    assert preferences.fit_reward_model(*pair, hidden=(16,)).held_out_accuracy > 0.93


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("chosen_a", " Chosen A ").replace("rejected_b", "REJECTED_B"),
        CLEAN.replace("\nx", "\n\n,,,,\n  \nx") + "\n\n",
        "Ratings, March\n\n" + CLEAN,
        CLEAN.replace("1.5", '"1,5"').replace("0.25", '"0,25"').replace("0.5", '"0,5"'),
        CLEAN.replace("\n", ",\n").replace("x,", '"two\nlines",'),
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    chosen, rejected, features = preferences.read_comparisons(tmp_path / "a.csv")
    assert (chosen.tolist(), rejected.tolist(), features) == (
        [[1.5, 2], [4, 0.5]],
        [[0.25, 3], [1, 1]],
        ["a", "b"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("rejected_b", "other"), "column rejected_b is missing"),
        (CLEAN.replace("id", "chosen_a"), "chosen_a appears twice"),
        ("Title\n" + CLEAN.replace("\ny,4", "\n\ny,"), "row 5, column chosen_a: the cell is empty"),
        (CLEAN.replace("0.25", "good"), "row 2, column rejected_a: 'good'"),
        (CLEAN.replace("0.25", "inf"), "row 2, column rejected_a"),
        (CLEAN.replace("4,", '"1,234",'), "row 3, column chosen_a: the comma"),
        (CLEAN.replace("1.5", "1,5"), "row 2 has more cells"),
        (CLEAN.replace(".", ","), "does not fit its header"),
        (CLEAN + "Total,9,2.5,1.25,4\n", "row 4 looks like a row of totals"),
        (CLEAN.split("\n")[0], "no rows"),
        ("", "no header"),
        (CLEAN.encode() + b"\x81\x8d\xff", "not text"),
    ],
)
def test_a_faulty_table_is_named(text, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=message):
        preferences.read_comparisons(tmp_path / "a.csv")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(600 * 2**20)
    with pytest.raises(ValueError, match="limit for csv is 512 MiB"):
        preferences.read_comparisons(tmp_path / "a.csv")


def test_a_workbook_with_a_codebook_and_notes(tmp_path):
    path, table = tmp_path / "a.xlsx", sample(20)
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"column": table.columns, "meaning": "a score"}).to_excel(
            book, sheet_name="Codebook"
        )
        table.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
        pd.DataFrame().to_excel(book, sheet_name="Notes")
    np.testing.assert_array_equal(preferences.read_comparisons(path).chosen, table.iloc[:, 1:5])
    with pd.ExcelWriter(path, mode="a") as book:
        table[:5].to_excel(book, sheet_name="Pilot")
    with pytest.raises(ValueError, match="Data, Pilot"):
        preferences.read_comparisons(path)
    assert len(preferences.read_comparisons(path, "pilot").chosen) == 5


@pytest.mark.trains
def test_rlhf_and_dpo_approach_the_closed_form_from_the_same_pairs():
    task = rl.make("Tokens-v0", vocabulary=4, max_steps_in_episode=3)
    chosen, rejected = preferences.sample_comparisons(task, 100_000)
    model = preferences.fit_reward_model(
        task.features(chosen), task.features(rejected), hidden=(32,)
    ).model
    rlhf = quiet("ppo", task.replace(reward_model=model), eval_episodes=0)
    dpo = quiet(rl.DPO(chosen=chosen, rejected=rejected, hidden=(32,)), task, 4000, eval_episodes=0)
    best = preferences.optimal_probabilities(task, 0.5)
    policies = {"reference": None, "rlhf": rlhf.policy(), "dpo": dpo.policy()}
    distance = {
        k: np.abs(preferences.sequence_probabilities(task, x) - best).sum() / 2
        for k, x in policies.items()
    }
    print(f"SCORE total variation from the optimum: {distance}")
    assert max(distance["rlhf"], distance["dpo"]) < 0.05 < 0.3 < distance["reference"]


def test_a_weak_reward_model_can_be_over_optimised():
    task = rl.make("Tokens-v0")
    model = preferences.fit_reward_model(
        *map(task.features, preferences.sample_comparisons(task, 3000))
    ).model
    task = task.replace(reward_model=model)
    gentle, hard = (
        preferences.measure_policy(task, preferences.optimal_probabilities(task, x))
        for x in (0.3, 0.02)
    )
    assert hard["learned_reward"] > gentle["learned_reward"] > 0
    assert hard["true_reward"] < 0 < gentle["true_reward"]


def test_only_a_softmax_policy_adds_the_reference_logits():
    task = rl.make("Tokens-v0", vocabulary=2)
    obs = jax.device_get(task.reset(KEY)[1]) | {"reference_logits": np.array([5.0, 0.0])}
    layer = {"Dense_0": {"kernel": np.zeros((10, 2)), "bias": np.array([0.0, 1.0])}}
    for agent in (rl.DQN(hidden=()), rl.PQN(hidden=())):
        policy = agent.policy(task, rl.State(layer))
        assert (policy.outputs(obs)[0].tolist(), policy.act(obs)) == ([0, 1], 1)
    row = jax.tree.map(lambda x: x[None], obs)
    steps, state = Batch(row, None, np.zeros(1), np.ones(1), row), rl.State(layer, target=layer)
    assert rl.DQN(hidden=()).prepare(task, state, steps, 1.0).target == 1
    softmax = rl.GRPO(hidden=()).policy(task, rl.State(layer))
    for policy in (softmax, softmax._with_epsilon(0.0)):
        assert (policy.outputs(obs)[0].tolist(), policy.act(obs)) == ([5, 1], 0)


TOOLS = rl.make("ToolUse-v0")


@pytest.mark.parametrize("ratio", ["token", "turn"])
def test_only_the_policys_own_tokens_have_a_gradient(ratio):
    agent = rl.GRPO(hidden=(4,), ratio=ratio)
    episodes = jax.jit(lambda: agent.play(TOOLS, agent.init(TOOLS, KEY), KEY))()
    logits = episodes.steps.output + 0.01 * jax.random.normal(KEY, episodes.steps.output.shape)
    gradient, _ = jax.grad(agent.loss, 1, has_aux=True)(
        random_policy(TOOLS).head, logits, episodes, jnp.linspace(-1, 1, 64)
    )
    own = np.asarray(episodes.valid) & (np.array(tool_use.SOURCES * 4) == "policy")[:, None]
    assert not gradient[~own].any()
    assert gradient[own].any(-1).all()


def test_a_group_shares_its_start():
    agent, task = rl.GRPO(hidden=(4,), groups=3, group_size=4), rl.make("SpeedLimit-v0")
    steps = jax.jit(lambda: agent.play(task, agent.init(task, KEY), KEY).steps)()
    assert [
        len(set(x.tolist()))
        for x in (*steps.obs[0].reshape(3, 4), steps.obs[0, :, 0], steps.action[0, :, 0])
    ] == [1, 1, 1, 3, 12]


@pytest.mark.parametrize(
    ("ratio", "seeds"),
    [("token", 4), *(pytest.param(x, 16, marks=pytest.mark.slow) for x in ("token", "turn"))],
)
@pytest.mark.trains
def test_grpo_learns_to_use_the_tool(ratio, seeds):
    agent, steps = rl.preset("grpo", TOOLS, ratio=ratio), rl.preset_steps("grpo", TOOLS)
    result = quiet(agent, TOOLS, steps, range(1000, 1000 + seeds))
    print(f"SCORE grpo {ratio}: {result.runs['success'].tolist()}")
    assert result.runs["success"].mean() >= 0.95
    assert 0 < result.curves["groups_without_signal"].max() <= 1


@pytest.mark.slow
def test_a_repeatable_bonus_teaches_a_loop_and_a_first_visit_bonus_does_not():
    task = rl.Bonus(TOOLS, 0.5, on="inspections")
    runs = quiet("grpo", task, seeds=range(1000, 1016), sweep={"repeatable": [False, True]}).runs
    print("SCORE", runs.groupby("repeatable")[["inspections", "success"]].mean())
    assert runs["inspections"][:16].max() < 1.5
    assert runs["inspections"][16:].min() >= 3


def first_turn():
    state, step = TOOLS.step(TOOLS.reset(KEY)[0], jnp.array(0), KEY)
    return state, step.obs


def test_one_action_two_spellings():
    policy = random_policy(TOOLS)
    scores = policy.network.scores.at[:3].set(jnp.log(jnp.array([0.25, 0.35, 0.4])))
    policy = policy.replace(network=policy.network.replace(scores=scores))
    spellings = [[tool_use.INSPECT], [tool_use.LOOK]]
    assert preferences.action_probability(TOOLS, policy, *first_turn(), spellings) == approx(0.6)
    spellings = [[*x, tool_use.LEFT] for x in spellings]
    assert preferences.action_probability(TOOLS, policy, *first_turn(), spellings) == approx(0.3)


def test_branches_share_their_random_numbers():
    actions = [tool_use.INSPECT, tool_use.LOOK, tool_use.OPEN]
    inspect, look, opened = preferences.branch(
        TOOLS, random_policy(TOOLS), *first_turn(), actions, KEY, continuations=500, time=1
    )
    assert (inspect == look).all()
    assert inspect.std() > 0.3
    assert set(opened.tolist()) == {0, 1}
