"""Cached programs give way before the process runs out of memory mappings."""

import sys

import jax.numpy as jnp
import pytest
from helpers import assert_identical, quiet

import jaxrl_course as rl
from jaxrl_course.backends import compiling, lapack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the limit.")


def mappings():
    return len(compiling._MAPPINGS.read_bytes().splitlines())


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


def test_the_program_that_room_was_made_for_is_kept(tmp_path, monkeypatch):
    (limit := tmp_path / "limit").write_text("1")
    monkeypatch.setattr(compiling, "_MOST_MAPPINGS", limit)
    lowered, lower = [], lapack.lower
    monkeypatch.setattr(lapack, "lower", lambda *x: lowered.append(1) or lower(*x))
    factor = lapack.jit(lambda x: jnp.linalg.cholesky(x), static=())
    for _ in range(3):
        assert factor(jnp.array([[4.0]])).item() == 2
    assert len(lowered) <= 1  # An accelerator needs none.
