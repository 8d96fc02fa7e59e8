"""One conversation, as it grows token by token and turn by turn."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxrl_course.language.template import ChatTemplate, Message
from jaxrl_course.language.tools import Call, Outcome, Schema, Tool, as_text, parse, schema

# Why a conversation stopped. All but the first are truncations.
ENDED, TOKEN_LIMIT, TURN_LIMIT, CONTEXT_LIMIT = (
    "ended",
    "token_limit",
    "turn_limit",
    "context_limit",
)


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a conversation may do, and how long it may be."""

    template: ChatTemplate
    context: int
    stop_ids: tuple[int, ...]
    max_new_tokens: int
    tools: tuple[Tool, ...] = ()
    max_turns: int = 4
    max_tool_tokens: int = 512
    tool_timeout: float = 60.0

    @functools.cached_property
    def schemas(self) -> list[Schema]:
        return list(map(schema, self.tools))

    @property
    def growth(self) -> int:
        """The tokens that may follow a prompt, at one call of a tool in each turn."""
        between = (self.max_turns - 1) * bool(self.tools)
        return self.max_new_tokens + between * (self.max_new_tokens + self.max_tool_tokens + 32)


class Conversation:
    """The messages, and beside them the exact tokens that the model read and wrote.

    Tokens are only ever appended. Text is decoded from them, and never encoded again.
    """

    def __init__(self, rules: Rules, messages: Sequence[Message], prompt: Sequence[int]) -> None:
        self.rules, self.messages, self.prompt = rules, copy.deepcopy(list(messages)), tuple(prompt)
        self.tokens = list(prompt)
        self.sampled = [False] * len(prompt)  # whether the policy chose each token
        self.log_probs = [0.0] * len(prompt)  # under the policy, as it was when it chose
        self.entropy = 0.0  # summed over the sampled tokens
        self.calls: list[Call | None] = []  # those that it is waiting for
        self.outcomes: list[Outcome] = []
        self.stop_reason: str | None = None
        self._reply_start, self._turns = len(prompt), 0

    @property
    def is_generating(self) -> bool:
        return not (self.stop_reason or self.calls)

    @property
    def truncated(self) -> bool:
        return self.stop_reason != ENDED

    def add(self, token: int, log_prob: float, entropy: float) -> None:
        """Take a sampled token. It may end the reply, and with that the conversation."""
        self.tokens.append(token)
        self.sampled.append(True)
        self.log_probs.append(log_prob)
        self.entropy += entropy
        if token in self.rules.stop_ids:
            self._end_reply()
        elif len(self.tokens) - self._reply_start == self.rules.max_new_tokens:
            self._cut_reply(TOKEN_LIMIT)
        elif len(self.tokens) >= self.rules.context:
            self._cut_reply(CONTEXT_LIMIT)

    def answer(self, outcomes: Sequence[Outcome]) -> None:
        """Take the outcomes of `calls`, and begin the next reply."""
        template, most = self.rules.template, self.rules.max_tool_tokens
        results = [
            {"role": "tool", "name": x.name, "content": template.shortened(x.text, most)}
            for x in outcomes
        ]
        between, self.calls = template.after_tools(results), []
        self.outcomes += outcomes
        if len(self.tokens) + len(between) >= self.rules.context:
            self.stop_reason = CONTEXT_LIMIT
            return
        self.messages += results
        self.tokens += between
        self.sampled += [False] * len(between)
        self.log_probs += [0.0] * len(between)
        self._reply_start = len(self.tokens)

    def _end_reply(self) -> None:
        text = self.rules.template.text(self.tokens[self._reply_start : -1])
        text, calls = parse(text) if self.rules.tools else (text, [])
        message: dict[str, Any] = {"role": "assistant", "content": text}
        self.messages.append(
            message | {"tool_calls": x} if (x := [*filter(None, calls)]) else message
        )
        self._turns += 1
        if calls and self._turns < self.rules.max_turns:
            self.calls = calls
        else:
            self.stop_reason = TURN_LIMIT if calls else ENDED

    def _cut_reply(self, reason: str) -> None:
        """A call in it may be half written, so none is made."""
        text = self.rules.template.text(self.tokens[self._reply_start :])
        self.messages.append({"role": "assistant", "content": text, "truncated": True})
        self.stop_reason = reason


def in_brief(messages: Sequence[Message]) -> str:
    """The end of a conversation, for a terminal. Control characters are shown, and not obeyed."""
    lines = []
    for x in [x for x in messages if x["role"] != "system"][-6:]:
        text = x["content"] + "".join(map(as_text, x.get("tool_calls", ())))
        text = text if len(text) <= 300 else f"{text[:150]} ... {text[-145:]}"
        lines.append(f"{x['role']:>9}: {text!r}" + " (truncated)" * x.get("truncated", False))
    return "\n".join(lines)
