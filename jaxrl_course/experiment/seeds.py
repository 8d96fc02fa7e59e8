"""What a user may pass as `seeds`."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import RUNS, listed, within
from jaxrl_course.core.settings import Rule, checked

SEED = Rule(lambda seed: 0 <= seed < 2**32, "between 0 and 2**32 - 1")


def checked_seeds(seeds: Any) -> Sequence[int]:
    if _is_count(seeds):
        return range(within("seeds", seeds, RUNS))
    if isinstance(seeds, range) and seeds and SEED.holds(seeds[0]) and SEED.holds(seeds[-1]):
        return seeds[: within("seeds", len(seeds), RUNS)]
    found = [checked("seeds", seed, "int", SEED) for seed in listed("seeds", seeds, RUNS)]
    if not found or len(set(found)) < len(found):
        raise InputError("seeds must be a count, or a list of different seeds that is not empty.")
    return found


def seeds_to_add(wanted: Any, held: Sequence[int]) -> list[int]:
    """A count goes on from the largest seed."""
    seeds, known = checked_seeds(wanted), set(held)
    if not _is_count(wanted):
        return [seed for seed in seeds if seed not in known]
    if len(seeds) < len(held):
        raise InputError(
            f"seeds is the new total, so it must be at least {len(held)}, got {len(seeds)}."
        )
    return list(range(max(held) + 1, max(held) + 1 + len(seeds) - len(held)))


def _is_count(seeds: Any) -> bool:
    return isinstance(seeds, numbers.Number | str) or not isinstance(seeds, Iterable)
