"""Which code made a stored file."""

import importlib.metadata
import platform
import subprocess

from jaxrl_course.envs.adapters.library import LibraryTask
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.wrappers import unwrapped

_PACKAGES = (
    "jaxrl-course",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "gymnax",
    "orbax-checkpoint",
    "numpy",
)


def distribution_of(task: Task) -> str | None:
    """The outside library that a task's adapter serves."""
    inner = unwrapped(task)
    return (inner.distribution or inner.library) if isinstance(inner, LibraryTask) else None


def versions(library: str | None = None) -> dict[str, str]:
    names = (*_PACKAGES, library) if library else _PACKAGES
    found = {name: importlib.metadata.version(name) for name in names}
    return {"python": platform.python_version(), **found}


def git_commit() -> str | None:
    try:
        found = subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return found.stdout.strip()
