"""Trained weights in Hugging Face's formats: an adapter for PEFT, or a whole model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_course.core import files
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, checked
from jaxrl_course.core.types import Arrays
from jaxrl_course.language.architecture import LAYERS, PROJECTIONS, stored_names
from jaxrl_course.language.pretrained import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    TEXT_FILES,
    WEIGHTS,
    Pretrained,
    open_tensors,
    read_json,
    read_tensors,
)
from jaxrl_course.language.transformer import new_adapter

_PEFT_PREFIX = "base_model.model."
_BASE_HASH = "base_model_sha256"  # among the metadata of an adapter's weights
# PEFT's settings that change the arithmetic, and add no weight by which we would notice.
_OTHER_KINDS = ("use_rslora", "use_dora", "alpha_pattern", "alora_invocation_tokens")


def adapter_form(adapter: Mapping[str, Any]) -> tuple[int, tuple[str, ...]]:
    """An adapter's rank, and the projections that it is on."""
    first = {k: adapter.get(f"{LAYERS}{path}.lora_A.weight") for k, path in PROJECTIONS.items()}
    found = {name: x for name, x in first.items() if x is not None}
    return next(iter(found.values())).shape[1], tuple(found)


def write_adapter(folder: Path, base: Pretrained, adapter: Mapping[str, Any], alpha: float) -> None:
    make_folder(folder, base, for_adapter=True)
    rank, targets = adapter_form(adapter)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.source,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "inference_mode": True,
    }
    _write_tensors(folder / ADAPTER_WEIGHTS, adapter, _PEFT_PREFIX, {_BASE_HASH: base.sha256})
    _write_json(folder / ADAPTER_CONFIG, settings)


def write_model(folder: Path, base: Pretrained, weights: Mapping[str, Any]) -> None:
    """Trained weights stay in float32, since bfloat16 would round away much of their change."""
    make_folder(folder, base, for_adapter=False)
    _write_tensors(folder / WEIGHTS, weights, "", {})
    for name in (x for x in TEXT_FILES if x != CONFIG and (base.folder / x).exists()):
        _write_bytes(folder / name, (base.folder / name).read_bytes())
    config = {k: x for k, x in read_json(base.folder / CONFIG).items() if k != "torch_dtype"}
    _write_json(folder / CONFIG, config | {"dtype": str(next(iter(weights.values())).dtype)})


def read_adapter(folder: Path, **options: Any) -> tuple[Pretrained, Arrays, float]:
    """The model that an adapter names, the adapter, and its alpha. `options` are the model's."""
    settings, path = read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    if settings.get("peft_type") != "LORA" or any(map(settings.get, _OTHER_KINDS)):
        kind = next(filter(settings.get, _OTHER_KINDS), settings.get("peft_type"))
        raise InputError(f"{folder} is an adapter with {kind}, and only plain LoRA is read.")
    rank = checked(f"r in {ADAPTER_CONFIG}", settings.get("r"), "int", POSITIVE)
    alpha = checked(f"lora_alpha in {ADAPTER_CONFIG}", settings.get("lora_alpha"), "float")
    source = checked("base_model_name_or_path", settings.get("base_model_name_or_path"), "str")
    with open_tensors(path) as file:
        names, expected = " ".join(file.keys()), (file.metadata() or {}).get(_BASE_HASH)
    base = Pretrained(source, settings.get("revision"), **options, expected=expected)
    targets, sizes = tuple(x for x in PROJECTIONS if f".{x}." in names), base.architecture
    empty = jax.eval_shape(lambda: new_adapter(sizes, rank, targets, jax.random.key(0)))
    shapes = {name: x.shape for name, x in empty.items()}
    stored = read_tensors([path], shapes, sizes.layers, _PEFT_PREFIX)
    return base, {name: x.astype(np.float32) for name, x in stored}, alpha


def make_folder(folder: Path, base: Pretrained, for_adapter: bool) -> None:
    """Refuse a folder in which an export would overwrite or hide a model."""
    if (folder / (other := CONFIG if for_adapter else ADAPTER_CONFIG)).exists():
        raise InputError(
            f"{folder} has {other}, and a folder holds a model or an adapter, not both."
        )
    if not for_adapter and folder.exists() and folder.samefile(base.folder):
        raise InputError(f"{folder} holds the model that training began from. Choose another.")
    folder.mkdir(parents=True, exist_ok=True)


def _write_tensors(
    path: Path, weights: Mapping[str, Any], prefix: str, metadata: dict[str, str]
) -> None:
    from safetensors.numpy import save_file

    tensors = {}
    for name, x in weights.items():
        parts = np.asarray(x) if name.startswith(LAYERS) else [np.asarray(x)]
        names = (prefix + x for x in stored_names(name, len(parts)))
        tensors |= dict(zip(names, map(np.ascontiguousarray, parts), strict=True))
    # The library renames a temporary file, which only its owner may read.
    save_file(tensors, path, {"format": "pt", **metadata})
    path.chmod(path.parent.stat().st_mode & 0o666)


def _write_json(path: Path, data: Any) -> None:
    _write_bytes(path, json.dumps(data, indent=2).encode() + b"\n")


def _write_bytes(path: Path, data: bytes) -> None:
    files.replace_file(path, lambda file: file.write(data))
