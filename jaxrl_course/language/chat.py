"""The task of a language model: prompts, tools, and a function that scores each conversation."""

import copy
import decimal
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Float

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, POSITIVE, setting
from jaxrl_course.envs.task import Task
from jaxrl_course.language.conversation import Conversation, Rules
from jaxrl_course.language.generation import Sampling
from jaxrl_course.language.model import LanguageModel
from jaxrl_course.language.rows import Row, checked_rows, prompt_of, prompt_row
from jaxrl_course.language.template import Message
from jaxrl_course.language.tools import checked_tools
from jaxrl_course.rollout.envs import LENGTH, RETURN

UTILIZATION = "slot_utilization"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?")


def _last_number(text: str) -> decimal.Decimal | None:
    found = _NUMBER.findall(text)
    return decimal.Decimal(found[-1].replace(",", "")) if found else None


def _answer(row: Row) -> str:
    answer = row["answer"]
    return (
        np.format_float_positional(answer, trim="-") if isinstance(answer, float) else str(answer)
    )


REWARDS: dict[str, Callable[[list[Message], Row], bool]] = {
    "exact": lambda messages, row: messages[-1]["content"].strip() == _answer(row).strip(),
    "number": lambda messages, row: (
        _last_number(messages[-1]["content"]) == _last_number(_answer(row))
    ),
}


class FunctionNotPassedIn:
    """Stands for a user's reward function or tool in a loaded folder, which stores no code."""

    ADVICE = (
        "This was trained with your own function {}, and a folder stores no code. Pass the Chat in "
        "again, in Python: rl.load(directory, task=...), or likewise to rl.resume."
    )

    def __init__(self, name: str, description: dict[str, Any]) -> None:
        self.__name__, self.description = name, description

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(self.ADVICE.format(self.__name__))


class Played(NamedTuple):
    """Finished conversations, with their rewards."""

    conversations: list[Conversation]
    rewards: Float[np.ndarray, "conversations"]
    utilization: float

    def totals(self) -> dict[str, Float[np.ndarray, "conversations"]]:
        """Each conversation's metrics. Its length is the tokens that the policy sampled."""
        each = self.conversations
        found = {LENGTH: [sum(x.sampled) for x in each], "truncated": [x.truncated for x in each]}
        if each[0].rules.tools:
            found["tool_calls"] = [len(x.outcomes) for x in each]
            found["tool_errors"] = [sum(y.failed for y in x.outcomes) for x in each]
        return {RETURN: self.rewards} | {k: np.array(x, np.float32) for k, x in found.items()}


class LanguageTask(Task):
    """A task of text, which has no `reset` or `step` for JAX to compile."""

    @property
    def _answers_differ(self) -> bool:
        """Whether its rows hold anything but prompts that could call for different replies."""
        return False

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(
            f"{type(self).__name__} is a task for a language model. Train it with rl.run and "
            "rl.language.GRPO, SFT or DPO, and play it with rl.evaluate or rl.record."
        )

    reset = step = _refuse  # pyright: ignore[reportAssignmentType]
    action_space = observation_space = property(_refuse)  # pyright: ignore[reportAssignmentType]


class NoTask(LanguageTask):
    """What SFT and DPO run on when they are given no task, and so have no evaluation."""

    @property
    def name(self) -> str:
        return "its own data"


