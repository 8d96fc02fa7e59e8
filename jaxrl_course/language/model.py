"""A language model as a policy: loading one, asking it, and exporting it."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.files import local_path
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, POSITIVE, SEED, checked, one_of
from jaxrl_course.language import exchange
from jaxrl_course.language.conversation import Conversation, Rules
from jaxrl_course.language.generation import Sampling, generate
from jaxrl_course.language.lengths import padded_length
from jaxrl_course.language.pretrained import ADAPTER_CONFIG, CONFIG, Pretrained, find
from jaxrl_course.language.rows import prompt_of
from jaxrl_course.language.template import Message
from jaxrl_course.language.tools import Tool, checked_tools
from jaxrl_course.language.transformer import Transformer, Weights, causal_attention


class Reply(str):
    """A model's reply, as text.

    Its `truncated` says whether a limit cut it short. Its `messages` are the whole conversation,
    with any calls of tools and their results.
    """

    truncated: bool
    messages: list[Message]

    def __new__(cls, text: str, truncated: bool = False, messages: Sequence[Message] = ()) -> Self:
        reply = super().__new__(cls, text)
        reply.truncated, reply.messages = truncated, list(messages)
        return reply


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """A pretrained model, with whatever training has added. `load` and `Result.policy` give one."""

    _base: Pretrained
    _params: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # an adapter, or all
    _lora_alpha: float | None = None  # None where there is no adapter
    _task: Any = None  # the Chat that it was trained on
    _temperature: float = 1.0  # that it sampled with in training

    @property
    def tokenizer(self) -> Any:
        """The model's own tokenizer, from the `transformers` library."""
        return self._base.template.tokenizer

    def logits(
        self, token_ids: Int[Any, "batch time"], attention_mask: Any = None
    ) -> Float[Array, "batch time vocabulary"]:
        """Return the logits of the token that follows each position.

        Args:
            token_ids: A row of tokens for each sequence.
            attention_mask: 0 where a token is padding, on either side. By default, none is.
        """
        sizes = self._base.architecture
        try:
            tokens = np.asarray(token_ids)
        except ValueError as error:
            raise InputError("token_ids has rows of unequal length. Pad them.") from error
        real = np.ones(tokens.shape, bool) if attention_mask is None else np.asarray(attention_mask)
        if tokens.ndim != 2 or not tokens.size or real.shape != tokens.shape:
            raise InputError("token_ids, and any attention_mask, must have shape (batch, time).")
        if tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= sizes.vocabulary:
            raise InputError(f"token_ids must be whole numbers from 0 to {sizes.vocabulary - 1}.")
        self._check_length("token_ids", (length := tokens.shape[1]) - 1)
        padding = [(0, 0), (0, padded_length(length, 16) - length)]
        padded = np.pad(tokens, padding).astype(np.int32), np.pad(real != 0, padding)
        hidden = _hidden(self._transformer, self._weights, *padded)
        return _logits(self._transformer, self._weights, hidden[:, :length])

    def reply(
        self,
        prompt: str | Sequence[Message],
        max_new_tokens: int = 256,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        tools: Sequence[Tool] | None = None,
    ) -> Reply:
        """Return the model's reply, after any calls of tools.

        Args:
            prompt: The user's text, or a list of messages that each have a "role" and a "content".
            max_new_tokens: The longest that a reply may be.
            temperature: 0 takes the likeliest token each time, and 1 samples from the model.
            seed: Decides the samples.
            tools: Functions that it may call. By default, those that it was trained with.
        """
        changes = {"max_new_tokens": checked("max_new_tokens", max_new_tokens, "int", COUNT)}
        changes |= {} if tools is None else {"tools": checked_tools(tools)}
        rules = self._task._rules(self, **changes) if self._task else self._rules(**changes)
        try:
            messages = prompt_of({"prompt": prompt})
        except InputError as error:
            raise InputError(f"The call of reply {error}.") from None
        (conversation,) = self._begin(rules, messages)
        key = jax.random.key(np.uint32(checked("seed", seed, "int", SEED)))
        temperature = checked("temperature", temperature, "float", NON_NEGATIVE)
        self._generate([conversation], Sampling(key, temperature))
        messages = conversation.messages
        return Reply(messages[-1]["content"], conversation.truncated, messages)

    def export(self, directory: str | os.PathLike[str]) -> None:
        """Write the adapter to `directory`, as a folder that PEFT and `load` read.

        If there is no adapter, it writes the whole model, as a folder that `transformers` reads.
        """
        folder = local_path(directory)
        if self._lora_alpha is None:
            exchange.write_model(folder, self._base, self._params or self._base.weights)
        else:
            exchange.write_adapter(folder, self._base, self._params, self._lora_alpha)

    def __repr__(self) -> str:
        trained = ", trained" if self._lora_alpha is None else ", with an adapter"
        return f"LanguageModel({self._base.source}{trained * bool(self._params)})"

    @property
    def _transformer(self) -> Transformer:
        if self._lora_alpha is None:
            return self._base.transformer
        scale = self._lora_alpha / exchange.adapter_form(self._params)[0]
        return self._base.transformer._replace(lora_scale=scale)

    @functools.cached_property
    def _weights(self) -> Weights:
        """On the devices, in the precision of the products."""
        model = self._transformer
        placed = model.shardings(self._params)
        return self._base.weights | {
            name: jax.device_put(x, placed[name]).astype(model.dtype)
            for name, x in self._params.items()
        }

    def _form(self) -> dict[str, str]:
        """What another model must share with this one, for its parameters to mean the same."""
        rank, targets = exchange.adapter_form(self._params) if self._lora_alpha else (None, None)
        form = {"lora_rank": rank, "lora_alpha": self._lora_alpha, "lora_targets": targets}
        return {"the model's hash": self._base.sha256[:12]} | {k: str(x) for k, x in form.items()}

    def _rules(self, **settings: Any) -> Rules:
        template = self._base.template
        return Rules(template, self._base.architecture.context, template.stop_ids, **settings)

    def _begin(self, rules: Rules, messages: list[Message], count: int = 1) -> list[Conversation]:
        prompt = rules.template.prompt(messages, rules.schemas)
        self._check_length("The prompt", len(prompt))
        return [Conversation(rules, messages, prompt) for _ in range(count)]

    def _generate(self, conversations: Sequence[Conversation], sampling: Sampling) -> float:
        return generate(self._transformer, self._weights, conversations, sampling)

    def _check_length(self, name: str, length: int) -> None:
        """There must be room for one more token."""
        if length >= (context := self._base.architecture.context):
            raise InputError(
                f"{name} is too long: it needs {length + 1:,} tokens, and the model's context is "
                f"{context:,}."
            )


