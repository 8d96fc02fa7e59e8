"""What the adapters of outside libraries share: ids, options, and the import of an extra."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, UInt8, UInt32

from jaxrl_course.core.errors import InputError, one_line
from jaxrl_course.core.imports import how_to_install
from jaxrl_course.core.limits import PADDED_STEPS
from jaxrl_course.core.settings import setting, unknown
from jaxrl_course.core.types import Key, Tree
from jaxrl_course.envs.task import Task

LIMIT = "max_steps_in_episode"
MENAGERIE = "menagerie"  # the option that names a folder of robots' models
Options = tuple[tuple[str, Any], ...]
Picture = UInt8[np.ndarray, "height width 3"]


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """A library's object, compared by identity. Some cannot be hashed."""

    env: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self.env is other.env

    def __hash__(self) -> int:
        return id(self.env)


class LibraryTask(Task):
    """An outside library's environment. Its options are static: a change builds another."""

    held: Held = setting(static=True)
    id: str | None = None  # None for a user's own object
    options: Options = setting((), static=True)  # those that differ from the library's defaults
    limited: bool = True  # If not, `max_steps_in_episode` cuts nothing, and only sizes padding.

    library: ClassVar[str]  # the prefix of its ids, and the name of our extra
    distribution: ClassVar[str] = ""  # its name for pip, if that is another
    # Settings that change no result. A folder stores them apart, so a resume may change them.
    incidental: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def names(cls) -> Sequence[str]:
        """The library's ids, without their prefix."""
        raise NotImplementedError

    @classmethod
    def defaults(cls, name: str) -> dict[str, Any]:
        """The options that an id takes."""
        raise NotImplementedError

    @classmethod
    def build(cls, name: str, options: dict[str, Any]) -> Any:
        """The library's own environment."""
        raise NotImplementedError

    @classmethod
    def adapt(cls, env: Any) -> Self:
        """The task for an environment, with the library's time limit."""
        raise NotImplementedError

    @classmethod
    def of(cls, env: Any, limit: int | None, **fields: Any) -> Self:
        """`limit` is None where the library sets no time limit."""
        steps = limit or PADDED_STEPS
        return cls(held=Held(env), max_steps_in_episode=steps, limited=bool(limit), **fields)

    def pictures(self, states: Sequence[Tree]) -> list[Picture]:
        """An episode's states, as the library draws them."""
        raise NotImplementedError

    @classmethod
    def need(cls, module: str) -> Any:
        """Import a module of this library."""
        try:
            with contextlib.redirect_stdout(sys.stderr), jax.ensure_compile_time_eval():
                return importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise cls.not_installed(error) from error

    @classmethod
    def not_installed(cls, error: Exception) -> InputError:
        advice = how_to_install(cls.library)
        return InputError(f"This {cls.library} task needs an extra ({error}). {advice}")

    @classmethod
    def from_id(cls, name: str, settings: Mapping[str, Any]) -> Self:
        if name not in cls.names():
            ids = [f"{cls.library}/{known}" for known in cls.names()]
            raise unknown("task", f"{cls.library}/{name}", ids)
        defaults, own = cls.defaults(name), cls._own_settings()
        for strange in settings.keys() - {*defaults, *own}:
            raise unknown(f"{cls.library}/{name} setting", strange, [*own, *defaults])
        given = {k: hashable(k, x) for k, x in sorted(settings.items()) if k not in own}
        options = tuple((k, x) for k, x in given.items() if x != defaults[k])
        return _shared(cls, name, options)._replace({k: x for k, x in settings.items() if k in own})

    @classmethod
    def _own_settings(cls) -> list[str]:
        """The fields that a user sets, which the library's environment does not depend on."""
        return [LIMIT]

    @property
    def env(self) -> Any:
        return self.held.env

    @property
    def name(self) -> str:
        return self.id or type(getattr(self.env, "unwrapped", self.env)).__name__

    @property
    def _has_time_limit(self) -> bool:
        return self.limited

    @property
    def observation_space(self) -> Tree:
        return jax.tree.map(lambda space: space, _observation_space(self))  # a copy

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that make this task again, from its id or object."""
        return dict(self.options) | {name: getattr(self, name) for name in self._own_settings()}

    def settings(self) -> dict[str, Any]:
        return (self.defaults(self.id.partition("/")[2]) if self.id else {}) | self.chosen

    def _replace(self, changes: Mapping[str, Any]) -> Self:
        if self.id is None or changes.keys() <= {*self._own_settings()}:
            return super()._replace({**changes, "limited": self.limited or LIMIT in changes})
        name, chosen = self.id.partition("/")[2], self.chosen
        limit = chosen.pop(LIMIT)  # The library's own may follow from another option.
        chosen |= {k: x for k, x in changes.items() if k in self.incidental}
        usual = self.from_id(name, chosen)
        if (limit, self.limited) != (usual.max_steps_in_episode, usual.limited):
            chosen[LIMIT] = limit
        return self.from_id(name, chosen | dict(changes))


@functools.lru_cache(maxsize=32)
def _observation_space(task: LibraryTask) -> Tree:
    """Kept, since a simulator's reset takes seconds to trace."""
    return super(LibraryTask, task).observation_space


@functools.cache
def _shared(adapter: type[LibraryTask], name: str, options: Options) -> Any:
    """One object for each id and options, since a second would compile again."""
    id = f"{adapter.library}/{name}"
    try:
        with contextlib.redirect_stdout(sys.stderr), jax.ensure_compile_time_eval():
            task = copy.copy(adapter.adapt(adapter.build(name, dict(options))))
    except InputError:
        raise
    except Exception as error:  # The library may raise anything at a value that it cannot use.
        given = f" with {dict(options)}" if options else ""
        raise InputError(f"{id} could not be made{given}. {one_line(error)}") from error
    vars(task).update(id=id, options=options)
    return task


def outside_in(env: Any) -> list[Any]:
    """The wrappers, and then the environment itself."""
    inner = vars(env).get("env", vars(env).get("_env"))
    return [env] if inner is None else [env, *outside_in(inner)]


def copy_with(env: Any, **attributes: Any) -> Any:
    """A copy of an environment and its wrappers, each with these attributes."""
    inner = None
    for layer in reversed(outside_in(env)):
        wraps = {name: inner for name in ("env", "_env") if inner and name in vars(layer)}
        inner = object.__new__(type(layer))  # copy.copy would recurse in a wrapper's __getattr__.
        vars(inner).update(vars(layer), **attributes, **wraps)
    return inner


def hashable(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(hashable(name, item) for item in value)
    if not isinstance(value, Hashable):
        raise InputError(f"{name} must be a number, text or a list of them, got {value!r}.")
    return value


def keywords(function: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that have defaults."""
    found = inspect.signature(function).parameters.values()
    return {x.name: x.default for x in found if x.default is not x.empty}


def raw(key: Key) -> UInt32[Array, "2"]:
    """A key as `jax.random.PRNGKey` gives it. These libraries keep one in their state."""
    return jax.random.key_data(key)


def scalars(entries: Mapping[str, Any]) -> dict[str, Array]:
    """The entries that can be metrics."""
    return {name: x for name, x in entries.items() if getattr(x, "shape", None) == ()}
