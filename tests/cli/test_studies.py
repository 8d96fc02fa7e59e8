"""A study from the command line."""

import json

import pandas as pd
import pytest

import jaxrl_course as rl

Q = ("q-learning", "GridWorld-v0", "--steps", "600", "--seeds", "2")


@pytest.fixture
def as_json(jaxrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status, out, error = jaxrl(*arguments, "--json")
        assert status == 0, error
        return json.loads(out)

    return call


def test_watch_extend_export_and_start_again(jaxrl, as_json):
    first = as_json("train", *Q, "--evaluations", 3, "--out", "a", "--plot", "a/curves.png")
    assert [row["step"] for row in first["evaluations"]] == [200, 400, 600] * 2
    longer = as_json("resume", "a", "--steps", "1e4", "--seeds", 3)
    assert (longer["steps"], len(longer["best_returns"])) == (10_000, 3)

    assert jaxrl("export", "a", "--run", 1, "--best", "--out", "best.npz")[0] == 0
    assert rl.Policy.load("best.npz") == rl.load("a").policy(1, best=True)
    again = as_json("train", *Q[:2], "--steps", 1, "--start-from", "best.npz")
    assert again["returns"][0] > 9 > as_json("train", *Q[:2], "--steps", 1)["returns"][0]


def test_variants(as_json):
    found = as_json("train", *Q, "--variant", "gamma=0.5", "--variant", "gamma=0.9, slip=0.1")
    assert [(row["gamma"], row["slip"]) for row in found["summary"]] == [(0.5, 0), (0.9, 0.1)]


def test_tune(as_json):
    search = ("--search", "learning-rate=1e-3:1:log", "--search", "gamma=0.9,0.99")
    found = as_json(
        "tune", *Q, *search, "--epsilon", 0.3, "--trials", 8, "--confirm", 5, "--out", "t"
    )
    assert {row["gamma"] for row in found["trials"]} == {0.9, 0.99}
    assert len(pd.read_csv("t/trials.csv")) == 8
    assert rl.load("t/confirmed").agent() == rl.preset(*Q[:2], epsilon=0.3, **found["best"])
    assert [row["runs"] for row in found["summary"]] == [5, 5]


def test_suite(as_json):
    agents = ("--agents", "sarsa", "q-learning,gamma=0.5,name=Q, short-sighted")
    tasks = (
        "GridWorld-v0,reference=-10:10",
        "GridWorld-v0,slip=0.2,steps=300,reference=0:5,name=Ice",
    )
    found = as_json("suite", *agents, "--tasks", *tasks, *Q[2:], "--out", "s")
    assert found["references"] == {"GridWorld-v0": [-10, 10], "Ice": [0, 5]}
    assert [row["name"] for row in found["rows"]] == ["sarsa", "Q, short-sighted"]
    last = rl.load("s/" + pd.read_json("s/suite.json", typ="series")["runs"][-1]["folder"])
    assert (last.agent().gamma, last.task().slip, last.steps) == (0.5, 0.2, 300)


SUITE = ("suite", "--out", "s", "--tasks", "GridWorld-v0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", *Q, "--variant", "gamma=0.5", "--sweep", "slip=0,1"), "not both"),
        (("train", *Q, "--start-from", "missing.npz"), "missing.npz"),
        (("train", *Q, "--start-from", "notes.txt"), "is not a policy"),
        (("export", "notes.txt", "--out", "policy.pt"), "must end in .npz or .onnx"),
        (("export", "notes.txt", "--out", "policy.npz"), "is not a policy"),
        (("tune", *Q, "--search", "gamma=0.9:0.99:lin"), "A range for gamma"),
        ((*SUITE, "--agents", "sarsa,td"), "put spaces between"),
        ((*SUITE, "--agents", "sarsa", "sarsa"), "have one name"),
        ((*SUITE, "--agents", "sarsa,gama=1"), "Nearest: gamma"),
        ((*SUITE, "--agents", "sarsa,steps=1"), "Unknown SARSA setting 'steps'"),
        ((*SUITE, "Bandit-v0,reference=0:1", "--agents", "ucb"), "no (low, high) for GridWorld-v0"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, jaxrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    status, _, error = jaxrl(*arguments)
    assert (status, error.count("\n"), message in error) == (2, 1, True), error
