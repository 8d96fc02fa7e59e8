"""Cached programs give way before the process runs out of memory mappings."""

import sys

import pytest
from helpers import assert_identical, quiet

import jaxrl_course as rl
from jaxrl_course.backends import compiling


def mappings():
    return len(compiling._MAPPINGS.read_bytes().splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the limit.")
def test_many_programs_stay_under_the_limit(tmp_path, monkeypatch):
    def train(width):
        return quiet(rl.A2C(hidden=(width,), num_envs=2, rollout_length=4), "GridWorld-v0", 8)

    first, before = train(1), mappings()
    train(2)
    each = mappings() - before
    (limit := tmp_path / "limit").write_text(str(2 * before))
    monkeypatch.setattr(compiling, "_MOST_MAPPINGS", limit)
    for width in (3, 4, 5):
        train(width)
    assert mappings() < before + 2 * each  # With all of them kept, it would be four times `each`.
    assert_identical(first, train(1))
