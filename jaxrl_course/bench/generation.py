"""Waiting for the longest reply against refilling its neighbours' slots, on a language model."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrl_course.bench import measure, straggler
from jaxrl_course.core.limits import within
from jaxrl_course.core.settings import POSITIVE, checked, unknown
from jaxrl_course.language.conversation import Conversation
from jaxrl_course.language.generation import Sampling
from jaxrl_course.language.model import LanguageModel

_GROUP_SIZE, _MOST_SLOTS = 8, 4096
_SCHEDULES = "barrier", "refill"


def waiting_and_refilling(
    model: LanguageModel, workloads: Sequence[str], slots: Sequence[int], repeats: int
) -> list[dict[str, Any]]:
    """Both schedules sample the same replies, 16 for each slot.

    Each reply's length is drawn from the workload, and the model writes on past its stop token.
    """
    repeats, rows = checked("repeats", repeats, "int", POSITIVE), []
    for name in set(workloads) - straggler.DISTRIBUTIONS.keys():
        raise unknown("workload for a language model", name, straggler.DISTRIBUTIONS)
    cases = list(itertools.product(workloads, [within("lanes", x, _MOST_SLOTS) for x in slots]))
    for name, count in tqdm(cases, leave=False):
        replies = straggler.EPISODES_PER_ENV * count
        lengths = np.random.default_rng(0).choice(straggler.lengths(name), replies).tolist()
        _play(model, [max(lengths)] + [1] * max(count, _GROUP_SIZE), count, True)  # This compiles.
        rounds = [
            {x: _play(model, lengths, count, x == "refill") for x in _SCHEDULES}
            for _ in range(repeats)
        ]
        for schedule in _SCHEDULES:
            _, utilization, tokens = rounds[0][schedule]
            row = {"workload": name, "slots": count, "schedule": schedule, "tokens": tokens}
            row |= measure.middle_and_spread([x[schedule][0] for x in rounds])
            rows.append(
                row | {"utilization": utilization, "tokens_per_second": tokens / row["seconds"]}
            )
    return rows


def _play(
    model: LanguageModel, lengths: Sequence[int], slots: int, refill: bool
) -> tuple[float, float, int]:
    """The seconds, the utilization and the tokens."""
    rules, played = model._rules(max_new_tokens=1), list[Conversation]()
    for i, length in enumerate(lengths):
        asked = [{"role": "user", "content": f"Write a story about the number {i // _GROUP_SIZE}."}]
        played += model._begin(
            dataclasses.replace(rules, max_new_tokens=length, stop_ids=()), asked
        )
    sampling = Sampling(jax.random.key(0), 1.0, slots, refill=refill)
    seconds, utilization = measure.timed(lambda: model._generate(played, sampling))
    return seconds, utilization, sum(sum(x.sampled) for x in played)
