"""The one place that touches JAX's global settings."""

import contextlib
import math
import os
from pathlib import Path

import jax

from jaxrl_course.backends import container


def cpu_cores() -> int:
    """The cores this process may run on, or as many as its container's quota keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, container.cpu_quota()))


def use_every_core() -> None:
    """Ask for one CPU device a core, unless the user chose a count or JAX is running."""
    if not devices_were_chosen():
        with contextlib.suppress(RuntimeError):  # Already running: one device is slower, not wrong.
            jax.config.update("jax_num_cpu_devices", cpu_cores())


def devices_were_chosen() -> bool:
    chosen = jax.config.values["jax_num_cpu_devices"] != -1
    return chosen or "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")


def use_compilation_cache() -> None:
    """Keep compiled programs on disk, unless the user set a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxrl-course"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
