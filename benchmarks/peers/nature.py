"""The gradient of the Nature network (Mnih et al., 2015), in `ours`, `xla` or `torch`."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from workloads import NATURE, serve

BATCH, REPEATS = NATURE["batch"], 4


def with_jax(native: bool) -> Callable[[], Any]:
    """A user's Flax module: as the engine runs it, or as it is written."""
    import flax.linen as nn
    import jax

    from jaxrl_course.backends.strategy import fast_paths
    from jaxrl_course.networks.native_modules import with_native_layers

    layers: list[Any] = []
    for filters, size, stride in NATURE["convolutions"]:
        layers += [nn.Conv(filters, (size, size), stride, "VALID"), nn.relu]
    hidden, actions = map(nn.Dense, NATURE["dense"])
    module = nn.Sequential([*layers, lambda x: x.reshape(len(x), -1), hidden, nn.relu, actions])
    images = jax.random.uniform(jax.random.key(0), (BATCH, *NATURE["image"]))
    params = module.init(jax.random.key(1), images[:1])

    @jax.jit
    @jax.grad
    def gradient(params: Any, images: jax.Array) -> jax.Array:
        apply = functools.partial(module.apply, params, images)
        with fast_paths():
            return ((with_native_layers(apply) if native else apply()) ** 2).mean()

    return lambda: jax.block_until_ready(gradient(params, images))


def with_torch(layout: str) -> Callable[[], Any]:
    import torch
    from torch import nn

    (*sides, channels), layers = NATURE["image"], []
    order = {"memory_format": getattr(torch, layout)}
    images = torch.rand(BATCH, channels, *sides).to(**order)
    for filters, size, stride in NATURE["convolutions"]:
        layers += [nn.Conv2d(channels, channels := filters, size, stride), nn.ReLU()]
    hidden, actions = map(nn.LazyLinear, NATURE["dense"])
    module = nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(), actions)
    module(images)
    module.to(**order)
    return lambda: torch.autograd.grad((module(images) ** 2).mean(), list(module.parameters()))


def main(side: str, *layout: str) -> None:
    began = time.perf_counter()
    gradient = with_torch(*layout) if side == "torch" else with_jax(side == "ours")
    gradient()

    def train() -> float:
        began = time.perf_counter()
        for _ in range(REPEATS):
            gradient()
        return time.perf_counter() - began

    serve(time.perf_counter() - began, train, lambda: {"returns": [0], "steps": BATCH * REPEATS})


if __name__ == "__main__":
    main(*sys.argv[1:])
