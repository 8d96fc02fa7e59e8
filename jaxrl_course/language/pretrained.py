"""A pretrained model's files: where they are, their hash, and what is read from them.

Only JSON, text and safetensors are read. No code that comes with a model is run.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_course.backends import language as hardware
from jaxrl_course.backends.hardware import device_memory
from jaxrl_course.core.errors import InputError, one_line
from jaxrl_course.core.limits import from_json
from jaxrl_course.language.architecture import HEAD, Architecture, Shape, stored_names
from jaxrl_course.language.libraries import library, transformers
from jaxrl_course.language.template import ChatTemplate
from jaxrl_course.language.transformer import MODEL_AXIS, Transformer, Weights

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TEXT_FILES = (
    *(CONFIG, "generation_config.json", "chat_template.jinja", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
)


def find(source: str, revision: str | None, names: Sequence[str]) -> Path:
    """The folder that `source` is, or else the hub's copy of it, with at least these files."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_absolute():
        raise InputError(
            f"The model's folder {source} is gone. If it has moved, load it from there, and give "
            "rl.load or rl.resume an agent with it; for an adapter, mend adapter_config.json."
        )
    hub = library("huggingface_hub")
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        is_large = any(name.endswith(".safetensors") for name in names)
        with contextlib.nullcontext() if is_large else disable_progress_bars():
            return Path(hub.snapshot_download(source, revision=revision, allow_patterns=[*names]))
    except Exception as error:  # They come from the hub's client, its HTTP library and the disk.
        raise InputError(
            f"{source} is no folder here, and did not download from Hugging Face. {one_line(error)}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = from_json(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path.parent} holds no model: it has no {path.name}.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object.")
    return found


def open_tensors(path: Path) -> Any:
    """A safetensors file, for a `with`."""
    safetensors = library("safetensors")
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or missing. {one_line(error)}") from error


def read_tensors(
    paths: Sequence[Path], shapes: Mapping[str, Shape], layers: int, prefix: str = ""
) -> Iterator[tuple[str, np.ndarray]]:
    """Each of `shapes` in turn, with the layers stacked. Every shape is checked first."""
    where = paths[0].parent
    with contextlib.ExitStack() as stack:
        files = {}
        for path in paths:
            file = stack.enter_context(open_tensors(path))
            files |= dict.fromkeys(file.keys(), file)
        names = {name: [prefix + x for x in stored_names(name, layers)] for name in shapes}
        for name, parts in names.items():
            needed = list(shapes[name][parts != [prefix + name] :])
            for part in parts:
                if part not in files:
                    raise InputError(f"The weights in {where} have no {part}.")
                stored = files[part].get_slice(part)
                if stored.get_shape() != needed or stored.get_dtype() not in _FLOATS:
                    has = f"{stored.get_dtype()}{stored.get_shape()}"
                    raise InputError(f"{part} in {where} is {has}, and must be floats of {needed}.")
        unused = files.keys() - {x for parts in names.values() for x in parts}
        # Some files repeat a tied embedding, or hold RoPE's frequencies.
        if unused := [x for x in unused if x != HEAD and not x.endswith("inv_freq")]:
            raise InputError(f"The weights in {where} also have {min(unused)}, which has no place.")
        for name, parts in names.items():
            yield name, np.stack([files[x].get_tensor(x) for x in parts]).reshape(shapes[name])


