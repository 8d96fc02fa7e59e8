"""A call of the native kernel as a JAX operation that is allowed everywhere.

A bare `jax.ffi` call cannot be differentiated, exported or moved to another device. This one has
a twin in plain JAX, which takes its place wherever the kernel cannot serve.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxrl_course.backends.startup import cpu_cores

Shape = tuple[int, ...]
WORK_FOR_A_THREAD = 2_000_000  # multiplications; fewer take less time than waking it does


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """A function from some float32 arrays to others, written twice."""

    lanes: int  # selects a build of the kernel
    batched: int = 0  # how many leading axes `vmap` has put on every array

    def handler(self) -> str | None:
        """The name of the kernel's function, or None if there is only the twin."""
        return None

    def twin(self, *arrays: Array) -> Sequence[Array]:
        """The results for one run, in plain JAX."""
        raise NotImplementedError

    def shapes(self, *shapes: Shape) -> Sequence[Shape]:
        """The shapes of one run's results, given those of its arguments."""
        raise NotImplementedError

    def attributes(self, *shapes: Shape) -> dict[str, Any]:
        """The handler's own settings."""
        return {}

    def work(self, *shapes: Shape) -> int:
        """About how many multiplications the handler makes for one run."""
        return 0

    def aliases(self) -> dict[int, int]:
        """For each argument that the handler overwrites, the result that it becomes."""
        return {}

    def own_to_a_run(self) -> int:
        """An argument that runs never share. If `vmap` does share it, copies would be wasteful."""
        return 0

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return _native.bind(*arrays, operation=self)

    def plain(self, *arrays: Array) -> Sequence[Array]:
        function = self.twin
        for _ in range(self.batched):
            function = jax.vmap(function)
        return list(function(*arrays))

    def jvp(self, arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = [not isinstance(x, ad.Zero) for x in tangents]
        function = holding(self.plain, arrays, moving)
        return jax.jvp(function, _chosen(arrays, moving), _chosen(tangents, moving))

    def transpose(self, cotangents: Sequence[Array], arrays: Sequence[Any]) -> Sequence[Array]:
        """The cotangents of the arguments that are undefined, in which this is linear."""
        linear = [ad.is_undefined_primal(x) for x in arrays]
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in _chosen(arrays, linear)]
        return jax.vjp(holding(self.plain, arrays, linear), *zeros)[1](list(cotangents))


def suits(arrays: Sequence[Array]) -> bool:
    """Whether the kernel can take these: float32, of known sizes, and not typed as sharded."""
    return all(
        all(isinstance(n, int) and n > 0 for n in kind.shape)
        and kind.dtype == np.float32
        and not kind.sharding.mesh.explicit_axes
        and not kind.manual_axis_type.varying
        for kind in map(jax.typeof, arrays)
    )


def _chosen(items: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    return [x for x, chosen in zip(items, where, strict=True) if chosen]


def _merged(chosen: Sequence[Any], others: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    chosen = list(chosen)
    return [chosen.pop(0) if here else x for x, here in zip(others, where, strict=True)]


def holding(function: Callable[..., Any], arrays: Sequence[Any], free: Sequence[bool]) -> Any:
    """`function` of its `free` arguments alone."""
    return lambda *chosen: function(*_merged(chosen, arrays, free))


def _abstract(*kinds: Any, operation: Operation) -> list[Any]:
    runs = kinds[0].shape[: operation.batched]
    shapes = operation.shapes(*(x.shape[operation.batched :] for x in kinds))
    whole = kinds[0].sharding.update(spec=jax.P())
    return [kinds[0].update(shape=runs + x, weak_type=False, sharding=whole) for x in shapes]


def _plain(*arrays: Array, operation: Operation) -> Sequence[Array]:
    return operation.plain(*arrays)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], operation: Operation) -> Any:
    if axes[operation.own_to_a_run()] is None or not suits(arrays):
        results = jax.vmap(operation.plain, tuple(axes))(*arrays)
    else:
        size = next(x.shape[i] for x, i in zip(arrays, axes, strict=True) if i is not None)
        leading = map(functools.partial(batching.bdim_at_front, size=size), arrays, axes)
        results = dataclasses.replace(operation, batched=operation.batched + 1)(*leading)
    return results, [0] * len(results)


def _transpose(cotangents: Sequence[Any], *arrays: Any, operation: Operation) -> list[Any]:
    found = operation.transpose([ad.instantiate_zeros(x) for x in cotangents], arrays)
    return _merged(found, [None] * len(arrays), [ad.is_undefined_primal(x) for x in arrays])


def _on_one_device(context: Any) -> bool:
    """The compiler cannot split the kernel's work. It would repeat all of it on every device."""
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return getattr(context, "num_devices", 1) == 1


def _cores_for_each_device(context: Any) -> int:
    devices = context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else 1
    return cpu_cores() * jax.process_count() // devices


def _lower_for_cpu(context: Any, *values: Any, operation: Operation) -> Any:
    module, handler = context.module_context, operation.handler()
    exported = module.lowering_parameters.for_export
    if handler is None or exported or not _on_one_device(module.axis_context):
        return mlir.lower_fun(_plain)(context, *values, operation=operation)
    shapes = [x.shape[operation.batched :] for x in context.avals_in]
    runs = math.prod(context.avals_in[0].shape[: operation.batched])
    worth = runs * operation.work(*shapes) // WORK_FOR_A_THREAD
    threads = max(1, min(worth, _cores_for_each_device(module.axis_context)))
    shared = {"lanes": operation.lanes, "runs": runs, "threads": threads}
    rule = jax.ffi.ffi_lowering(handler, operand_output_aliases=operation.aliases())
    return rule(context, *values, **shared, **operation.attributes(*shapes))


_native = Primitive("jaxrl_native")
_native.multiple_results = True
_native.def_impl(_plain)
_native.def_abstract_eval(_abstract)
ad.primitive_jvps[_native] = lambda arrays, tangents, operation: operation.jvp(arrays, tangents)
ad.primitive_transposes[_native] = _transpose
batching.primitive_batchers[_native] = _batch
mlir.register_lowering(_native, mlir.lower_fun(_plain))
mlir.register_lowering(_native, _lower_for_cpu, platform="cpu")