@functools.partial(jax.jit, static_argnums=0)
def _hidden(model: Transformer, weights: Weights, tokens: Array, real: Array) -> Array:
    ends = jnp.where(real, tokens.shape[1], jnp.arange(tokens.shape[1]) + 1)
    return model.hidden(weights, tokens, real.cumsum(-1) - 1, causal_attention(ends))[0]


_logits = jax.jit(Transformer.logits, static_argnums=0)


def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    devices: int | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> LanguageModel:
    """Load a Llama, SmolLM2, Qwen2 or Qwen3 model, or a LoRA adapter with the model that it names.

    Args:
        source: An id on Hugging Face, or a folder. The weights must be safetensors.
        revision: The branch, tag or commit on Hugging Face.
        dtype: "float32" or "bfloat16". By default, bfloat16 on accelerators that have it.
        devices: How many to shard the model over. By default one, or all if it is large.
        template_options: Variables for the chat template, such as Qwen3's `enable_thinking`.

    Returns:
        The `LanguageModel`.

    Example:
        model = rl.language.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        model.reply("What is 2 + 3?", max_new_tokens=16)
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"source must be a model's id or a folder, got {source!r}.")
    try:
        variables = json.loads(json.dumps(dict(template_options or {})))
    except (TypeError, ValueError) as error:
        raise InputError("template_options must be a dictionary of plain values.") from error
    options: dict[str, Any] = {
        "dtype": checked("dtype", dtype, "str | None", one_of("float32", "bfloat16")),
        "devices": checked("devices", devices, "int | None", POSITIVE),
        "template_options": variables,
    }
    if (path := local_path(source)).is_dir():
        source = os.fspath(path.resolve())
    elif path.exists() or path.is_absolute() or isinstance(source, os.PathLike):
        raise InputError(f"{path} is no folder. Give the folder that holds the model's {CONFIG}.")
    folder = find(source := os.fspath(source), revision, [CONFIG, ADAPTER_CONFIG])
    if (folder / ADAPTER_CONFIG).exists():
        folder = find(source, revision, [exchange.ADAPTER_WEIGHTS])
        model = LanguageModel(*exchange.read_adapter(folder, **options))
    else:
        model = LanguageModel(Pretrained(source, revision, **options))
    _ = model._weights  # Any fault in the files shows now.
    return model
