"""One run's parameters and optimiser on the devices, and the gradient step that moves them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_course.agents.agent import State
from jaxrl_course.backends.hardware import MARGIN
from jaxrl_course.backends.language import sizes
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.types import Metrics, Tree
from jaxrl_course.language.lengths import padded_length
from jaxrl_course.language.packing import Example, Pack, log_probs, packs
from jaxrl_course.language.transformer import Transformer, Weights
from jaxrl_course.ops import adam


class Pass(NamedTuple):
    """The compiled forward and backward pass for packs of one size."""

    program: Any
    remat: bool
    bytes: int  # of each device, beyond the weights and the state


class Learner:
    """Accumulates a gradient over as many passes as memory needs, and takes Adam's step.

    `settings` is the agent without its model and data. `reference` replaces the parameters in the
    reference policy, and is None where the loss has none. `memory` is what each device has free,
    beyond the model's weights.
    """

    def __init__(
        self,
        settings: Any,
        model: Transformer,
        weights: Weights,
        state: State,
        reference: Weights | None,
        memory: int,
    ) -> None:
        self._settings, self._model, self._weights = settings, model, weights
        self.state, self._reference = state, reference
        self.has_stepped = False  # in this iteration. The batch resets it when one is logged.
        self.memory = memory - device_bytes((state, state.params, reference))  # with a gradient
        most = settings.tokens_per_pass or sizes().tokens_per_pass
        self.most_tokens = padded_length(most + 1) // 2
        self.passes: dict[int, Pass] = {}

    def descend(
        self, examples: Sequence[Example], count: int, step_size: float
    ) -> dict[str, float]:
        """One step on the sum of the examples' losses over `count`. Returns the mean metrics."""
        gradient, sums = self.gradient(examples)
        (params, moments), self.has_stepped = self.state[:2], True
        numbers = count, step_size, self._settings.max_grad_norm
        params, moments, length = apply(self._model, params, moments, gradient, *numbers)
        self.state = State(params, moments)
        return {name: x / count for name, x in sums.items()} | {"grad_norm": float(length)}

    def gradient(self, examples: Sequence[Example]) -> tuple[Weights, dict[str, float]]:
        """The gradient and the metrics, each summed over the examples."""
        parts, each = self.plan(examples), []
        total = jax.tree.map(jnp.zeros_like, self.state.params)
        for pack in parts:
            total, terms = self.passes[len(pack.tokens)].program(*self._arguments(pack), total)
            each.append(terms)
        return total, jax.tree.map(lambda *x: float(sum(x)), *jax.device_get(each))

    def plan(self, examples: Sequence[Example]) -> list[Pack]:
        """Packs that fit, by XLA's own figures: first by rematerialising, and then by halving."""
        while True:
            parts = list(packs(examples, self.most_tokens))
            misfit = next((x for x in parts if self._pass(x).bytes > self.memory), None)
            if misfit is None:
                return parts
            if not misfit.targets.example.any() or len(misfit.tokens) == padded_length(1):
                raise InputError(
                    f"Learning from {len(misfit.tokens):,} tokens at once needs "
                    f"{self._pass(misfit).bytes / 2**20:,.0f} MiB, and {self.memory / 2**20:,.0f} "
                    "MiB is available. Use shorter conversations, or a smaller model."
                )
            self.most_tokens = len(misfit.tokens) // 2

    def _pass(self, pack: Pack) -> Pass:
        if len(pack.tokens) not in self.passes:
            chosen = self._settings.remat
            for remat in (False, True) if chosen is None else (chosen,):
                arguments = self._model, remat, *self._arguments(pack), self.state.params
                program: Any = _accumulate.lower(*arguments).compile()
                needed = math.ceil(MARGIN * program.memory_analysis().temp_size_in_bytes)
                self.passes[len(pack.tokens)] = Pass(program, remat, needed)
                if needed <= self.memory:
                    break
        return self.passes[len(pack.tokens)]

    def _arguments(self, pack: Pack) -> tuple[Any, ...]:
        return self._settings, self._weights, self.state.params, self._reference, pack


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="total")
def _accumulate(
    model: Transformer,
    remat: bool,
    settings: Any,
    weights: Weights,
    params: Weights,
    reference: Weights | None,
    pack: Pack,
    total: Weights,
) -> tuple[Weights, Metrics]:
    def log_probs_under(params: Weights) -> Any:
        return log_probs(model, weights | params, pack, settings._temperature, remat)

    def loss(params: Weights) -> tuple[Any, Metrics]:
        terms = settings.loss(log_probs_under(params), theirs, pack.targets)
        return terms["loss"], terms

    theirs = None if reference is None else log_probs_under(reference)
    gradient, terms = jax.grad(loss, has_aux=True)(params)
    total = optax.tree.add(total, gradient)
    return jax.lax.with_sharding_constraint(total, model.shardings(total)), terms


@functools.partial(jax.jit, static_argnums=0, donate_argnames=("params", "moments"))
def apply(
    model: Transformer,
    params: Weights,
    moments: Tree,
    total: Weights,
    count: Any,
    step_size: Any,
    max_norm: Any,
) -> tuple[Weights, Tree, Any]:
    gradient = optax.tree.scale(1 / count, total)
    params, moments, length = adam.descend(params, moments, gradient, step_size, max_norm)
    state = State(params, moments)
    return *jax.lax.with_sharding_constraint(state, state_shardings(model, state))[:2], length


def state_shardings(model: Transformer, state: State) -> State:
    """Adam's moments lie as the parameters do."""
    own = model.shardings(state.params)
    return State(own, state.optimizer._replace(count=model.sharding(), mu=own, nu=own))


def device_bytes(tree: Tree) -> int:
    """What one device holds of these arrays."""
    arrays = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
