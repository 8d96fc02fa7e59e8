"""Builds the native CPU kernel. Where that fails, the install goes on, and XLA does the work."""

import importlib.util
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("jaxrl_course/backends/cpu/csrc")
jaxlib = importlib.util.find_spec("jaxlib")  # Only its headers are needed.
headers = [f"{folder}/include" for folder in jaxlib.submodule_search_locations] if jaxlib else []

kernel = Extension(
    "jaxrl_course.backends.cpu._kernel",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.cc")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    include_dirs=headers,
    # No flag names a processor. Each file asks for its own instructions, and runs only on them.
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-w", "-fvisibility=hidden"),
        *("-ffp-contract=fast", "-fno-math-errno", "-falign-loops=64"),
    ],
    language="c++",
    optional=True,
    py_limited_api=True,  # It uses nothing of Python's.
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
