"""The limits that a Linux control group, such as a container or a cluster job, puts on us."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of all above them, in cgroup v1 and v2."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _read(*paths: Path) -> str:
    """The text of those of the files that exist."""
    texts = []
    for path in paths:
        with contextlib.suppress(OSError):
            texts.append(path.read_text().strip())
    return " ".join(texts)


def free_memory() -> float:
    """The bytes left under the tightest limit; infinite if there is none."""
    free = math.inf
    for group in _groups("memory"):
        limit = _read(group / "memory.max", group / "memory.limit_in_bytes")
        if limit.isdecimal():
            # Cached files count against the limit too, but the kernel gives them up when asked.
            words = _read(group / "memory.stat").split()
            held = dict(zip(words[::2], words[1::2], strict=False))
            free = min(free, max(0, int(limit) - int(held.get("anon", held.get("total_rss", 0)))))
    return free


def cpu_quota() -> float:
    """How many cores' worth of time the tightest quota allows; infinite if there is none."""
    cores = math.inf
    for group in _groups("cpu"):
        words = _read(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        quota, _, period = words.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores = min(cores, int(quota) / int(period))
    return cores
