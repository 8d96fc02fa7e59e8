"""How JAX differentiates a function that the kernel can run both forward and backward."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.interpreters import ad
from jaxtyping import Array

from jaxrl_course.backends.cpu.primitive import Operation, Shape, holding


class Function(Protocol):
    """A function with one output. Its handlers are `jaxrl_NAME_forward` and `_backward`."""

    @property
    def name(self) -> str: ...

    def values(self, *arrays: Array) -> Sequence[Array]:
        """In plain JAX: the output, and then what the backward handler reads."""
        ...

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        """Of those values."""
        ...

    def table(self, *shapes: Shape) -> Sequence[int]:
        """What the handlers cannot tell from the arrays' sizes."""
        ...

    def work(self, *shapes: Shape) -> int:
        """About how many multiplications the output takes."""
        ...

    def first_parameter(self) -> int:
        """Its place among the arguments."""
        ...

    def gradients_for(self, moving: Sequence[bool]) -> tuple[bool, ...]:
        """Which gradients the backward handler gives, when these are needed."""
        ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward(Operation):
    """The output or, for a gradient to come, all the values."""

    function: Function
    keeps_all: bool = False

    def handler(self) -> str:
        return f"jaxrl_{self.function.name}_forward"

    def twin(self, *arrays: Array) -> Sequence[Array]:
        return self.function.values(*arrays)[: None if self.keeps_all else 1]

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return self.function.shapes(*shapes)[: None if self.keeps_all else 1]

    def attributes(self, *shapes: Shape) -> dict[str, Any]:
        return {"table": np.array(self.function.table(*shapes), np.int64)}

    def work(self, *shapes: Shape) -> int:
        return self.function.work(*shapes)

    def own_to_a_run(self) -> int:
        return self.function.first_parameter()

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        if self.keeps_all:  # a second derivative
            return super().jvp(arrays, tangents)
        values = dataclasses.replace(self, keeps_all=True)(*arrays)
        wanted = self.function.gradients_for([not isinstance(x, ad.Zero) for x in tangents])
        moving = map(ad.instantiate_zeros, itertools.compress(tangents, wanted))
        tangent = Tangent(lanes=self.lanes, batched=self.batched, forward=self, wanted=wanted)
        return values[:1], tangent(*arrays, *values, *moving)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Derivative(Operation):
    """Its arguments begin with the function's own, and its values, which the twin does without."""

    forward: Forward
    wanted: tuple[bool, ...]  # for each of the function's arguments

    def own_to_a_run(self) -> int:
        return self.forward.own_to_a_run()

    def of_wanted(self, arrays: Sequence[Array]) -> tuple[Any, tuple[Array, ...]]:
        """The output as a function of the wanted arguments alone, and those arguments."""
        given = arrays[: len(self.wanted)]
        function = holding(self.forward.twin, given, self.wanted)
        return function, tuple(itertools.compress(given, self.wanted))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tangent(_Derivative):
    """How the output moves with the wanted arguments. `jax.grad` turns it into `Backward`."""

    def twin(self, *arrays: Array) -> Sequence[Array]:
        return jax.jvp(*self.of_wanted(arrays), arrays[-sum(self.wanted) :])[1]

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return [shapes[len(self.wanted)]]

    def transpose(self, cotangents: Sequence[Array], arrays: Sequence[Any]) -> Sequence[Array]:
        known = len(arrays) - sum(self.wanted)
        gradients = Backward(**vars(self))(*arrays[:known], *cotangents)
        return list(itertools.compress(gradients, map(ad.is_undefined_primal, arrays[known:])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward(_Derivative):
    """The gradients of the wanted arguments, from that of the output."""

    def handler(self) -> str:
        return f"jaxrl_{self.forward.function.name}_backward"

    def twin(self, *arrays: Array) -> Sequence[Array]:
        function, wanted = self.of_wanted(arrays)
        return jax.vjp(function, *wanted)[1]([arrays[-1]])

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return list(itertools.compress(shapes, self.wanted))

    def attributes(self, *shapes: Shape) -> dict[str, Any]:
        wanted = np.array(self.wanted, np.int64)
        return self.forward.attributes(*shapes[: len(wanted)]) | {"wanted": wanted}

    def work(self, *shapes: Shape) -> int:
        return 2 * self.forward.work(*shapes[: len(self.wanted)])
