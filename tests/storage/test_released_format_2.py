"""What release 50957f8 stored still opens, acts and resumes as it did. See released_format_2.py."""

import json
import tarfile

import jax
import numpy as np
import pandas as pd
import pytest
import released_format_2 as released
from helpers import ROOT
from released import acts

import jaxrl_course as rl

pytestmark = pytest.mark.filterwarnings("ignore:A Gymnasium environment cannot be saved")
ARCHIVE = ROOT / "tests" / "fixtures" / "format-2-archive.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    NOTES = json.load(archive.extractfile("notes.json"))


@pytest.fixture
def stored(tmp_path):
    def extract(name):
        with tarfile.open(ARCHIVE) as archive:
            members = [x for x in archive if x.name.split("/")[0] == name]
            archive.extractall(tmp_path, members, filter="data")
        return tmp_path / name

    return extract


def assert_acts(policy, noted, which="acts"):
    obs = noted["obs"]
    obs = {k: np.array(x) for k, x in obs.items()} if isinstance(obs, dict) else np.array(obs)
    for found, right in zip(acts(policy, obs), noted[which], strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-3, atol=1e-3)


def assert_table(path, table):
    saved = pd.read_csv(path)
    pd.testing.assert_frame_equal(saved.astype(float), table[saved.columns].astype(float))


@pytest.mark.parametrize("name", NOTES["folders"])
def test_a_run_folder(name, stored):
    if name == "jumanji":
        pytest.importorskip("jumanji")
    noted, folder, own = NOTES["folders"][name], stored(name), released.own_code(name)
    result = rl.load(folder, **own)
    assert result.finished != name.startswith("unfinished")
    assert_table(folder / "metrics.csv", result.curves)
    assert_table(folder / "runs.csv", result.runs)
    if "best_acts" in noted:
        assert_table(folder / "evaluations.csv", result.evaluations)
    assert jax.tree.leaves(result.state(0).params)

    rl.resume(folder, progress=False, **own)
    result = rl.load(folder, **own)
    assert result.finished
    np.testing.assert_allclose(result.returns, noted["returns"], atol=1e-3)
    if name == "unfinished-gymnasium-function":  # Its actions are integers, and now get rounded.
        noted = noted | {"acts": [np.round(noted["acts"][0]), noted["acts"][1]]}
    assert_acts(result.policy(1), noted)
    if "best_acts" in noted:
        assert_acts(result.policy(1, best=True), noted, "best_acts")


@pytest.mark.parametrize("name", ["unfinished-bytes", "unfinished-frames", "unfinished-nnx-class"])
def test_a_policy_file(name, stored):
    network = released.own_code(name).get("network")
    assert_acts(rl.Policy.load(stored(f"{name}.npz"), network=network), NOTES["folders"][name])


def test_a_clone_of_a_table(stored):
    logs, clone = rl.Dataset.load(stored("logs.npz")), rl.load(stored("stand-in"))
    np.testing.assert_equal(clone.agent().dataset.settings(), logs.settings())
    np.testing.assert_allclose(clone.policy(1).outputs(logs.obs)[0], NOTES["stand-in"], atol=1e-4)


@pytest.mark.parametrize("name", ["search", "unfinished-search"])
def test_a_search(name, stored):
    trials = pd.read_csv(stored("search") / "trials.csv")
    study = released.search(stored(name))
    pd.testing.assert_frame_equal(study.trials, trials, check_dtype=False)
    assert study.best == pytest.approx(NOTES["search"]["best"])
    np.testing.assert_allclose(study.confirmed.returns, NOTES["search"]["confirmed"], atol=1e-4)


def test_a_suite(stored):
    folder = stored("suite")
    table, saved = pd.read_csv(folder / "table.csv"), set(folder.glob("runs/*/*/checkpoints/*/*"))
    released.suite(folder)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "table.csv"), table)
    assert set(folder.glob("runs/*/*/checkpoints/*/*")) == saved
    assert (folder / "curves.png").exists()
