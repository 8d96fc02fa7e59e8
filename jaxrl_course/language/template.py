"""Messages as tokens, through the model's own chat template.

Only the template may write a special token. One that stands in a message is cut in two by a
marker, and the text is tokenised piece by piece between markers, so it comes out as plain text.
"""

import functools
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_course.core.errors import InputError, one_line
from jaxrl_course.language.lengths import common_length
from jaxrl_course.language.tools import CALL_TAGS, Schema, as_text, instructions

Message = dict[str, Any]

_CUT, _PROBE = uuid.uuid4().hex, uuid.uuid4().hex
_ASKED: list[Message] = [{"role": "user", "content": "?"}]
_ANSWERED: list[Message] = [*_ASKED, {"role": "assistant", "content": _PROBE}]
# Llama 3's template would write today's date, and a run resumed tomorrow would differ.
_OPTIONS = {"date_string": "26 Jul 2024"}


class ChatTemplate:
    """A model's tokenizer, with the rules for writing a conversation in its tokens."""

    def __init__(
        self, tokenizer: Any, stop_ids: Sequence[int], options: Mapping[str, Any], vocabulary: int
    ) -> None:
        self.tokenizer, self._options = tokenizer, _OPTIONS | dict(options)
        self._vocabulary, added = vocabulary, tokenizer.added_tokens_decoder
        self._special = {i for i, x in added.items() if x.special and x.content not in CALL_TAGS}
        # Qwen's <tool_response> and <think> are not marked as special, but they give structure too.
        self._markup = self._special | {i for i, x in added.items() if {*x.content} & {*"<["}}
        closing = self._encode(self._render(_ANSWERED, (), False).rpartition(_PROBE)[2])
        first = [x for x in closing if tokenizer.decode([x]).strip()][:1]
        ends = [*self._special.intersection(first), tokenizer.eos_token_id, *stop_ids]
        self.stop_ids = tuple(dict.fromkeys(x for x in ends if x is not None))
        self._closing_length = self._through_stop(closing)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema]) -> list[int]:
        """The tokens after which the model begins its reply."""
        return self._encode(self._write(messages, tools, True))

    def replies(
        self, messages: Sequence[Message], tools: Sequence[Schema], first: int = 0
    ) -> Iterator[tuple[list[int], list[int]]]:
        """For each of the assistant's messages from `first` on, its prompt and its own tokens.

        Each prompt is written anew, since some templates rewrite earlier turns.
        """
        for i in range(max(first, 1), len(messages)):
            if messages[i]["role"] == "assistant":
                whole = self._write(messages[: i + 1], tools, False)
                prompt = whole[: common_length(self._write(messages[:i], tools, True), whole)]
                reply = self._encode(whole[len(prompt) :])
                end = self._through_stop(reply)
                yield self._encode(prompt), reply[:end] if end else [*reply, *self.stop_ids[:1]]

    def after_tools(self, results: Sequence[Message]) -> list[int]:
        """The tokens between the stop token of a reply that called tools, and the next reply."""
        text = self._write([*_ANSWERED, *results], (), True).partition(_PROBE)[2]
        return self._encode(text)[self._closing_length :]

    def text(self, tokens: Sequence[int]) -> str:
        """A reply's text, without special tokens."""
        return self.tokenizer.decode([x for x in tokens if x not in self._special])

    def shortened(self, text: str, most_tokens: int) -> str:
        """`text`, cut to about `most_tokens`, with a note if it was."""
        start = _valid(text[: 64 * most_tokens])  # No token is this long on average.
        spans = self._tokenized(start)["offset_mapping"]
        kept = start[: spans[most_tokens][0]] if len(spans) > most_tokens else start
        return kept if len(kept) == len(text) else f"{kept} [cut: the result was too long]"

    def _through_stop(self, tokens: Sequence[int]) -> int:
        return next((i + 1 for i, x in enumerate(tokens) if x in self.stop_ids), 0)

    def _write(self, messages: Sequence[Message], tools: Sequence[Schema], prompts: bool) -> str:
        """Where the template leaves out tools or their results, they are written in as text."""
        messages = [dict(x) for x in messages]
        if tools and not self._describes_tools:
            own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(
                0, {"role": "system", "content": "\n\n".join([*own, instructions(tools)])}
            )
            tools = ()
        for x in messages:
            if "tool_calls" in x and not self._describes_tools:
                x["content"] += "".join(map(as_text, x.pop("tool_calls")))
            if x["role"] == "tool" and not self._has_tool_role:
                x |= {"role": "user", "content": f"Result of the tool: {x['content']}"}
        banned = {"assistant": self._special}  # It may write <think> and <tool_call>.
        safe = [self._inert(x, banned.get(x["role"], self._markup)) for x in messages]
        return self._render(safe, self._inert(tools, self._markup), prompts)

    def _render(self, messages: Sequence[Message], tools: Sequence[Schema], prompts: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=prompts,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # A template raises what it likes.
            roles = ", ".join(x["role"] for x in messages[:8])
            message = f"The model's chat template refused the roles {roles}. {one_line(error)}"
            raise InputError(message) from error

    def _shows(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> int:
        try:
            return self._render(messages, tools, True).count(_PROBE)
        except InputError:
            return 0

    @functools.cached_property
    def _describes_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": _PROBE, "description": "", "parameters": parameters}
        return self._shows(_ASKED, [{"type": "function", "function": function}]) > 0

    @functools.cached_property
    def _has_tool_role(self) -> bool:
        return self._shows([*_ANSWERED, {"role": "tool", "name": "f", "content": _PROBE}]) > 1

    def _inert(self, value: Any, banned: set[int]) -> Any:
        """`value`, with a marker inside each `banned` token of any text in it."""
        if isinstance(value, Mapping):
            return {self._inert(k, banned): self._inert(x, banned) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self._inert(x, banned) for x in value]
        if not isinstance(value, str):
            return value
        text = _valid(value)
        found = self._tokenized(text)
        spans = zip(found["input_ids"], found["offset_mapping"], strict=True)
        words = [(end, text[start:end].lstrip()) for x, (start, end) in spans if x in banned]
        cuts = [end - len(word) + 1 for end, word in words if len(word.rstrip()) > 1]
        if not cuts:
            return text
        pieces = (text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        return _CUT.join(self._inert(x, banned) for x in pieces)

    def _tokenized(self, text: str) -> Mapping[str, Any]:
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return self.tokenizer(text, **options, return_offsets_mapping=True)

    def _encode(self, text: str) -> list[int]:
        tokens = [x for piece in text.split(_CUT) for x in self._tokenized(piece)["input_ids"]]
        if max(tokens, default=0) >= self._vocabulary:
            word = json.dumps(self.tokenizer.decode([max(tokens)]))
            raise InputError(f"The tokenizer has the token {word}, which the model lacks.")
        return tokens


def _valid(text: str) -> str:
    """The tokenizer refuses a lone surrogate, which JSON and file names can hold."""
    return text.encode(errors="replace").decode()
