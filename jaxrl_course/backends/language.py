"""The sizes, precision and devices that suit a language model on this machine."""

from typing import Any, NamedTuple

import jax

from jaxrl_course.backends.hardware import Hardware, device_memory

# A model stays on one accelerator while all of its weights could be trained there. That takes
# about this many times their size in bfloat16, with Adam's moments and some activations.
_TRAINING_OVER_WEIGHTS = 12


class Sizes(NamedTuple):
    """How much work one call of a compiled program takes on."""

    slots: int  # conversations that generate at once
    chunks: int  # of prompts or tool results, which one call reads into the cache
    chunk_tokens: int
    cache_block: int  # positions that attention reads at a time
    skips_empty_blocks: bool  # by a loop of unknown length, which would make a GPU wait
    tokens_per_pass: int  # in an update
    tokens_per_head: int  # whose logits are held at a time


_CPU = Sizes(32, 8, 16, 64, True, 512, 128)
_ACCELERATOR = Sizes(256, 8, 128, 256, False, 4096, 1024)


def sizes() -> Sizes:
    return _ACCELERATOR if Hardware.current_without_kernel().waits_for_host else _CPU


def usual_dtype() -> str:
    """bfloat16 on accelerators, except for GPUs such as the T4 that have no units for it."""
    device = jax.local_devices()[0]
    is_old = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    return "float32" if device.platform == "cpu" or is_old else "bfloat16"


def usual_devices(weight_bytes: int) -> list[Any]:
    """One device, or every accelerator of this host if the model is large."""
    devices = jax.local_devices()
    is_small = weight_bytes * _TRAINING_OVER_WEIGHTS <= device_memory()
    return devices[:1] if is_small or devices[0].platform == "cpu" else devices
