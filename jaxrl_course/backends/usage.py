"""How much memory some work really takes."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import psutil


def peak_of(work: Callable[[], Any]) -> int:
    """The most bytes in use during `work`, beyond those before, on one accelerator or the host.

    An accelerator knows only its peak since the process began, so this may be too high there.
    """
    device = jax.local_devices()[0]
    if before := (device.memory_stats() or {}):
        work()
        return device.memory_stats()["peak_bytes_in_use"] - before["bytes_in_use"]

    process, ended = psutil.Process(), threading.Event()
    first = process.memory_info().rss

    def watch() -> int:
        most = first
        while not ended.wait(0.002):
            most = max(most, process.memory_info().rss)
        return most

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            work()
        finally:
            ended.set()
        return watching.result() - first
