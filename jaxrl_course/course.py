"""Two helpers for the notebooks."""

from typing import Any

import numpy as np

from jaxrl_course.backends.hardware import Hardware

__all__ = ["check", "sized"]


def sized(cpu: int, accelerator: int) -> int:
    """One size for a CPU, and another for a GPU or TPU."""
    return cpu if Hardware.current().shares_memory else accelerator


def check(answer: Any, right: Any, tolerance: float = 0.01) -> str:
    """Mark an exercise, without giving its answer away. None is not yet answered."""
    if answer is None:
        return "Your turn: replace None with your answer."
    if isinstance(answer, str) or isinstance(right, str):
        return "Right." if answer == right else "Not yet."
    close = np.shape(answer) == np.shape(right) and np.allclose(answer, right, 0, tolerance)
    return "Right." if close else "Not yet."
