"""Loading the native kernel, which `pip install` builds from `csrc` if it finds a compiler."""

import ctypes
import functools
import importlib.util
import os
import warnings

import jax

from jaxrl_course.core.errors import InputError

VARIABLE = "JAXRL_KERNEL"
OFF = "off"
LANES = {"portable": 4, "avx2": 8, "avx512": 16}  # the floats in one vector
HANDLERS = (
    *("jaxrl_layers_forward", "jaxrl_layers_backward", "jaxrl_adam"),
    *("jaxrl_gru_forward", "jaxrl_gru_backward"),
)


@functools.cache
def available() -> tuple[str, ...]:
    """The builds of the kernel that can run here, the fastest last."""
    found = importlib.util.find_spec("jaxrl_course.backends.cpu._kernel")
    if found is None:
        return ()
    try:
        library = ctypes.CDLL(found.origin)
        jax.devices("cpu")  # Once JAX has started, it refuses a handler at once, and not later.
        for name in HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        message = f"The native kernel does not load, so XLA does its work. Install again: {error}"
        warnings.warn(message, stacklevel=1)
        return ()
    return tuple(name for name, lanes in LANES.items() if lanes <= library.widest_lanes())


def chosen() -> str:
    """The build that the environment variable names, or else the fastest, or else `OFF`."""
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted == OFF:
        return OFF
    choices = (OFF, *available())
    if wanted and wanted not in choices:
        raise InputError(f"{VARIABLE} is {wanted!r}, but here it can be: {', '.join(choices)}.")
    return wanted or choices[-1]


def describe(build: str) -> str:
    if build != OFF:
        return f"{build} kernel"
    return "kernel off" if available() else "no kernel installed"
