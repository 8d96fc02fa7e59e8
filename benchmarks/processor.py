"""The processor's limit, and a way to hold every side of a comparison to the same instructions."""

import ctypes
import functools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxrl_course.backends.cpu import library
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.startup import cpu_cores

HERE = Path(__file__).resolve().parent
FLAGS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"]}
TRIPS = 10**8  # about a fifth of a second


@functools.cache
def built(name: str, *flags: str) -> str:
    """The path of a library, compiled from `native/NAME.c`."""
    output = HERE.parent / "build" / "benchmarks" / f"{name}{''.join(flags)}.so"
    output.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", *flags, "-o", output]
    subprocess.run([*command, HERE / "native" / f"{name}.c"], check=True)
    return str(output)


def instruction_sets() -> dict[str, dict[str, str]]:
    """Those to measure, the widest first, each with the variables that hold a process to it."""
    widest = Hardware.current().kernel or "accelerator"
    if widest == "avx512" and sys.platform == "linux":
        variables = {"LD_PRELOAD": built("hide_avx512")}
        if subprocess.run(["true"], env=variables, check=False).returncode == 0:
            return {widest: {}, "avx2": variables}
    return {widest: {}}


def peak(instructions: str) -> float | None:
    """Floating-point operations a second, with every core multiplying and adding. Only on a CPU."""
    if instructions not in library.LANES:
        return None
    flags = *FLAGS.get(instructions, ()), f"-DLANES={library.LANES[instructions]}"
    loop = ctypes.CDLL(built("peak", *flags)).multiply_add
    loop.restype = ctypes.c_double

    def on_one_core(_: int) -> float:
        began = time.perf_counter()
        done = loop(ctypes.c_long(TRIPS), (ctypes.c_float * 3)(0.5, 1, 0))
        return done / (time.perf_counter() - began)

    with ThreadPoolExecutor(cpu_cores()) as pool:
        return sum(pool.map(on_one_core, range(cpu_cores())))
