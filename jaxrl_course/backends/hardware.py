"""How this machine's devices are used."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import psutil

from jaxrl_course.backends import container, startup
from jaxrl_course.backends.cpu import library
from jaxrl_course.core.errors import InputError

STRATEGY = "JAXRL_STRATEGY"  # "accelerator" makes a CPU work as one would, to test that path
MARGIN = 1.1  # over XLA's figure for memory, for the gaps between allocations
_chosen: contextvars.ContextVar[Any] = contextvars.ContextVar("hardware", default=None)
startup.restore_environment()


class Hardware(NamedTuple):
    """The choices that differ between kinds of device."""

    batches_runs: bool  # a device trains its runs together, under `vmap`, and not in turn
    shares_memory: bool  # the devices divide one memory, the host's
    waits_for_host: bool  # at each branch, and on each trip of a loop of unknown length
    kernel: str | None = None  # on a CPU, the build of the native kernel in use, or `library.OFF`
    # A device that takes its runs in turn copies each state on the way, so a larger batch is waste.
    bytes_in_turn: int = 32 * 2**20
    # Below this many steps an iteration, summing gradients across devices costs more than it saves.
    steps_to_spread: int = 4096
    # With the kernel, a few runs at a time share the cost of starting each small operation. More
    # runs than this, or more bytes of temporary arrays, fall out of the cache.
    runs_in_block: int = 16
    bytes_in_block: int = 12 * 2**20
    works_ahead: bool = False  # it trains the next chunk while the host reports or saves the last
    saves_launches: bool = False  # by joining small arrays, and by thin products that fuse
    # The most operations in one trip of an unrolled loop. A longer trip is slow to compile.
    unrolled_steps: int = 0
    unrolled_updates: int = 0
    numbers_in_a_launch: int = 64  # that could be computed in the time it takes to start one
    ticks_between_waits: int = 1  # when whole episodes are played
    steps_per_call: int = 64  # of each env, in one call of a program whose loops are all fixed
    command_buffers: str | None = None  # what a GPU records and replays; None is XLA's choice

    @staticmethod
    def current() -> "Hardware":
        hardware = Hardware.current_without_kernel()
        return hardware._replace(kernel=library.chosen()) if hardware is CPU else hardware

    @staticmethod
    def current_without_kernel() -> "Hardware":
        forced = os.environ.get(STRATEGY, "").strip().lower()
        if forced not in ("", "accelerator"):
            raise InputError(f"{STRATEGY} is {forced!r}, but it can only be accelerator, or unset.")
        if _chosen.get() is not None:
            return _chosen.get()
        if jax.default_backend() != "cpu":
            return ACCELERATOR
        return ACCELERATOR._replace(shares_memory=True) if forced else CPU

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make these the current choices."""
        before = _chosen.set(self)
        try:
            yield
        finally:
            _chosen.reset(before)

    def vectorizes(self, tiny: bool) -> bool:
        """Whether to `vmap` over runs. Where a run's arrays are `tiny`, it pays on any device."""
        return tiny or self.batches_runs

    def block(self, runs: int, work_bytes: int) -> int:
        """How many of a core's `runs` to train together: a size that leaves few empty places."""
        most = max(1, min(runs, self.runs_in_block, self.bytes_in_block // work_bytes))
        return min(range(most, most // 2, -1), key=lambda size: -runs % size)

    def spreads(
        self, devices: int, num_envs: int, steps_per_iteration: int, threaded: bool
    ) -> bool:
        """Whether one run is large enough to use every device on its own.

        It is `threaded` if most of its work is the kernel's, which can use a second core for less
        than a second device costs.
        """
        if threaded and devices == 2 and jax.process_count() == 1:
            return False
        return (
            devices > 1 and num_envs % devices == 0 and steps_per_iteration >= self.steps_to_spread
        )

    def largest_batch(self, available: int, run_bytes: int, state_bytes: int, tiny: bool) -> int:
        """How many runs to train at once, over all devices."""
        devices = jax.device_count()
        runs = available // run_bytes * (1 if self.shares_memory else devices)
        if not self.vectorizes(tiny):
            runs = min(runs, devices * max(1, self.bytes_in_turn // state_bytes))
        return runs


CPU = Hardware(batches_runs=False, shares_memory=True, waits_for_host=False)
ACCELERATOR = Hardware(
    batches_runs=True,
    shares_memory=False,
    waits_for_host=True,
    works_ahead=True,
    saves_launches=True,
    unrolled_steps=1600,
    unrolled_updates=8000,
    numbers_in_a_launch=2**18,
    ticks_between_waits=16,
)


def describe_devices() -> str:
    """A phrase such as `cpu (2 devices, avx2 kernel)`."""
    count, device = jax.device_count(), jax.devices()[0]
    kind = "" if device.platform == "cpu" else f" {device.device_kind}"
    hardware = Hardware.current()
    note = "" if hardware.kernel is None else f", {library.describe(hardware.kernel)}"
    note += ", as an accelerator" if hardware.waits_for_host and not kind else ""
    if not (kind or startup.devices_were_chosen()) and count < startup.cpu_cores():
        note += "; to use every core, import jaxrl_course before JAX starts"
    return f"{device.platform} ({count}{kind} device{'s' * (count > 1)}{note})"


def host_memory() -> int:
    """What this process can still allocate, within its own and its container's limits."""
    limits, process = [psutil.virtual_memory().available, container.free_memory()], psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(cap - process.memory_info().vms)
    return int(min(limits))


def device_memory() -> int:
    """What training may use: what is free on the fullest accelerator, or most of the host's."""
    each = [device.memory_stats() or {} for device in jax.local_devices()]
    free = [x["bytes_limit"] - x.get("bytes_in_use", 0) for x in each if x.get("bytes_limit")]
    return min(free, default=int(0.8 * host_memory()))