_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclasses.dataclass(eq=False)
class Pretrained:
    """A model as it was published. Each part is read when it is first needed.

    `source` is a folder's absolute path, or an id on the hub. With `expected`, files that have
    another hash are refused.
    """

    source: str
    revision: str | None = None
    dtype: str | None = None
    devices: int | None = None
    template_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    expected: str | None = None

    @property
    def sha256(self) -> str:
        """Of the weights, the configuration, the tokenizer and the chat template."""
        return self.expected or self._found[1]

    @functools.cached_property
    def folder(self) -> Path:
        """With all but the weights, so that an unknown architecture is refused at once."""
        folder = find(self.source, self.revision, (*TEXT_FILES, INDEX))
        if not Path(self.source).is_dir():
            self.revision = folder.name  # the commit, which a branch's name might not stay on
        return folder

    @functools.cached_property
    def architecture(self) -> Architecture:
        return Architecture.of(read_json(self.folder / CONFIG), self.source)

    @functools.cached_property
    def transformer(self) -> Transformer:
        dtype, local = self.dtype or hardware.usual_dtype(), jax.local_devices()
        if (self.devices or 1) > len(local):
            raise InputError(f"devices is {self.devices}, and this machine has {len(local)}.")
        devices = (
            local[: self.devices] if self.devices else hardware.usual_devices(self._bytes(dtype))
        )
        return Transformer(self.architecture, dtype, Mesh(np.array(devices), (MODEL_AXIS,)))

    @functools.cached_property
    def weights(self) -> Weights:
        """On the devices. The host holds one of them at a time."""
        model, sizes = self.transformer, self.architecture
        if (needed := self._bytes(model.dtype) // model.mesh.size) > (free := device_memory()):
            raise InputError(
                f"The weights of {self.source} need {needed / 2**30:,.1f} GiB on a device in "
                f"{model.dtype}, and {free / 2**30:,.1f} GiB is free."
            )
        return {
            name: jax.device_put(x.astype(jnp.dtype(model.dtype)), model.shardings({name: x})[name])
            for name, x in read_tensors(self._found[0], sizes.shapes(), sizes.layers)
        }

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if not any((self.folder / x).exists() for x in ("tokenizer.json", "vocab.json")):
            raise InputError(f"{self.source} has no tokenizer.json, so it cannot read text.")
        auto = transformers().AutoTokenizer
        try:
            tokenizer = auto.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            message = f"The tokenizer of {self.source} does not load. {one_line(error)}"
            raise InputError(message) from error
        if not tokenizer.chat_template:
            raise InputError(
                f"{self.source} has no chat template. Take its Instruct model, or copy it to a "
                "folder and add a chat_template.jinja."
            )
        files = [self.folder / name for name in TEXT_FILES[:2]]
        ends = [read_json(path).get("eos_token_id") for path in files if path.exists()]
        stop_ids = [int(x) for ids in ends if ids is not None for x in np.ravel(ids)]
        return ChatTemplate(
            tokenizer, stop_ids, self.template_options, self.architecture.vocabulary
        )

    def _bytes(self, dtype: str) -> int:
        return sum(map(math.prod, self.architecture.shapes().values())) * jnp.dtype(dtype).itemsize

    @functools.cached_property
    def _found(self) -> tuple[list[Path], str]:
        """The files of the weights, and the model's hash."""
        names, _ = [WEIGHTS], self.architecture
        if (self.folder / INDEX).exists() and not (self.folder / WEIGHTS).exists():
            shards = read_json(self.folder / INDEX).get("weight_map")
            names = sorted({str(x) for x in shards.values()}) if isinstance(shards, dict) else []
            if not names or any(Path(name).name != name for name in names):
                raise InputError(f"{self.folder / INDEX} must list files that lie beside it.")
        folder = find(self.source, self.revision, names)
        for name in (x for x in names if not (folder / x).is_file()):
            raise InputError(
                f"{self.source} has no {name}. Only safetensors are read, since loading a .bin or "
                ".pt file can run code."
            )
        paths = [folder / name for name in (*names, *TEXT_FILES) if (folder / name).exists()]
        with ThreadPoolExecutor() as pool:
            digest = hashlib.sha256(json.dumps(list(pool.map(_hash, paths))).encode()).hexdigest()
        if self.expected not in (None, digest):
            raise InputError(
                f"{self.source} is not the model that this was trained on: its hash begins "
                f"{digest[:12]}, and that one's {str(self.expected)[:12]}."
            )
        return paths[: len(names)], digest


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
