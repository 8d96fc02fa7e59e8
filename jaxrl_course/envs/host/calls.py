"""A compiled program's call to its simulators. The runs under a `vmap` share one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl_course.backends.host_call import call_host
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import merge_axes, split_axis
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.host.session import PADDING, Session

NO_VMAP = "This environment runs on the host, so it cannot be vmapped."


def call_simulators(
    name: str,
    make: Callable[[], Any],
    number: Int[Array, ""],
    work: Callable[..., Tree],
    shapes: Tree,
    arguments: tuple[Tree, ...],
) -> Tree:
    """`work(session, envs, *arguments)` on the host, for the run with this `number`.

    `shapes` are those of one environment's results. On the host, the arguments and the results have
    a row for each of `envs`: the numbers of the environments of every run in the call.
    """
    per_run, (wanted, structure) = len(arguments[0]), jax.tree.flatten(shapes)

    def converted(session: Session, envs: range, arguments: Tree) -> list[np.ndarray]:
        pairs = zip(structure.flatten_up_to(work(session, envs, *arguments)), wanted, strict=True)
        return [np.asarray(x, like.dtype).reshape(len(envs), *like.shape) for x, like in pairs]

    def on_host(numbers: np.ndarray, *arguments: Tree) -> list[np.ndarray]:
        rows, used = len(numbers) * per_run, np.count_nonzero(numbers != PADDING) * per_run
        results = None
        if used:  # Padding comes last, and the runs before it have their places in a row.
            session, place = Session.find(int(numbers[0]), name, make)
            envs = range(place * per_run, place * per_run + used)
            given = arguments if used == rows else jax.tree.map(lambda x: x[:used], arguments)
            results = session.attempt(lambda: converted(session, envs, given))
        if results is None:
            return [np.zeros((rows, *x.shape), x.dtype) for x in wanted]
        # Padding sees what real runs do, so that its episodes are no shorter and no more.
        return results if used == rows else [np.resize(x, (rows, *x.shape[1:])) for x in results]

    @jax.custom_batching.custom_vmap
    def call(numbers: Int[Array, "runs"], arguments: Tree) -> list[Array]:
        rows = [jax.ShapeDtypeStruct((len(numbers) * per_run, *x.shape), x.dtype) for x in wanted]
        return call_host(on_host, rows, numbers, *arguments)

    @call.def_vmap
    def _(runs: int, batched: list[Tree], numbers: Array, arguments: Tree) -> Tree:
        if not batched[0]:  # It is a user's `vmap`, and not the one over runs.
            raise InputError(NO_VMAP)
        arguments = jax.tree.map(
            lambda x, has_runs: x if has_runs else jnp.broadcast_to(x, (runs, *x.shape)),
            arguments,
            batched[1],
        )
        results = call(*merge_axes((numbers, arguments)))
        return split_axis(results, (runs, len(results[0]) // runs)), [True] * len(results)

    return structure.unflatten(call(jnp.int32(number)[None], arguments))
