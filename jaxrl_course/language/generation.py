"""Play many conversations on a few slots, refilling each slot as soon as it is free."""

import collections
import itertools
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_course.backends.hardware import device_memory
from jaxrl_course.backends.language import sizes
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Key
from jaxrl_course.language import tools
from jaxrl_course.language.conversation import Conversation
from jaxrl_course.language.decoder import EMPTY, Decoder, slot_bytes
from jaxrl_course.language.lengths import common_length
from jaxrl_course.language.transformer import Transformer, Weights

_MOST_SET_ASIDE = 64  # conversations that wait for a tool without a slot
_QUICK_TOOL = 0.002  # seconds to wait for a new call, so that a quick tool misses no step


class Sampling(NamedTuple):
    """How tokens are drawn, and with how much of the machine."""

    key: Key
    temperature: float  # 0 takes the likeliest token.
    slots: int | None = None  # the most conversations at once; None is the hardware's usual
    memory: int | None = None  # bytes of each device; None is what is free
    refill: bool = True  # Without it, no slot is filled until all are free.


def generate(
    model: Transformer, weights: Weights, conversations: Sequence[Conversation], sampling: Sampling
) -> float:
    """Play each conversation to its end. Returns the share of slots' steps that gave a token.

    Conversations in a row that have the same prompt are a group, and it is computed once for them.
    So is whatever all prompts begin with.
    """
    scheduler = _Scheduler(model, weights, conversations, sampling)
    while scheduler.queue or scheduler.calls or scheduler.generating():
        scheduler.take_tool_results()
        scheduler.fill_slots()
        scheduler.sample_tokens()
    return sum(sum(x.sampled) for x in conversations) / scheduler.slot_steps


