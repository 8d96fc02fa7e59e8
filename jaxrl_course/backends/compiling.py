"""How hard XLA works on each program, and when old ones must go.

On a CPU, compiling often takes longer than training.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax

from jaxrl_course.backends.hardware import Hardware

_LEVEL = "xla_backend_optimization_level"
# Beside the kernel, only short sums are left, and XLA's library for them is slow to start.
_NO_LIBRARY_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
# They take half the time to compile. JAX 0.11 aborts if it is asked for them.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def make_room_to_compile() -> None:
    """Forget the cached programs once the process has used half of its memory mappings.

    A robot's program for a CPU takes thousands. Linux allows 65,530 by default, and XLA crashes
    when it needs more.
    """
    with contextlib.suppress(OSError):  # Other systems have no such limit.
        if 2 * _MAPPINGS.read_bytes().count(b"\n") > int(_MOST_MAPPINGS.read_text()):
            jax.clear_caches()


def compile_program(
    lowered: jax.stages.Lowered, *, platform: str, hardware: Hardware, brief: bool, native: bool
) -> Any:
    """A `brief` program has little to do. In a `native` one, the kernel does most of the work.

    XLA's own code matters little in either, so it is optimised less.
    """
    if hardware.command_buffers is not None:
        return lowered.compile({"xla_gpu_enable_command_buffer": hardware.command_buffers})
    if platform != "cpu" or not (brief or native):
        return lowered.compile()
    options: dict[str, Any] = dict(_NO_LIBRARY_SUMS) if native else {}
    chosen = _LEVEL in os.environ.get("XLA_FLAGS", "")
    if not (chosen or jax.config.values["jax_disable_most_optimizations"]):
        options[_LEVEL] = 0 if brief else 1
    if jax.__version_info__ < (0, 11):
        options |= _OLDER_EMITTERS
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # A later XLA may drop an option.
        return lowered.compile(options)
    return lowered.compile()
