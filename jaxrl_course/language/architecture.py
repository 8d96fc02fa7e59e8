"""The sizes of a model of the Llama family, as its `config.json` gives them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_course.core.errors import InputError, one_line
from jaxrl_course.language.libraries import transformers

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# Weights have Hugging Face's names. Those of all layers are stacked, and so have no number.
EMBEDDING, HEAD, LAYERS = "model.embed_tokens.weight", "lm_head.weight", "model.layers."
ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = {x: f"self_attn.{x}" for x in ATTENTION} | {x: f"mlp.{x}" for x in MLP}

Shape = tuple[int, ...]


class Architecture(NamedTuple):
    """All that decides a model's arithmetic, apart from its weights."""

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int  # the most tokens in a conversation
    epsilon: float  # of RMSNorm
    tied: bool  # The embedding is also the output layer.
    biased: tuple[str, ...]  # the projections that have a bias
    normalizes_heads: bool  # Qwen3 applies RMSNorm to each query and key.
    frequencies: tuple[float, ...]  # of RoPE, in radians for each position
    rotation_gain: float

    @staticmethod
    def of(stored: Mapping[str, Any], name: str) -> "Architecture":
        """Read the contents of a `config.json`. `name` is the model's, for messages."""
        family = stored.get("model_type")
        classes = stored.get("architectures") or []
        if str(family) not in FAMILIES or classes not in ([], [FAMILIES[str(family)]]):
            raise InputError(
                f"{name} has the architecture {family} {classes}, and only these can be loaded: "
                f"{', '.join(FAMILIES.values())}. SmolLM2 is a Llama."
            )
        config_class = transformers().CONFIG_MAPPING[family]
        try:
            config = config_class.from_dict(dict(stored))
        except Exception as error:  # The library validates with exceptions of many types.
            raise InputError(f"{name} has a damaged config.json. {one_line(error)}") from error
        rope = config.rope_parameters
        unsupported = {
            "quantised weights": stored.get("quantization_config"),
            f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
            "a sliding window": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
            f"the RoPE scaling {rope['rope_type']}": rope["rope_type"] not in _SCALINGS,
            "a partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
        }
        for feature in filter(unsupported.get, unsupported):
            raise InputError(f"{name} has {feature}, which is not supported.")
        heads, context = config.num_attention_heads, config.max_position_embeddings
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        biased = ATTENTION * getattr(config, "attention_bias", False)
        biased += MLP * (family == "llama" and config.mlp_bias)
        frequencies, gain = _rope(rope, head_width, context)
        if rope["rope_type"] == "yarn" and rope["factor"]:
            context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
        return Architecture(
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_width=head_width,
            context=context,
            epsilon=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            biased=ATTENTION[:3] if family == "qwen2" else biased,
            normalizes_heads=family == "qwen3",
            frequencies=tuple(frequencies.tolist()),
            rotation_gain=gain,
        )

    def projections(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each of a layer's matrices."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        outputs = queries, keys, keys, self.width, self.mlp_width, self.mlp_width, self.width
        inputs = *[self.width] * 3, queries, self.width, self.width, self.mlp_width
        return dict(zip(PROJECTIONS, zip(outputs, inputs, strict=True), strict=True))

    def shapes(self) -> dict[str, Shape]:
        """The shape of every weight."""
        norms = ["input_layernorm", "post_attention_layernorm"]
        layer: dict[str, Shape] = {f"{x}.weight": (self.width,) for x in norms}
        if self.normalizes_heads:
            layer |= {f"self_attn.{x}_norm.weight": (self.head_width,) for x in "qk"}
        for name, shape in self.projections().items():
            layer[f"{PROJECTIONS[name]}.weight"] = shape
            layer |= {f"{PROJECTIONS[name]}.bias": shape[:1]} if name in self.biased else {}
        tables = dict.fromkeys([EMBEDDING, HEAD][: 2 - self.tied], (self.vocabulary, self.width))
        stacked = {LAYERS + name: (self.layers, *shape) for name, shape in layer.items()}
        return tables | {"model.norm.weight": (self.width,)} | stacked


def stored_names(name: str, layers: int) -> list[str]:
    """The names that a weight has in a file: one for each layer, if it is stacked."""
    if not name.startswith(LAYERS):
        return [name]
    return [f"{LAYERS}{i}.{name.removeprefix(LAYERS)}" for i in range(layers)]


# "dynamic" changes nothing within the context, which no conversation may pass.
_SCALINGS = ("default", "dynamic", "linear", "llama3", "yarn")


def _rope(
    rope: Mapping[str, Any], width: int, context: int
) -> tuple[Float[np.ndarray, "pairs"], float]:
    """RoPE's frequencies, and the gain on its sines and cosines.

    Each scaling slows a frequency by `factor`, in full or in part. Llama 3 and YaRN leave alone
    those that turn many times within the context that the model was first trained on.
    """
    kind, theta, pairs = rope["rope_type"], rope["rope_theta"], np.arange(width // 2)
    first_context = rope.get("original_max_position_embeddings", context)
    frequencies, factor = theta ** (-2.0 * pairs / width), rope.get("factor")
    factor, slowed, gain = factor or context / first_context, float(kind == "linear"), 1.0
    if kind == "llama3":
        turns = frequencies * first_context / (2 * math.pi)
        slowed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0])
    if kind == "yarn":
        turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
        low, high = width / 2 * np.log(first_context / (2 * math.pi * turns)) / math.log(theta)
        low, high = (math.floor(low), math.ceil(high)) if rope.get("truncate", 1) else (low, high)
        low, high = max(low, 0), min(high, width - 1)
        slowed = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
        scales = rope.get("mscale"), rope.get("mscale_all_dim")
        above, below = 1 + 0.1 * math.log(max(factor, 1)) * np.array(
            scales if all(scales) else [1, 0]
        )
        gain = rope.get("attention_factor") or float(above / below)
    return frequencies * (1 - slowed + slowed / factor), gain
