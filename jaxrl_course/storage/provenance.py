"""Which code made a stored file."""

import importlib.metadata
import platform
import subprocess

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


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"python": platform.python_version(), **found}


def git_commit() -> str | None:
    try:
        found = subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return found.stdout.strip()
