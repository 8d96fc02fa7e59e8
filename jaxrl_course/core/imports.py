"""Importing a library that may be missing, or that asks for slow modules and seldom uses them."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from jaxrl_course.core.errors import InputError


class _Deferred(ModuleType):
    """Imports the module of its name when one of its attributes is first read."""

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_deferring(name: str, slow: Iterable[str]) -> Any:
    """Import `name`. Each of the `slow` modules is imported only when that library first uses it.

    Every import after this one gets the real module.
    """
    if name in sys.modules:
        return importlib.import_module(name)
    deferred = [_Deferred(module) for module in slow if module not in sys.modules]
    sys.modules.update({module.__name__: module for module in deferred})
    try:
        return importlib.import_module(name)
    finally:
        for module in deferred:
            module.withdraw()


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A module that one of the package's extras installs."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the {extra} extra. {how_to_install(extra)}")
    return importlib.import_module(module)


def how_to_install(extra: str) -> str:
    return (
        f'In a clone of jaxrl-course, run: pip install ".[{extra}]"; '
        f'or: pip install "jaxrl-course[{extra}]"'
    )
