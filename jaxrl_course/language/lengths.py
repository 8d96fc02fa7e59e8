"""How long a sequence is padded to, and how much of it two sequences share."""

from collections.abc import Sequence
from typing import Any


def padded_length(length: int, least: int = 64) -> int:
    """The next power of two, so that sequences of many lengths share a few compiled programs."""
    return max(least, 1 << (length - 1).bit_length())


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest prefix of both."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
