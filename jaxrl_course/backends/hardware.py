"""How this machine's devices are used."""

import jax
import psutil

from jaxrl_course.backends import container


def describe_devices() -> str:
    """A phrase such as `cpu (2 devices)`."""
    count, device = jax.device_count(), jax.devices()[0]
    kind = "" if device.platform == "cpu" else f" {device.device_kind}"
    return f"{device.platform} ({count}{kind} device{'s' * (count > 1)})"


def host_memory() -> int:
    """What this process can still allocate, within its own and its container's limits."""
    limits, process = [psutil.virtual_memory().available, container.free_memory()], psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(cap - process.memory_info().vms)
    return int(min(limits))


def device_memory() -> int:
    """What training may use: most of one accelerator's memory, or of the host's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(0.8 * (stats.get("bytes_limit") or host_memory()))
