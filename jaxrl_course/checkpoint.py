"""Named arrays on disk, through Orbax: written atomically, and checked when they are read.

A series is a folder with one subfolder for each saved iteration. Each of those has one Orbax
checkpoint for each part, so that a reader can skip a large one, such as the replay buffer.
"""

import logging
import os
import shutil
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_course.errors import InputError
from jaxrl_course.types import Tree

Arrays = dict[str, np.ndarray]
KEPT = 3
_CHECKSUM = "crc32"


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(x: Any) -> bool:
    return jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def key_as_data(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def flatten(tree: Tree) -> dict[str, Any]:
    """A tree's arrays by dotted path. Random keys become their integer data."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): key_as_data(x) for path, x in leaves if x.size}


def unflatten(arrays: Mapping[str, np.ndarray], template: Tree) -> Tree:
    """The inverse of `flatten`. A wrong shape or dtype is an error, never a silent cast."""

    def restore(path: tuple[Any, ...], like: Any) -> Any:
        if not like.size:
            return np.zeros(like.shape, like.dtype)
        found: Any = arrays.get(_name(path))
        if found is not None and _is_key(like):
            found = jax.random.wrap_key_data(found)
        if found is None or (found.shape, found.dtype) != (like.shape, like.dtype):
            has = "is missing" if found is None else f"is {found.dtype}{list(found.shape)}"
            raise InputError(
                f"The checkpoint does not fit this agent and task: {_name(path)} {has}, "
                f"where {like.dtype}{list(like.shape)} is needed."
            )
        return found

    return jax.tree.map_with_path(restore, template)


def _checksum(arrays: Arrays) -> int:
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(np.ascontiguousarray(arrays[name]).view(np.uint8).data, value)
    return value


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and most runs write nothing.

    logging.getLogger("absl").addFilter(_is_worth_showing)
    me = jax.process_index()  # The arrays are already on this host, so no other takes part.
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or "orbax" not in record.pathname


def iterations(series: Path) -> list[int]:
    """The saved iterations, newest first."""
    return sorted((int(p.name) for p in series.glob("*") if p.name.isdigit()), reverse=True)


def save(series: Path, iteration: int, parts: Mapping[str, Arrays]) -> None:
    """Add a checkpoint, then drop the oldest. A failure leaves the earlier ones whole."""
    pending = series.absolute() / "pending"
    shutil.rmtree(pending, ignore_errors=True)
    try:
        pending.mkdir(parents=True)
        for part, arrays in parts.items():
            stamped = {**arrays, _CHECKSUM: np.array([_checksum(arrays)], np.uint32)}
            _checkpointer().save(pending / part, stamped)
    except Exception as error:  # TensorStore reports a full disk as a ValueError.
        shutil.rmtree(pending, ignore_errors=True)
        reason = getattr(error, "strerror", None) or str(error).split(" [")[0]
        raise OSError(
            f"Could not write a checkpoint in {series}: {reason}. Earlier checkpoints are whole; "
            "free some space or make the folder writable, then resume."
        ) from error
    for damaged in (i for i in iterations(series) if i >= iteration):
        shutil.rmtree(series / str(damaged))
    os.rename(pending, series / str(iteration))
    for old in iterations(series)[KEPT:]:
        shutil.rmtree(series / str(old))


def restore(series: Path, parts: Iterable[str]) -> tuple[int, dict[str, Arrays]] | None:
    """The newest checkpoint that is whole, with a warning for each newer one that is not."""
    for iteration in iterations(series):
        path = series.absolute() / str(iteration)
        try:
            return iteration, {part: _read(path / part) for part in parts}
        except Exception as error:  # Damage shows up as many kinds of error.
            message = f"The checkpoint {path} is damaged ({type(error).__name__}) and is skipped."
            warnings.warn(message, stacklevel=2)
    return None


def _read(path: Path) -> Arrays:
    arrays = {name: np.asarray(x) for name, x in _checkpointer().restore(path).items()}
    if arrays.pop(_CHECKSUM)[0] != _checksum(arrays):
        raise ValueError("wrong checksum")
    return arrays
