"""Finished programs on disk, so that a second start neither traces nor compiles.

A stale program is a wrong result. So an entry is found by all that it was made from: the agent's
and the task's structure, JAX's settings and the devices. It is used only while every module that
was loaded when it was made is unchanged on disk.

No key can cover a user's code, which may read anything, or a library's files of robot models. Such
programs are never kept. Neither are a script's, since a script can patch any function as it runs.
"""

import contextlib
import hashlib
import io
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jaxlib import xla_client

from jaxrl_course.backends import startup
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.core.files import replace_file

T = TypeVar("T")
MOST_BYTES = 2**30
_KNOWN = {
    "jaxrl_course",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "gymnax",
    "numpy",
    *sys.stdlib_module_names,
}
_READS_FILES = re.compile(r"jaxrl_course\.envs\.(host|adapters\.(?!gymnax_))")
# Calls of these work only in the process that lowered them.
_TIED_TO_A_PROCESS = re.compile(r'custom_call_target="[^"]*(callback|lapack)')
_VARIABLES = ("JAX", "XLA", "FLAX", "LIBTPU", "NVIDIA", "TF_")
_folder: Path | None = None


def enable() -> None:
    """Keep programs inside JAX's compilation cache. Only for a process that runs no user's code."""
    global _folder
    place = jax.config.values["jax_compilation_cache_dir"]
    if place and "://" not in place and jax.config.values["jax_enable_compilation_cache"]:
        _folder = Path(place) / "programs"


def kept(key: Any, make: Callable[[], T], meanwhile: Callable[[], Any] = lambda: None) -> T:
    """`make()`, or what it gave an earlier process. `key` holds all of its arguments.

    `meanwhile` is other work, for Python to do while XLA loads what was kept.
    """
    if _folder is None or jax.process_count() > 1:
        return make()
    path = None
    # Whatever is wrong with the key or the entry, the value can still be made.
    with contextlib.suppress(Exception):
        path = _path_for(_folder, key)
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(pickle.loads, _read(path))
            meanwhile()
        if (value := loading.result()) is not None:
            return value
        path = None  # It is known that it cannot be kept, so JAX's cache may serve.
    with _without_jax_cache() if path else contextlib.nullcontext():
        value = make()
    with contextlib.suppress(OSError):
        if path:
            _write(path, value)
        _trim(_folder.parent if _folder.parent == startup.own_cache_folder() else _folder)
    return value


@contextlib.contextmanager
def _without_jax_cache() -> Iterator[None]:
    """A function that XLA has loaded from a cache loses its machine code if it is saved again."""

    def switch(on: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", on)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    switch(False)
    try:
        yield
    finally:
        switch(before)


def _path_for(folder: Path, key: Any) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
        raise PermissionError("Programs are machine code, so nobody else may write them.")
    topology = xla_client.get_topology_for_devices(jax.devices())  # with the processor's features
    machine = topology.fingerprint(), topology.platform_version, startup.cpu_cores()
    variables = sorted(x for x in os.environ.items() if x[0].startswith(_VARIABLES))
    settings = repr(sorted(jax.config.values.items()))
    whole = (
        key,
        machine,
        Hardware.current(),
        variables,
        settings,
        sys.version,
        __file__,
        jax.__file__,
    )
    return folder / hashlib.sha256(_pickled(whole, by_value=True)).hexdigest()


def _write(path: Path, value: Any) -> None:
    sources = {name: (file, _stamp(file)) for name, file in _loaded_files().items()}
    if max(stamp[0] for _, stamp in sources.values()) > startup.BEGAN_NS:
        return  # A file has changed since it may have been imported.
    saved = pickle.dumps(None)
    with contextlib.suppress(Exception):  # Each library refuses in its own way.
        saved = _pickled(value)
    body = pickle.dumps((sources, saved))
    replace_file(path, lambda file: file.write(hashlib.sha256(body).digest() + body))


def _read(path: Path) -> bytes:
    data, loaded = path.read_bytes(), _loaded_files()
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        raise ValueError("The entry is damaged.")
    sources, value = pickle.loads(data[32:])
    for name, (file, stamp) in sources.items():
        if loaded.get(name, file) != file or _stamp(file) != stamp:
            raise ValueError(f"{name} has changed.")
    path.touch()
    return value


def _loaded_files() -> dict[str, str]:
    """`__main__` is only the way in, and it differs between `jaxrl` and `python -m`."""
    specs = {k: getattr(x, "__spec__", None) for k, x in list(sys.modules.items())}
    return {k: x.origin for k, x in specs.items() if x and x.has_location and k != "__main__"}


def _stamp(file: str) -> tuple[int, int]:
    """When it last changed, by a clock that a copy or an install cannot set back, and its size."""
    status = os.stat(file)
    return status.st_ctime_ns, status.st_size


def _trim(folder: Path) -> None:
    """Delete the files that were used longest ago, until the rest fit."""
    files = [(x.stat(), x) for x in folder.rglob("*") if x.is_file()]
    total = 0
    for status, path in sorted(files, key=lambda x: -max(x[0].st_atime, x[0].st_mtime)):
        if (total := total + status.st_size) > MOST_BYTES:
            path.unlink(missing_ok=True)


class _Pickler(pickle.Pickler):
    """It also takes devices and compiled functions, and refuses what no key can cover."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.Device):
            return _device, (obj.id,)
        if isinstance(obj, jax.stages.Compiled):
            if _TIED_TO_A_PROCESS.search(obj.as_text() or ""):
                raise pickle.PicklingError("It calls out of XLA.")
            executable: Any = obj.runtime_executable()
            return _load, (serialize_executable.serialize(obj), executable.local_devices())
        module = getattr(obj, "__module__", None) or type(obj).__module__
        if module.partition(".")[0] not in _KNOWN or _READS_FILES.match(module):
            raise pickle.PicklingError(f"{module} cannot be keyed.")
        return NotImplemented


class _ByValue(pickle._Pickler):
    """Python's own. The one in C, in its `fast` mode, fails on an agent with many settings."""

    reducer_override: Any = _Pickler.reducer_override


def _pickled(value: Any, by_value: bool = False) -> bytes:
    """`by_value` gives equal things equal bytes, whichever of their parts are the same object."""
    pickler = (_ByValue if by_value else _Pickler)(file := io.BytesIO())
    pickler.fast = by_value
    pickler.dump(value)
    return file.getvalue()


def _device(number: int) -> Any:
    return next(x for x in jax.devices() if x.id == number)


def _load(serialized: Any, devices: list[Any]) -> jax.stages.Compiled:
    return serialize_executable.deserialize_and_load(*serialized, execution_devices=devices)
