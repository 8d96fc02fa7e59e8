"""Clipping and Adam's step on all the parameters, in one native call."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import Array

from jaxrl_course.backends.cpu.primitive import Operation, Shape


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam(Operation):
    """`step`, which `training.adam_step` describes, with its arguments and results flattened."""

    step: Callable[..., Any]
    constants: tuple[float, float, float]
    leaves: int

    def handler(self) -> str:
        return "jaxrl_adam"

    def twin(self, *arrays: Array) -> Sequence[Array]:
        n = self.leaves
        trees = (list(arrays[i * n : (i + 1) * n]) for i in range(4))
        *after, length = self.step(*trees, *arrays[4 * n :])
        return [*(x for tree in after for x in tree), length]

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return [*shapes[: 3 * self.leaves], ()]

    def attributes(self, *shapes: Shape) -> dict[str, Any]:
        return dict(zip(("first_decay", "second_decay", "epsilon"), self.constants, strict=True))

    def work(self, *shapes: Shape) -> int:
        """A parameter takes about as long as 40 of a product's multiplications."""
        return 40 * sum(map(math.prod, shapes[: self.leaves]))

    def aliases(self) -> dict[int, int]:
        return {i: i for i in range(3 * self.leaves)}
