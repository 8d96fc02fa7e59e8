"""The forward pass of the Llama family, as pure functions of a dictionary of weights.

An adapter is more entries in that dictionary, so `weights | params` is the model as trained.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from jaxrl_course.core.types import Key, Tree
from jaxrl_course.language.architecture import (
    EMBEDDING,
    HEAD,
    LAYERS,
    PROJECTIONS,
    Architecture,
    Shape,
)

MODEL_AXIS = "model"
MASKED = -1e30  # a score that softmax turns into exactly 0
_QUERY_BLOCKS = 128, 1024  # the fewest and the most queries whose scores are held at a time

Weights = dict[str, Array]
Queries = Float[Array, "batch time kv_heads group head_width"]
Keys = Float[Array, "batch time kv_heads head_width"]
# (queries, keys, values, the layer's number, the cache) -> (the mixed values, the cache)
Attention = Callable[[Queries, Keys, Keys, Int[Array, ""], Tree], tuple[Queries, Tree]]


class Transformer(NamedTuple):
    """What is fixed when a model's programs are compiled."""

    architecture: Architecture
    dtype: str  # of matrix products. Sums along the residual stream are in float32.
    mesh: Mesh
    lora_scale: float = 1.0  # alpha over the rank

    def hidden(
        self,
        weights: Weights,
        tokens: Int[Array, "batch time"],
        positions: Int[Array, "batch time"],
        attend: Attention,
        cache: Tree = None,
        remat: bool = False,
    ) -> tuple[Float[Array, "batch time width"], Tree]:
        """The input of the output layer, and the cache as `attend` has left it.

        With `remat`, a backward pass computes each layer again, and so holds only their inputs.
        """
        sizes = self.architecture
        angles = positions[..., None, None] * jnp.array(sizes.frequencies, jnp.float32)
        cos, sin = sizes.rotation_gain * jnp.cos(angles), sizes.rotation_gain * jnp.sin(angles)

        def layer(carry: Tree, numbered: tuple[Array, Weights]) -> tuple[Tree, None]:
            (x, cache), (number, own) = carry, numbered
            project = functools.partial(self._project, own)

            def heads(name: str, y: Array) -> Array:
                y = project(f"{name}_proj", y).reshape(*tokens.shape, -1, sizes.head_width)
                if name == "v":
                    return y
                if sizes.normalizes_heads:
                    y = self._normalize(y, own[f"self_attn.{name}_norm.weight"])
                a, b = jnp.split(y, 2, -1)
                return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(y.dtype)

            y = self._normalize(x, own["input_layernorm.weight"])
            queries = heads("q", y).reshape(*tokens.shape, sizes.kv_heads, -1, sizes.head_width)
            mixed, cache = attend(queries, heads("k", y), heads("v", y), number, cache)
            x += project("o_proj", mixed.reshape(*tokens.shape, -1).astype(self.dtype))
            y = self._normalize(x, own["post_attention_layernorm.weight"])
            x += project("down_proj", jax.nn.silu(project("gate_proj", y)) * project("up_proj", y))
            return (x, cache), None

        stacked = {k.removeprefix(LAYERS): x for k, x in weights.items() if k.startswith(LAYERS)}
        first = weights[EMBEDDING][tokens].astype(jnp.float32), cache
        body = jax.checkpoint(layer, prevent_cse=False) if remat else layer
        (x, cache), _ = jax.lax.scan(body, first, (jnp.arange(sizes.layers), stacked))
        return self._normalize(x, weights["model.norm.weight"]), cache

    def logits(
        self, weights: Weights, hidden: Float[Array, "*batch width"]
    ) -> Float[Array, "*batch vocabulary"]:
        """They are in float32, since bfloat16 would round a probability by several percent."""
        table = weights[EMBEDDING if self.architecture.tied else HEAD]
        return product("...i,oi->...o", hidden, table.astype(self.dtype), jnp.float32)

    def _project(self, layer: Weights, projection: str, x: Array) -> Array:
        def times(x: Array, name: str) -> Array:
            return product("...i,oi->...o", x, layer[f"{path}.{name}"].astype(self.dtype))

        path = PROJECTIONS[projection]
        y = times(x, "weight")
        if f"{path}.bias" in layer:
            y += layer[f"{path}.bias"].astype(self.dtype)
        if f"{path}.lora_A.weight" in layer:
            y += times(self.lora_scale * times(x, "lora_A.weight"), "lora_B.weight")
        return y

    def _normalize(self, x: Array, gain: Array) -> Array:
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.architecture.epsilon)
        return (x * gain).astype(self.dtype)

    def sharding(self, shape: Shape = (), axis: int | None = None) -> NamedSharding:
        """Split `axis` over the devices, if they divide it. Otherwise each holds a whole copy."""
        if axis is None or shape[axis] % self.mesh.size:
            return NamedSharding(self.mesh, jax.P())
        return NamedSharding(self.mesh, jax.P(*[None] * axis, MODEL_AXIS))

    def shardings(self, weights: Mapping[str, Any]) -> dict[str, NamedSharding]:
        """Tensor parallelism: each device has some of the heads, of the MLP and of the vocabulary.

        A matrix that writes to the residual stream is split by its inputs, and the others by their
        outputs, so that a layer needs two sums over devices. Adapters are small, and stay whole.
        """

        def axis(name: str) -> int | None:
            if name.endswith("_proj.weight"):
                return 2 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            return 0 if name in (EMBEDDING, HEAD) else None

        return {name: self.sharding(x.shape, axis(name)) for name, x in weights.items()}


