"""Which fields are static follows from what a type is, not from how it is spelt."""

# ruff: noqa: UP006, UP007, UP035, UP045
import enum
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, NewType, Optional, Tuple, Union

import jax
import pytest
from jaxtyping import Array, Float

import jaxrl_course as rl

Size = int


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    first: float


def holding(kind, value):
    return type("Held", (rl.Task,), {"__annotations__": {"x": kind}, "__module__": __name__})(
        x=value
    )


@pytest.mark.parametrize(
    ("kinds", "value", "static"),
    [
        ((int | None, Optional[int], None | int, Union[None, int], "Optional[int]"), 3, True),
        (("Size", Optional["Size"], Annotated[int, "cells"], NewType("Cells", int)), 3, True),
        ((int | float, float | int, Literal[3], "int | Unimported"), 3, True),
        ((tuple[int, ...], Tuple[int, ...], Optional[tuple], "Tuple[int, ...]"), (1, 2), True),
        ((Callable, Optional[Callable], "Callable[[unimported.Thing], int]"), len, True),
        ((Colour, Colour | None), Colour.RED, True),
        ((float, Optional[float], "float | None", Any, "Unimported", "any words"), 0.5, False),
        ((Array, Float[Array, ""], int | Array, Array | int, jax.typing.ArrayLike), 3, False),
        ((Pair, tuple[Array], Tuple[Array]), Pair(0.5), False),
    ],
)
def test_every_spelling_of_a_type_is_treated_alike(kinds, value, static):
    assert [not jax.tree.leaves(holding(kind, value)) for kind in kinds] == [static] * len(kinds)


@pytest.mark.parametrize("kind", [int | None, Optional[int], "None | int"])
def test_every_spelling_is_checked_alike(kind):
    assert [repr(holding(kind, x).x) for x in (None, 2.0)] == ["None", "2"]
    with pytest.raises(ValueError, match="x must be a whole number"):
        holding(kind, 2.5)


def test_a_users_float_may_be_infinite_but_not_nan():
    assert holding(Optional[float], math.inf).x == math.inf
    with pytest.raises(ValueError, match="finite"):
        holding(Optional[float], math.nan)
    with pytest.raises(ValueError, match="finite"):
        rl.PPO(learning_rate=math.inf)
