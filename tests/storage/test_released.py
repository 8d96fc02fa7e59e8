"""What a release stored still opens, acts and resumes as it did. See released.py."""

import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from released import acts, own_code

import jaxrl_course as rl

ARCHIVE = ROOT / "tests" / "fixtures" / "format-1-archive.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    NOTES = json.load(archive.extractfile("notes.json"))


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", NOTES["folders"])
def test_a_released_folder(name, stored):
    noted, folder, own = NOTES["folders"][name], stored / name, own_code(name)
    result = rl.load(folder, **own)
    table = pd.read_csv(folder / "metrics.csv")
    pd.testing.assert_frame_equal(table, result.curves, check_dtype=False)
    assert result.finished != name.startswith("unfinished")
    state = result.state(1)
    result = rl.resume(folder, progress=False, **own)
    assert result.finished
    if "constrained" in name:  # Its cost goes on from the units that it was learned in.
        assert state.extra["cost_scaler"].moments == state.reward_scaler.moments
    if name == "unfinished-constrained":  # From there it is scaled apart, so the run differs.
        assert result.state(1).extra["cost_scaler"].moments.count == 32
        return
    np.testing.assert_allclose(result.returns, noted["returns"], atol=1e-4)

    obs = noted["obs"]
    obs = {k: np.array(x) for k, x in obs.items()} if isinstance(obs, dict) else np.array(obs)
    actions, outputs = acts(result.policy(1), obs)
    np.testing.assert_allclose(actions, noted["actions"], atol=1e-4)
    if name == "half-bounded":  # Its first action, from -2 to 6, is now scaled inside the agent.
        outputs = outputs * np.array([4, 1, 1, 1]) + np.array([2, 0, np.log(4), 0])
    np.testing.assert_allclose(outputs, noted["outputs"], atol=1e-4)


@pytest.mark.parametrize("name", ["monte-carlo", "q-learning"])
def test_a_released_folder_takes_more_steps_and_seeds(name, stored, tmp_path):
    folder = shutil.copytree(stored / name, tmp_path / name)
    before = rl.load(folder)
    result = rl.resume(folder, steps=5 * before.steps, seeds=3, progress=False)
    assert result.finished
    assert result.runs["steps"].min() >= 5 * before.steps
    assert set(result.runs["seed"]) > set(before.runs["seed"])


@pytest.mark.parametrize("name", NOTES["datasets"])
def test_a_released_dataset(name, stored):
    logs = rl.Dataset.load(stored / f"{name}.npz")
    assert logs.returns.tolist() == NOTES["datasets"][name]
    np.testing.assert_allclose(rl.replay_records(logs).reward, logs.reward, atol=1e-5)