def product(subscripts: str, a: Array, b: Array, dtype: Any = None) -> Array:
    """`einsum`, where float32 means float32: an accelerator would otherwise round the inputs."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def causal_attention(ends: Int[Array, "batch time"]) -> Attention:
    """Attention in which token `j` is seen by the tokens from `j` to `ends[j] - 1`.

    Ends of `time` give the usual causal mask. Others hide padding, or lay out a tree of prefixes.
    """
    length = ends.shape[1]
    width = min(max(length // 4, _QUERY_BLOCKS[0]), _QUERY_BLOCKS[1])

    def attend(queries: Queries, keys: Keys, values: Keys, _: Array, cache: Tree) -> Tree:
        """A block of queries at a time, against only the keys up to its end."""
        blocks = [
            _mix(queries[:, end - width : end], keys[:, :end], values[:, :end], ends[:, :end])
            for end in range(width, length + width, width)
        ]
        return jnp.concatenate(blocks, 1), cache

    return attend


@jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
def _mix(queries: Queries, keys: Keys, values: Keys, ends: Int[Array, "batch time"]) -> Queries:
    """Attention for the last queries of a sequence. A backward pass computes its scores again."""
    batch, time, heads, group, width = queries.shape
    order = jnp.arange(keys.shape[1])
    at = order[-time:].repeat(group)[:, None]
    mask = jnp.where((order <= at) & (at < ends[:, None, None]), 0, MASKED)
    queries = queries.swapaxes(1, 2).reshape(batch, heads, time * group, width)
    scores = product("bhqd,bhdk->bhqk", queries, keys.transpose(0, 2, 3, 1), jnp.float32)
    scores = scores / math.sqrt(width) + mask
    odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = product("bhqk,bhdk->bhqd", odds.astype(keys.dtype), values.transpose(0, 2, 3, 1))
    mixed /= odds.sum(-1, keepdims=True)
    return mixed.reshape(batch, heads, time, group, width).swapaxes(1, 2)


def new_adapter(
    architecture: Architecture, rank: int, targets: tuple[str, ...], key: Key
) -> Weights:
    """LoRA's matrices (Hu et al., 2022). B starts at zero, so that the adapter changes nothing."""
    adapter, layers = {}, architecture.layers
    for number, (name, (outputs, inputs)) in enumerate(architecture.projections().items()):
        if name in targets:
            path, own_key = LAYERS + PROJECTIONS[name], jax.random.fold_in(key, number)
            drawn = jax.random.uniform(own_key, (layers, rank, inputs), jnp.float32, -1, 1)
            adapter[f"{path}.lora_A.weight"] = drawn / math.sqrt(inputs)
            adapter[f"{path}.lora_B.weight"] = jnp.zeros((layers, outputs, rank), jnp.float32)
    return adapter
