"""Which adapter serves an id such as `brax/hopper`, or a library's own object."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import jax

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import unknown
from jaxrl_course.envs.adapters.library import LIMIT, LibraryTask

# an id's prefix -> the package of its environments' base class, its adapter, and one of its ids
LIBRARIES = {
    "playground": ("mujoco_playground", "playground_task:PlaygroundTask", "CartpoleBalance"),
    "brax": ("brax", "brax_task:BraxTask", "hopper"),
    "jumanji": ("jumanji", "jumanji_task:JumanjiTask", "Snake-v1"),
    "craftax": ("craftax", "craftax_task:CraftaxTask", "Craftax-Classic-Symbolic-v1"),
    "navix": ("navix", "navix_task:NavixTask", "Navix-DoorKey-5x5-v0"),
    "jaxmarl": ("jaxmarl", "jaxmarl_task:JaxMARLTask", "MPE_simple_spread_v3"),
    "gymnasium": ("gymnasium", "gymnasium_task:GymnasiumTask", "LunarLander-v3"),
    "atari": ("ale_py", "atari_task:AtariTask", "Pong-v5"),
}
EXAMPLES = [f"{prefix}/{example}" for prefix, (*_, example) in LIBRARIES.items()]


def adapter(prefix: str) -> type[LibraryTask]:
    if prefix not in LIBRARIES:
        raise unknown("library", prefix, LIBRARIES)
    return pkgutil.resolve_name(f"jaxrl_course.envs.adapters.{LIBRARIES[prefix][1]}")


def ids(prefix: str) -> list[str]:
    return [f"{prefix}/{name}" for name in adapter(prefix).names()]


def from_id(id: str, settings: Mapping[str, Any]) -> LibraryTask:
    prefix, _, name = id.partition("/")
    return adapter(prefix).from_id(name, settings)


def from_object(given: Any) -> LibraryTask | None:
    """None if it is of no such library. A function is taken to build a Gymnasium environment."""
    pair: Any = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    env: Any = pair[0]
    if isinstance(given, type):
        prefix = _library_of(given)
        if prefix != "gymnasium":
            raise InputError(f"task must be an object, not a class: pass {given.__name__}().")
    elif hasattr(env, "default_params"):  # gymnax's form, whatever may be inside it
        has_limit = hasattr(env.default_params if pair[1] is None else pair[1], LIMIT)
        prefix = "craftax" if _library_of(type(env)) == "craftax" and not has_limit else None
    else:  # Playground's environments may be under Brax's wrappers.
        prefix = _library_of(type(getattr(given, "unwrapped", given)))
        prefix = prefix or ("gymnasium" if callable(given) else None)
    with jax.ensure_compile_time_eval():
        return None if prefix is None else adapter(prefix).adapt(given)


def _library_of(cls: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return next((prefix for prefix, row in LIBRARIES.items() if row[0] in packages), None)
