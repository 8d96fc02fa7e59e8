"""How many steps of a loop to write out. Each trip costs launches, and each copy compiling."""

from typing import Any

import jax
from jax.extend.core import subjaxprs

_MOST_COPIES = 32  # A longer chain repeats its own arithmetic inside one kernel.


def copies(step: jax.stages.Traced, length: int, operations: int) -> int:
    """The most that divide `length`, and together have no more than `operations`."""
    size = _count(step.jaxpr.jaxpr)
    most = max(1, min(_MOST_COPIES, operations // size))
    return max(n for n in range(1, most + 1) if length % n == 0)


def _count(jaxpr: Any) -> int:
    return 1 + len(jaxpr.eqns) + sum(map(_count, subjaxprs(jaxpr)))
