"""Which hardware's shortcuts the code now being traced may take."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxrl_course.backends.hardware import ACCELERATOR, Hardware
from jaxrl_course.core.types import Tree

_traced_for: Any = jax.make_user_context(None)  # JAX keeps traces made under other values apart.


def fast_paths() -> AbstractContextManager[Any]:
    """What is traced inside this uses the current hardware's shortcuts."""
    return _traced_for(Hardware.current())


def without_kernel() -> AbstractContextManager[Any]:
    """What is traced inside this has plain arithmetic, even within `fast_paths`."""
    return _traced_for(traced_for()._replace(kernel=None))


def traced_for() -> Hardware:
    """Outside `fast_paths` only the loops suit the hardware, and the arithmetic is plain."""
    return _traced_for.value or Hardware.current_without_kernel()._replace(saves_launches=False)


def for_any_device(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, for a caller who may compile it for a device that is not here."""
    if Hardware.current().waits_for_host:
        return function(*args)

    def on_an_accelerator(*args: Tree) -> Tree:
        with ACCELERATOR.in_use():
            return function(*args)

    here = jax.jit(function, inline=True)
    if here.trace(*args).jaxpr.effects:  # It calls the host anyway, and JAX cannot batch that here.
        return here(*args)
    return jax.lax.platform_dependent(*args, cpu=here, default=on_an_accelerator)
