"""The command keeps finished programs, and uses one only while nothing it was made from has changed."""

import json
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import Probes

import jaxrl_course as rl
from jaxrl_course.backends import startup
from jaxrl_course.compiled import program_cache

# The command, which ends by saying how many programs it built.
COUNTING = """
import sys
from jaxrl_course.cli.main import main
from jaxrl_course.compiled import program
build, built = program._build, []
program._build = lambda *recipe: built.append(1) or build(*recipe)
main()
print(len(built))
"""
TRAIN = "train ppo CartPole-v1 --hidden 8 --steps 2048 --eval-episodes 4 --seeds 2 --json"


def test_a_second_start_builds_nothing_and_gives_the_same_result(tmp_path):
    def start(*more):
        command = [sys.executable, "-c", COUNTING, *TRAIN.split(), *more]
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        *printed, built = subprocess.check_output(command, env=variables, text=True).splitlines()
        return json.loads("".join(printed))["returns"], int(built)

    returns, built = start()
    assert built == 1
    assert start() == (returns, 0)
    other, built = start("--task", "force_mag=1.0")  # A float is an argument of the program.
    assert built == 0
    assert other != returns


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "_folder", tmp_path / "programs")
    monkeypatch.setattr(startup, "BEGAN_NS", 2**63)
    return tmp_path / "programs"


def is_kept(key, value="a program"):
    """Whether an earlier call has left it there."""
    made = []
    assert program_cache.kept(key, lambda: made.append(1) or value) == value
    return not made


def test_the_key_holds_static_settings_and_jaxs_own(folder, monkeypatch):
    def key(agent, task):
        return jax.tree.structure((agent, task))

    usual = key(rl.PPO(), rl.make("CartPole-v1"))
    assert [is_kept(usual), is_kept(key(rl.PPO(gamma=0.5), rl.make("CartPole-v1")))] == [
        False,
        True,
    ]
    assert not is_kept(key(rl.PPO(activation="elu"), rl.make("CartPole-v1")))
    assert not is_kept(key(rl.PPO(), rl.make("Acrobot-v1")))
    with jax.default_matmul_precision("highest"):
        assert not is_kept(usual)
    for name, value in ("XLA_FLAGS", "--xla_cpu_max_isa=AVX"), ("JAXRL_STRATEGY", "accelerator"):
        monkeypatch.setenv(name, value)
        assert not is_kept(usual)


def test_an_edit_to_any_loaded_module_makes_it_again(folder, tmp_path, monkeypatch):
    source = tmp_path / "a_library.py"
    source.write_text("GRAVITY = 9.8")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("a_library")
    try:
        assert [is_kept(1), is_kept(1)] == [False, True]
        before = source.stat()
        while source.stat().st_ctime_ns == before.st_ctime_ns:
            source.write_text("GRAVITY = 1.6")
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert [is_kept(1), is_kept(1)] == [False, True]
        # Had this process begun before the edit, it might hold the old code.
        monkeypatch.setattr(startup, "BEGAN_NS", before.st_ctime_ns)
        assert [is_kept(2), is_kept(2)] == [False, False]
    finally:
        del sys.modules["a_library"]


@pytest.mark.parametrize("part", [Probes(), lambda: 0, is_kept])
def test_nothing_is_kept_for_a_users_code(folder, part):
    assert [is_kept(jax.tree.structure(rl.PPO()), 1), is_kept([part]), is_kept([part])] == [
        False
    ] * 3
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-9], lambda x: x.replace(b"m", b"n")]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    is_kept(1)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_kept(1), is_kept(1)] == [False, True]


def test_a_folder_that_others_can_write_is_not_read(folder, monkeypatch):
    is_kept(1)
    folder.chmod(0o777)
    monkeypatch.setattr(pickle, "loads", lambda _: pytest.fail("read"))
    assert not is_kept(1)


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    is_kept(0)
    (first,) = folder.iterdir()
    is_kept(1)
    for entry in folder.iterdir():
        os.utime(entry, (1, 1) if entry == first else (2, 2))
    assert is_kept(0)
    monkeypatch.setattr(program_cache, "MOST_BYTES", 2.5 * first.stat().st_size)
    is_kept(2)
    assert [is_kept(0), is_kept(2), is_kept(1)] == [True, True, False]


@pytest.mark.parametrize(("function", "builds"), [(jax.numpy.sin, 1), (jax.numpy.linalg.inv, 2)])
def test_a_function_comes_back_unless_it_calls_out_of_xla(folder, function, builds):
    x, made = np.eye(2, dtype=np.float32) * 2, []

    def make():
        made.append(jax.jit(lambda x: function(x)).lower(x).compile())
        return made[-1]

    first, second = (program_cache.kept("key", make)(x) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(made) == builds
