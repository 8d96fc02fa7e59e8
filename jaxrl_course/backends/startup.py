"""The one place that touches JAX's global settings. Importing it does not import JAX."""

import contextlib
import math
import os
import sys
import time
from pathlib import Path

from jaxrl_course.backends import container

BEGAN_NS = time.time_ns()  # Nearly every module is imported after this.
_DEVICES = "JAX_NUM_CPU_DEVICES"
_asked: dict[str, str] = {}  # what `use_every_core` has put in the environment


def cpu_cores() -> int:
    """The cores this process may run on, or as many as its container's quota keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, container.cpu_quota()))


def use_every_core() -> None:
    """Ask for one CPU device a core, unless the user chose a count or JAX is running.

    If JAX is not imported yet, the request waits in the environment, where JAX will read it.
    """
    if devices_were_chosen():
        return
    if jax := sys.modules.get("jax"):
        with contextlib.suppress(RuntimeError):  # Already running: one device is slower, not wrong.
            jax.config.update("jax_num_cpu_devices", cpu_cores())
    else:
        os.environ[_DEVICES] = _asked[_DEVICES] = str(cpu_cores())


def restore_environment() -> None:
    """Call it once JAX is imported, so that the user's child processes inherit no count of ours."""
    if _asked and _asked.pop(_DEVICES) == os.environ.get(_DEVICES):
        del os.environ[_DEVICES]


def devices_were_chosen() -> bool:
    jax = sys.modules.get("jax")
    chosen = jax.config.values["jax_num_cpu_devices"] != -1 if jax else _DEVICES in os.environ
    return chosen or "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")


def own_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl-course"


def use_compilation_cache() -> None:
    """Keep compiled programs on disk, unless the user set a cache of their own."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(own_cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
