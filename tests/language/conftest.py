from pathlib import Path

import numpy as np
import pytest
import tiny_models as tiny

import jaxrl_course as rl


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model(folder):
    return rl.language.load(folder)


@pytest.fixture(scope="session")
def adapted(folder, tmp_path_factory):
    return rl.language.load(tiny.write_adapter(tmp_path_factory.mktemp("adapter"), folder))


@pytest.fixture(scope="session")
def answers():
    """Of `transformers`, PEFT and TRL. `with_torch.py` makes them, and a slow test does so again."""
    return dict(np.load(Path(__file__).parent.parent / "fixtures" / "language" / "answers.npz"))
