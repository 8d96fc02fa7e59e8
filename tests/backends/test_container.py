"""Limits on memory and CPU, read from a mock of Linux's files."""

import os

import pytest

import jaxrl_course as rl
from jaxrl_course.backends import container, hardware, startup

MIB = 2**20
LAYOUTS = {
    "v2, in a container": (
        "0::/",
        {"memory.max": 96 * MIB, "memory.stat": f"anon {32 * MIB}\nfile 99", "cpu.max": "250 100"},
    ),
    "v2, limited above the process's own group": (
        "0::/job/step",
        {
            "job/memory.max": 64 * MIB,
            "job/cpu.max": "3 1",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
        },
    ),
    "v1, mounted at the container's group": (
        "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/",
        {
            "memory/memory.limit_in_bytes": 80 * MIB,
            "memory/memory.stat": f"rss 1\ntotal_rss {16 * MIB}",
            "cpu/cpu.cfs_quota_us": 300_000,
            "cpu/cpu.cfs_period_us": 100_000,
        },
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine of 64 cores, with these control groups."""

    def build(groups, files):
        named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": groups, **named}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(container, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return build


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_containers_limits_are_honoured(machine, layout):
    machine(*LAYOUTS[layout])
    assert (hardware.host_memory(), startup.cpu_cores()) == (64 * MIB, 3)
    with pytest.raises(ValueError, match=r"51\.\d MiB is available. Lower buffer_size"):
        rl.run(rl.DQN(buffer_size=8 * 10**6), "GridWorld-v0", 100, 1)


def test_no_limit(machine):
    assert startup.cpu_cores() == 64  # no control groups at all
    unlimited = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    machine("2:cpu:/\n1:memory:/", unlimited | {"memory/memory.limit_in_bytes": 2**63 - 4096})
    assert startup.cpu_cores() == 64
    assert 64 * MIB < hardware.host_memory() < 2**50
