"""Reinforcement learning in JAX, compiled end to end.

The names in `__all__` are public. Each is imported when it is first used.
"""

import importlib
import sys
from pathlib import Path

import lazy_loader

# The names, and their modules, are those of `__init__.pyi`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # pyright: ignore

# CPU devices must be asked for before JAX starts, and a script's next import may start it. The
# `jaxrl` command asks for itself, so that its help does not wait for JAX.
if not (sys.argv and Path(sys.argv[0]).stem == "jaxrl") and sys.orig_argv[1:3] != ["-m", __name__]:
    importlib.import_module(f"{__name__}.backends.startup").use_every_core()
