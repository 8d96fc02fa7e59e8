"""What is lost when a user's numbers are rounded to the 32 bits that networks compute in."""

import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxrl_course.core.errors import InputError


def check_float32(names: Sequence[str], values: Float[np.ndarray, "rows columns"]) -> None:
    """Warn of columns, such as Unix times, whose differences are too small for their size."""
    blurred = []
    for name, column in zip(names, values.T, strict=True):
        if np.abs(column).max() > np.finfo(np.float32).max:
            raise InputError(f"The column {name} has numbers too large for 32 bits. Rescale it.")
        error = np.abs(column.astype(np.float32) - column).max()
        whole_numbers_move = error >= 1 and not (column % 1).any()
        if np.ptp(column) > 1e-12 and (error > 0.01 * column.std() or whole_numbers_move):
            blurred.append(name)
    if blurred:
        warnings.warn(
            f"In 32 bits, different values of {', '.join(blurred)} round to the same number. "
            "Subtract a typical value from each such column.",
            stacklevel=3,
        )