class Chat(LanguageTask):
    """Conversations that begin from `rows`, may call `tools`, and are scored by `reward`.

    `reward(messages, row)` returns a number. It gets the whole conversation, which ends with the
    model's last reply, and the row that began it. A reply that was cut short has
    `"truncated": True`. In place of a function, "exact" compares the last reply with the row's
    "answer", and "number" compares the last number in each.

    Tools run in threads, several at a time. An exception in one goes back to the model as text.

    Example:
        rows = [{"prompt": "What is 2 + 3?", "answer": 5}]
        task = rl.language.Chat(rows, lambda messages, row: "5" in messages[-1]["content"])
    """

    rows: Any = setting(
        help='A list or a file of JSON lines. Each row has a "prompt": text, or messages.',
        static=True,
        kw_only=False,
    )
    reward: Any = setting(
        help='A function of (messages, row), or "exact" or "number".', static=True, kw_only=False
    )
    tools: Any = setting((), "Functions that the model may call.", static=True, kw_only=False)
    eval_rows: Any = setting(None, "Unseen rows, for evaluations; None takes `rows`.", static=True)
    max_new_tokens: int = setting(256, "The longest that one reply may be.", COUNT)
    max_steps_in_episode: int = setting(4, "The most replies in a conversation with tools.", COUNT)
    max_tool_tokens: int = setting(512, "A tool's result is cut to this length.", COUNT)
    tool_timeout: float = setting(60.0, "Seconds that the calls of one reply may take.", POSITIVE)

    def validate(self) -> None:
        named = isinstance(self.reward, str) and self.reward in REWARDS
        if not (named or callable(self.reward)):
            raise InputError(
                f"reward must be a function of (messages, row), or one of {', '.join(REWARDS)}, "
                f"got {self.reward!r}."
            )
        try:
            inspect.signature(self._reward_function).bind([], {})
        except TypeError as error:
            raise InputError(f"reward must take two arguments, (messages, row): {error}.") from None
        vars(self)["tools"] = checked_tools(() if self.tools is None else self.tools)
        for name in ("rows", "eval_rows")[: 1 if self.eval_rows is None else 2]:
            rows = vars(self)[name] = checked_rows(name, getattr(self, name), prompt_row)
            for number, row in enumerate(rows if named else (), 1):
                answer = row.get("answer")
                missing = answer is None or (isinstance(answer, float) and math.isnan(answer))
                if missing or (self.reward == "number" and _last_number(_answer(row)) is None):
                    raise InputError(
                        f'Row {number:,} of {name} has no "answer" for the reward {self.reward!r}.'
                    )

    @property
    def _reward_function(self) -> Callable[[list[Message], Row], Any]:
        return REWARDS[self.reward] if isinstance(self.reward, str) else self.reward

    @property
    def _evaluated(self) -> Sequence[Row]:
        return self.eval_rows or self.rows

    @property
    def _answers_differ(self) -> bool:
        rest = (
            {k: x for k, x in row.items() if k not in ("prompt", "messages")} for row in self.rows
        )
        return any(a != b for a, b in itertools.pairwise(map(repr, rest)))

    def _rules(self, model: LanguageModel, **changes: Any) -> Rules:
        settings = {x: getattr(self, x) for x in ("tools", "max_new_tokens", "max_tool_tokens")}
        settings |= {"max_turns": self.max_steps_in_episode, "tool_timeout": self.tool_timeout}
        rules = model._rules(**settings | changes)
        _check_passed_in(*rules.tools)
        return rules

    def _check(self, model: LanguageModel) -> None:
        """Raise now what a row would raise in the middle of training."""
        _check_passed_in(self.reward)
        tools = self._rules(model).schemas
        for name, rows in {"rows": self.rows, "eval_rows": self.eval_rows or ()}.items():
            check_rows_fit(model, name, ((prompt_of(x), tools) for x in rows))

    def _play(
        self, model: LanguageModel, rows: Sequence[Row], sampling: Sampling, group_size: int = 1
    ) -> Played:
        """Play `group_size` conversations from each row, and score them in order."""
        _check_passed_in(self.reward)
        rules = self._rules(model)
        played = [x for row in rows for x in model._begin(rules, prompt_of(row), group_size)]
        utilization = model._generate(played, sampling)
        rewards = [self._score(x, rows[i // group_size]) for i, x in enumerate(played)]
        return Played(played, np.array(rewards, np.float32), utilization)

    def _score(self, conversation: Conversation, row: Row) -> float:
        def where() -> str:
            reply = conversation.messages[-1]["content"]
            return f"for the reply {reply!r:.80} in the row {row!r:.120}"

        try:
            value = self._reward_function(copy.deepcopy(conversation.messages), _copied(row))
        except Exception as error:
            error.add_note(f"The reward function raised this {where()}.")
            raise
        is_number = hasattr(value, "__float__") and np.ndim(value) == 0
        if not (is_number and abs(float(value)) < 1e18):  # Its square must fit in float32.
            raise InputError(
                f"reward must return a finite number, and gave {value!r:.40} {where()}."
            )
        return float(value)


def check_rows_fit(
    model: LanguageModel, name: str, rows: Iterable[tuple[list[Message], Sequence[Any]]]
) -> None:
    """Refuse a row, given as its messages and tools, that is too long or that the template refuses.

    A token has at least one byte, so most rows need not be tokenised to know that they fit.
    """
    template, context, seen = model._base.template, model._base.architecture.context, set()
    for number, (messages, tools) in enumerate(rows, 1):
        roles = tuple(x["role"] for x in messages)
        if roles not in seen or 2 * len(ascii((messages, tools))) + 1024 > context:
            seen.add(roles)
            try:
                length = len(template.prompt(messages, tools))
            except InputError as error:
                raise InputError(f"Row {number:,} of {name}: {error}") from error
            model._check_length(f"Row {number:,} of {name}", length)


def _check_passed_in(*functions: Any) -> None:
    for function in functions:
        if isinstance(function, FunctionNotPassedIn):
            function()


def _copied(value: Any) -> Any:
    """A row's lists and dictionaries, so that a reward function cannot change the task."""
    if type(value) is list:
        return list(map(_copied, value))
    return {k: _copied(x) for k, x in value.items()} if type(value) is dict else value
