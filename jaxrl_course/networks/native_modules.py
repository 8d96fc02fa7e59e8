"""Running a user's module with its layers in the native kernel, and the rest of it as written."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, subjaxprs
from jaxtyping import Array

from jaxrl_course.backends.layers import ACTIVATIONS, CONVOLUTION, DENSE, NORM, Layer
from jaxrl_course.backends.strategy import without_kernel
from jaxrl_course.backends.training import kernel_lanes
from jaxrl_course.core.types import Tree
from jaxrl_course.networks.layer_patterns import ADD, JOIN, RESHAPE, Step, steps_of, variables
from jaxrl_course.networks.stack import Stack


def with_native_layers(function: Callable[[], Tree]) -> Tree:
    """`function()`. Layers that follow one another become one call, as the default networks' do."""
    if not kernel_lanes():
        return function()
    with without_kernel():
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.structure(shapes).unflatten(_Replay(traced).outputs())


def has_products(jaxpr: Any) -> bool:
    """Whether it leaves any matrix product or convolution to XLA."""
    products = (x.primitive.name in ("dot_general", "conv_general_dilated") for x in jaxpr.eqns)
    return any(products) or any(map(has_products, subjaxprs(jaxpr)))


class _Replay:
    """Runs a trace again. A variable holds a `Stack` for as long as more layers might join it."""

    def __init__(self, traced: Any) -> None:
        self.jaxpr, self.steps = traced.jaxpr, steps_of(traced.jaxpr)
        self.values: dict[Any, Any] = dict(zip(self.jaxpr.constvars, traced.consts, strict=True))
        read = [*self.jaxpr.outvars, *(x for step in self.steps for x in step.inputs)]
        self.readers = collections.Counter(variables(read))

    def outputs(self) -> list[Array]:
        for step in self.steps:
            stack = self.as_stack(step)
            results = self.as_written(step) if stack is None else [stack]
            self.values.update(zip(step.equation.outvars, results, strict=True))
        return [jnp.asarray(self.array(x)) for x in self.jaxpr.outvars]

    def array(self, atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        if isinstance(value := self.values[atom], Stack):
            self.values[atom] = value.output().reshape(atom.aval.shape)
        return self.values[atom]

    def waiting(self, atom: Any) -> Stack | None:
        """Its stack, if it has not run yet and nothing else reads it."""
        value = None if isinstance(atom, Literal) else self.values[atom]
        return value if isinstance(value, Stack) and self.readers[atom] == 1 else None

    def unfinished(self, atom: Any) -> Stack | None:
        """Its stack, if the last layer can still take a bias or an activation."""
        stack = self.waiting(atom)
        return stack if stack and stack.layers and not stack.layers[-1].activation else None

    def as_written(self, step: Step) -> list[Any]:
        inputs, equation = map(self.array, step.inputs), step.equation
        if step.kind in ACTIVATIONS:
            return [ACTIVATIONS[step.kind](*inputs)]
        with equation.ctx.manager:
            found = equation.primitive.bind(
                *inputs, **equation.primitive.get_bind_params(equation.params)
            )
        return found if equation.primitive.multiple_results else [found]

    def as_stack(self, step: Step) -> Stack | None:
        kind, inputs = step.kind, step.inputs
        if kind in (DENSE, NORM, CONVOLUTION):
            return self.with_layer(step)
        if kind in ACTIVATIONS and (stack := self.unfinished(inputs[0])):
            return stack.activate(kind)
        if kind == ADD:
            return self.with_sum(*inputs) or self.with_sum(*inputs[::-1])
        if kind == JOIN:
            return Stack.of(*(jnp.asarray(self.array(x)) for x in inputs))
        return self.waiting(inputs[0]) if kind == RESHAPE else None

    def with_layer(self, step: Step) -> Stack:
        x, weights = step.inputs[0], self.array(step.inputs[1])
        stack, shape = self.waiting(x), x.aval.shape
        bias = jnp.zeros(weights.shape[-1], weights.dtype)
        if step.kind != CONVOLUTION:
            if not (stack and stack.size == shape[-1]):
                stack = Stack.of(jnp.reshape(self.array(x), (-1, shape[-1])))
            return stack.add(Layer(weights, bias, DENSE if step.kind == DENSE else NORM))
        padding, strides = (step.equation.params[k] for k in ("padding", "window_strides"))
        if not (stack and stack.shape == shape) or any(map(any, padding)):
            stack = Stack.of(jnp.pad(self.array(x), [(0, 0), *padding, (0, 0)]))
        return stack.add(Layer(weights, bias, CONVOLUTION, strides=strides))

    def with_sum(self, x: Any, other: Any) -> Stack | None:
        """`x + other`, where that is a bias, or the input of the residual block that gave `x`."""
        if not (stack := self.unfinished(x)):
            return None
        last, shape = stack.layers[-1], x.aval.shape
        if (
            other.aval.shape == (1,) * (len(shape) - 1) + shape[-1:]
            and shape[-1:] == last.bias.shape
        ):
            return stack.change_last(bias=last.bias + self.array(other).reshape(-1))
        plain = last.kind == DENSE and not any(layer.skip for layer in stack.layers)
        fits = len(stack.parts) == 1 and other.aval.shape == shape == stack.shape
        if plain and fits and self.array(other) is stack.parts[0]:
            return stack.change_last(skip=len(stack.layers))
        return None