def slot_count(model: Transformer, wanted: int, length: int, memory: int) -> int:
    """`wanted`, or else the largest power of two that fits with `length` tokens in each."""
    if not (fitting := memory // (each := slot_bytes(model, length))):
        raise InputError(
            f"A conversation of {length:,} tokens needs {each / 2**20:,.0f} MiB, and "
            f"{memory / 2**20:,.0f} MiB is available. Lower max_new_tokens, or shorten the prompts."
        )
    return wanted if wanted <= fitting else 1 << fitting.bit_length() - 1


class _Scheduler:
    """Conversations go by their numbers. One in a slot has all but its last token in the cache."""

    def __init__(
        self, model: Transformer, weights: Weights, all_: Sequence[Conversation], sampling: Sampling
    ) -> None:
        self.all, self.sampling, self.slot_steps = all_, sampling, 0
        longest = max(min(len(x.prompt) + x.rules.growth, x.rules.context) for x in all_)
        wanted = min(len(all_), sampling.slots or sizes().slots)
        memory = device_memory() if sampling.memory is None else sampling.memory
        first = max(min(len(x.prompt) + x.rules.max_new_tokens, x.rules.context) for x in all_)
        self.decoder = Decoder(model, weights, slot_count(model, wanted, longest, memory), first)
        self.slots: list[int | None] = [None] * self.decoder.slots
        self.queue = collections.deque(range(len(all_)))  # ready, and in need of a slot
        self.calls = _ToolCalls()
        self.set_aside: dict[int, Any] = {}  # the caches of those that gave up a slot for a tool
        self.leader: list[int] = []  # for each conversation, the first of its group
        for _, group in itertools.groupby(all_, lambda x: x.prompt):
            self.leader += [len(self.leader)] * len(list(group))
        self.prompts: dict[int, Any] = {}  # the caches of groups' prompts, by leader
        starts = sorted(x.prompt[:-1] for x in all_)
        shared = starts[0][: common_length(starts[0], starts[-1])]
        self.decoder.read({0: (0, shared)})
        self.shared, self.cached = self.decoder.copy_of(0), [len(shared)] * len(all_)

    def generating(self) -> dict[int, int]:
        """The conversations that want a token, by slot."""
        seated = enumerate(self.slots)
        return {slot: i for slot, i in seated if i is not None and self.all[i].is_generating}

    def take_tool_results(self) -> None:
        """It blocks only when nothing else can go on."""
        idle = not self.generating() and not (self.queue and self._free_slots())
        for i, outcomes in self.calls.finished(wait=idle):
            self.all[i].answer(outcomes)
            if i in self.set_aside and self.all[i].stop_reason:
                del self.set_aside[i]
            elif i in self.set_aside:
                self.queue.appendleft(i)

    def fill_slots(self) -> None:
        """Give free slots to the queue, and read all new text into the cache."""
        leaders, followers = {}, {}
        for slot in self._free_slots()[: len(self.queue)]:
            if (old := self.slots[slot]) is not None and self.all[old].calls:
                self.set_aside[old] = jax.device_get(self.decoder.copy_of(slot))
            i = self.slots[slot] = self.queue.popleft()
            if i in self.set_aside:
                self.decoder.put(slot, self.set_aside.pop(i))
            elif self.leader[i] == i:
                self.decoder.put(slot, self.shared)
                leaders[slot] = i
            else:
                followers[slot] = i
        unread = {slot: i for slot, i in self.generating().items() if slot not in followers}
        self.decoder.read(
            {slot: (n := self.cached[i], self.all[i].tokens[n:-1]) for slot, i in unread.items()}
        )
        for slot, i in leaders.items():
            if self._has_follower(i):
                self.prompts[i] = self.decoder.copy_of(slot)
        for slot, i in followers.items():
            self.decoder.put(slot, self.prompts[self.leader[i]])
            if not self._has_follower(i):
                del self.prompts[self.leader[i]]

    def sample_tokens(self) -> None:
        """One step of every slot. A reply that ends in calls has its tools started."""
        if not (generating := self.generating()):
            return
        tokens, positions, streams = np.zeros((3, len(self.slots)), np.int32)
        positions[:] = EMPTY
        for slot, i in generating.items():
            self.cached[i] = length = len(self.all[i].tokens)
            tokens[slot], positions[slot], streams[slot] = self.all[i].tokens[-1], length - 1, i
        drawn = self.decoder.step(tokens, positions, streams, *self.sampling[:2])
        self.slot_steps += len(self.slots)
        for slot, i in generating.items():
            self.all[i].add(drawn[0][slot], drawn[1][slot], drawn[2][slot])
            if self.all[i].calls:
                self.calls.start(i, self.all[i])

    def _has_follower(self, i: int) -> bool:
        return self.leader[i + 1 : i + 2] == [self.leader[i]]

    def _free_slots(self) -> list[int]:
        """The empty ones, and then those whose conversations are waiting for a tool."""
        seated = [None if i is None else self.all[i] for i in self.slots]
        empty = [slot for slot, x in enumerate(seated) if x is None or x.stop_reason]
        if not self.sampling.refill:
            return empty if len(empty) == len(seated) else []
        waiting = [slot for slot, x in enumerate(seated) if x and x.calls]
        return empty + waiting[: max(0, _MOST_SET_ASIDE - len(self.set_aside))]


class _ToolCalls:
    """The calls in progress. Their threads are daemons, so a hung tool cannot block the exit."""

    def __init__(self) -> None:
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # By the conversation's number: its deadline, the conversation, and its calls.
        self._waiting: dict[int, tuple[float, Conversation, Any]] = {}
        self._started = 0.0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def start(self, number: int, conversation: Conversation) -> None:
        rules, calls, self._started = conversation.rules, conversation.calls, time.monotonic()
        named = {x.__name__: x for x in rules.tools}

        def call() -> None:
            self._results.put((number, calls, [tools.run(named, x) for x in calls]))

        self._waiting[number] = self._started + rules.tool_timeout, conversation, calls
        threading.Thread(target=call, daemon=True).start()

    def finished(self, wait: bool) -> list[tuple[int, list[tools.Outcome]]]:
        """The outcomes that have come or timed out. With `wait`, there is at least one."""
        found = []
        while self._waiting:
            first = min(self._waiting, key=lambda number: self._waiting[number][0])
            deadline, conversation, calls = self._waiting[first]
            until = deadline if wait and not found else min(deadline, self._started + _QUICK_TOOL)
            try:
                number, calls, outcomes = self._results.get(
                    timeout=max(0, until - time.monotonic())
                )
            except queue.Empty:
                if until < deadline:
                    break
                text = f"Error: no result came within {conversation.rules.tool_timeout:g} seconds"
                names = [x["function"]["name"] if x else "" for x in calls]
                number, outcomes = first, [tools.Outcome(name, text, True) for name in names]
            if number in self._waiting and self._waiting[number][2] is calls:  # or it came too late
                del self._waiting[number]
                found.append((number, outcomes))
        return found
