"""Print the counts for a GRPO step of a large model: its name in `MODELS`, any word, and the cards.

No weights exist. The programs are compiled from shapes, and planned as `rl.run` would plan them.
"""

import json
import sys
from typing import Any

import jaxrl_course as rl  # isort: skip

import card
import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_course.backends.hardware import ACCELERATOR
from jaxrl_course.backends.language import sizes
from jaxrl_course.compiled.memory import call_bytes
from jaxrl_course.language import decoder, learner
from jaxrl_course.language.architecture import Architecture
from jaxrl_course.language.generation import slot_count
from jaxrl_course.language.lengths import padded_length
from jaxrl_course.language.packing import Transcript
from jaxrl_course.language.pretrained import Pretrained
from jaxrl_course.language.transformer import MODEL_AXIS, Transformer, new_adapter
from jaxrl_course.ops import adam

_NAMES = "model_type vocab_size hidden_size intermediate_size num_hidden_layers"
_NAMES += " num_attention_heads num_key_value_heads tie_word_embeddings"
MODELS = {
    "1.5B": ("qwen2", 151_936, 1536, 8960, 28, 12, 2, True),  # the sizes of Qwen2.5-1.5B
    "8B": ("llama", 128_256, 4096, 14_336, 32, 32, 8, False),  # and of Llama-3.1-8B
}
GROUPS, GROUP_SIZE, PROMPT, REPLY = 8, 8, 512, 1024
CARD_BYTES = int(0.75 * 80 * 2**30)


def examples() -> list[list[Transcript]]:
    """Every reply reaches its limit, and no two begin alike."""
    values = {"log_prob": 0, "advantage": 1}
    return [
        [Transcript.of_reply([group] * PROMPT, [i] * REPLY, **values)]
        for group in range(GROUPS)
        for i in range(GROUP_SIZE)
    ]


def step(name: str, cards: int) -> dict[str, Any]:
    size, _, kind = name.partition(":")
    architecture = Architecture.of(dict(zip(_NAMES.split(), MODELS[size], strict=True)), size)
    mesh = Mesh(np.array(card.cards(cards)), (MODEL_AXIS,))
    model = Transformer(architecture, "bfloat16", mesh)

    def shaped(shape: Any, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=model.sharding())

    def placed(tree: Any, shardings: Any) -> Any:
        return jax.tree.map(lambda x, where: x.update(sharding=where), tree, shardings)

    weights = {k: shaped(x, "bfloat16") for k, x in architecture.shapes().items()}
    weights = placed(weights, model.shardings(weights))
    agent = rl.language.GRPO(rl.language.LanguageModel(Pretrained(size)), kl_coef=0.04)
    params = {k: shaped(x.shape, "float32") for k, x in weights.items()}
    if kind != "all-weights":
        chosen = architecture, agent.lora_rank, agent.lora_targets
        params = jax.eval_shape(lambda key: new_adapter(*chosen, key), jax.random.key(0))
    state = rl.State(params, jax.eval_shape(adam.init, params))
    state = placed(state, learner.state_shardings(model, state))
    held = learner.device_bytes((weights, state))

    free = CARD_BYTES - learner.device_bytes(weights)
    own = learner.Learner(agent._settings_alone(), model, weights, state, {}, free)
    packs = own.plan(examples())
    longest = own.passes[max(len(x.tokens) for x in packs)]
    adams = learner.apply.lower(model, *state[:2], state.params, 1, 1.0, 1.0).compile()
    update = max(longest.bytes, adams.memory_analysis().temp_size_in_bytes)
    update += held + learner.device_bytes(state.params)

    slots = slot_count(model, GROUPS * GROUP_SIZE, PROMPT + REPLY, own.memory)
    cache = [decoder.cache_shape(model, slots, padded_length(PROMPT + REPLY))] * 2
    sampler = {k: x.update(dtype="bfloat16") for k, x in state.params.items()}
    given = model, sizes(), weights | sampler, cache
    chunks = [shaped((sizes().chunks, sizes().chunk_tokens), "int32")] * 2
    prefill = decoder.prefill.lower(*given, *chunks, shaped((sizes().chunks,), "int32")).compile()
    key = shaped((), jax.random.key(0).dtype)
    each = [shaped((slots,), "int32")] * 3
    decode = decoder.decode.lower(*given, *each, key, shaped((), "float32")).compile()
    sampling = max(call_bytes(x.memory_analysis()) for x in (prefill, decode))
    sampling += held - learner.device_bytes(weights) * (kind != "all-weights")

    return card.per_iteration(decode, 1) | {
        "mib": max(update, sampling) / 2**20,
        "update_mib": update / 2**20,
        "sampling_mib": sampling / 2**20,
        "copies_cache": card.copies(decode, learner.device_bytes(cache[0]) // 2),
        "slots": slots,
        "passes": len(packs),
        "tokens_per_pass": own.most_tokens,
        "remat": longest.remat,
    }


if __name__ == "__main__":
    with ACCELERATOR.in_use():
        print(json.dumps(step(sys.argv[1], int(sys.argv[3]))))
