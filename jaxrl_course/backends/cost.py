"""A rough price for a vmapped function, read from its trace. It is the same on every machine."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.core.types import Tree

_TRIPS = 32  # a guess, for a loop of unknown length
_HOST_CALL = 1e6  # for each number, since what the host does with it is unknown
_PRODUCTS_FOR_ONE = 8  # multiplications in a matrix product, for the price of one number
# What an operation pays for each number, where that is not 1.
_WEIGHTS = {
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in", "sort", "cumsum"), 16),
    **dict.fromkeys(("sin", "cos", "exp", "log", "tanh", "pow", "erf_inv", "atan2"), 4),
    **dict.fromkeys(("cholesky", "lu", "qr", "svd", "eigh", "triangular_solve", "fft"), 64),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "convert_element_type"), 0.25),
}


class Cost(NamedTuple):
    """In numbers read or written."""

    operations: float  # that must be started, however few the rows
    shared: float  # for any number of rows, such as the weights of a network
    each: float  # for each row

    @staticmethod
    def of(batched: Callable[..., Tree], whole: Tree, row: Any) -> "Cost":
        """Of `batched(whole, rows)`, where each of the rows is shaped like `row`."""
        rows = (jax.ShapeDtypeStruct((count, *row.shape), row.dtype) for count in (2, 3))
        traces = (jax.jit(batched).trace(whole, x).jaxpr.jaxpr for x in rows)
        (operations, two), (_, three) = map(_count, traces)
        return Cost(operations, max(3 * two - 2 * three, 0), max(three - two, 1))

    def of_rows(self, count: int, hardware: Hardware) -> float:
        return self.operations * hardware.numbers_in_a_launch + self.shared + count * self.each


def _count(jaxpr: Any) -> tuple[float, float]:
    """The operations, and the numbers that they touch."""
    operations = numbers = 0.0
    for equation in jaxpr.eqns:
        trips = {"scan": equation.params.get("length"), "while": _TRIPS}
        times = trips.get(equation.primitive.name, 1)
        inner = [_count(x) for x in jaxprs_in_params(equation.params)]
        for started, touched in inner or [(1, _numbers(equation))]:
            operations, numbers = operations + times * started, numbers + times * touched
    return operations, numbers


def _numbers(equation: Any) -> float:
    name = equation.primitive.name
    read, written = ([x.aval.size for x in xs] for xs in (equation.invars, equation.outvars))
    if "callback" in name:
        return _HOST_CALL * max([1, *read, *written])
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        return sum(read) + written[0] * terms / _PRODUCTS_FOR_ONE
    if name == "conv_general_dilated":
        filters = equation.invars[1].aval.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return sum(read) + written[0] * read[1] / filters / _PRODUCTS_FOR_ONE
    if name in ("gather", "slice", "dynamic_slice"):
        read = []
    return _WEIGHTS.get(name, 1) * max([0, *read, *written])
