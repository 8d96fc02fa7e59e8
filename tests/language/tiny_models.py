"""Tiny random models of each architecture, with a tokenizer of bytes. It imports no JAX.

The peers' script uses it too, so both sides have the same weights, tokens and batches.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

PAD, START, END, CALL, END_CALL = range(256, 261)
VOCABULARY = 272
SIZES = {"hidden_size": 32, "intermediate_size": 48}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
SIZES |= {"max_position_embeddings": 1024, "eos_token_id": END, "bos_token_id": START}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 128}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# The first three are written as `transformers` 4 wrote them, and the rest as version 5 does.
CONFIGS = {
    "smollm": {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 100000},
    "llama3": {
        "model_type": "llama",
        "head_dim": 16,
        "rope_theta": 500.0,
        "rope_scaling": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "biased": {
        **{"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2": {"model_type": "qwen2", "rope_parameters": _YARN | {"rope_theta": 1000.0}},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
}
# Like SmolLM2's, it ignores `tools`.
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Qwen's, it describes tools, and shows their results in the user's turn.
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def weights(config, seed, layers):
    rng, width, mlp = np.random.RandomState(seed), 32, 48
    head, family = config.get("head_dim", 8), config["model_type"]
    matrices = {"self_attn.q_proj": (4 * head, width), "self_attn.o_proj": (width, 4 * head)}
    matrices |= {f"self_attn.{x}_proj": (2 * head, width) for x in "kv"}
    matrices |= {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width)}
    matrices["mlp.down_proj"] = (width, mlp)
    layer = {f"{name}.weight": shape for name, shape in matrices.items()}
    layer |= {f"{x}_layernorm.weight": (width,) for x in ("input", "post_attention")}
    if family == "qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (head,) for x in "qk"}
    for name, shape in matrices.items():
        if config.get("mlp_bias") or (family == "qwen2" and name[-6] in "qkv"):
            layer[f"{name}.bias"] = shape[:1]
    shapes = {f"model.layers.{i}.{name}": x for i in range(layers) for name, x in layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, width), "model.norm.weight": (width,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head.weight": (VOCABULARY, width)}
    return {
        name: np.float32(("norm" in name) + 0.25 * rng.randn(*shape))
        for name, shape in shapes.items()
    }


def write(folder, name="smollm", template=PLAIN, shards=1, seed=0, layers=2, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = SIZES | CONFIGS[name] | {"num_hidden_layers": layers} | changes
    (folder / "config.json").write_text(json.dumps(config))
    tensors = weights(CONFIGS[name], seed, layers)
    files = (
        [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {key: files[i % shards] for i, key in enumerate(tensors)}
    for file in files:
        own = {key: x for key, x in tensors.items() if places[key] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_adapter(folder, base):
    """Random LoRA matrices of rank 2 on two projections of "smollm", as PEFT stores them."""
    rng, shapes = np.random.RandomState(1), {"self_attn.v_proj": (16, 32), "mlp.up_proj": (48, 32)}
    tensors = {
        f"base_model.model.model.layers.{i}.{name}.lora_{part}.weight": np.float32(
            0.1 * rng.randn(*x)
        )
        for i in range(2)
        for name, (outputs, inputs) in shapes.items()
        for part, x in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3}
    settings |= {"target_modules": ["v_proj", "up_proj"], "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def padded_batch():
    """Tokens, and a mask with no padding, with some on the left, and with some on the right."""
    tokens, mask = np.random.RandomState(2).randint(0, 256, (3, 150)), np.ones((3, 150), int)
    mask[1, :37] = mask[2, 90:] = 0
    return tokens, mask


PROMPTS = ["Hi", "What is 2 + 3? Answer with the number only, and nothing else at all."]
GRPO_CASES = {
    "token": {"ratio": "token", "kl_coef": 0.0, "temperature": 1.0},
    "token-kl": {"ratio": "token", "kl_coef": 0.3, "temperature": 0.8},
    "sequence-kl": {"ratio": "sequence", "kl_coef": 0.3, "temperature": 1.0},
}
REWARDS = [1.0, 0.0, 0.5, 0.0, 2.0, -1.0, 2.0, 0.25]  # for two groups of four


def grpo_batch():
    """Prompts, replies, which tokens of those were sampled, and how far each has drifted since."""
    rng = np.random.RandomState(3)
    prompts = [[5, 6, 7, *rng.randint(0, 256, n)] for n in (4, 9)]
    replies = [[9, *rng.randint(0, 3, n)] for n in (0, 3, 7, 11, 2, 2, 5, 14)]
    sampled = [[not 3 < i < 7 for i in range(len(x))] for x in replies]
    drift = [0.25 * rng.randn(len(x)) + 0.2 * rng.randn() for x in replies]
    return [x for x in prompts for _ in range(4)], replies, sampled, drift


PAIRS = [
    {"prompt": "What is 2 + 3?", "chosen": "It is 5.", "rejected": "It is 6, I think."},
    {"prompt": "Say hello", "chosen": "Hello", "rejected": "No"},
    {"prompt": "And goodbye", "chosen": "Goodbye, then", "rejected": "Good"},
]
