"""A network is everything between a task's observation and the outputs, parameters included."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.backends.kernels import at_next_obs
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.settings import setting
from jaxrl_course.core.trees import merge_axes, select, split_axis, take
from jaxrl_course.core.types import Key, Transition, Tree, action_mask
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.networks.modules import Model, Torso
from jaxrl_course.networks.native_modules import with_native_layers
from jaxrl_course.ops import distributions

# On a recent GPU the first two are TF32. On a TPU they are one pass of bfloat16, and three.
PRECISIONS = ("default", "high", "highest")


class Network(Node):
    """Maps observations with any leading axes to outputs: `(obs, carry) -> (output, carry)`."""

    inputs: Inputs = setting(static=True)

    def initial_carry(self, *batch: int) -> Tree:
        return ()

    def __call__(self, obs: Tree, carry: Tree = ()) -> tuple[Array, Tree]:
        raise NotImplementedError

    @property
    def recurrent(self) -> bool:
        return bool(jax.tree.leaves(self.initial_carry()))

    def unroll(self, obs: Tree, carry: Tree, done: Bool[Array, "T B"]) -> tuple[Array, Tree]:
        """Outputs over (time, environment) from the first step's `carry`, forgetting where `done`.

        Also returns the carry after each step, before it is forgotten. A network without memory
        takes all the steps in one call.
        """
        if not self.recurrent:
            return self(obs)

        def step(carry: Tree, now: tuple[Tree, Array]) -> tuple[Tree, tuple[Array, Tree]]:
            output, carry = self(now[0], carry)
            return select(now[1], self.initial_carry(), carry), (output, carry)

        return jax.lax.scan(step, carry, (obs, done))[1]

    def before_and_after(
        self, steps: Transition, carry: Tree, output: Array | None = None
    ) -> tuple[Array, Array, Tree]:
        """Outputs at each step's `obs` and true `next_obs`, and the carry for the next rollout.

        `output` saves computing the first again. After a termination the second is arbitrary.
        """
        if output is None or self.recurrent:
            output, carries = self.unroll(steps.obs, carry, steps.done)
            if self.recurrent:
                carry = select(steps.done[-1], self.initial_carry(), take(carries, -1))
                return output, self(steps.next_obs, carries)[0], carry  # pyright: ignore[reportReturnType]
        following = at_next_obs(lambda obs: self(obs)[0], steps, output)  # pyright: ignore[reportArgumentType]
        return output, following, carry  # pyright: ignore[reportReturnType]


class Neural(Network):
    """A Flax model behind the encoding and normalisation of its inputs."""

    model: Model = setting(static=True)
    precision: str | None = None  # of its products and their gradients: one of PRECISIONS
    params: Tree = None
    normalizer: Tree = None  # an `inputs.Normalizer`

    def init(self, key: Key, action_size: int | None = None) -> Tree:
        """Fresh parameters; `action_size` is for a critic that is given an action."""
        batch = self.inputs.batch_shape(self.example())
        action = None if action_size is None else jnp.zeros((*batch, action_size))
        given = self.encode(self.example()), self.initial_carry(*batch), action
        with self._at_its_precision():
            variables = self.model.init(key, *merge_axes(given, len(batch)))
        if set(variables) != {"params"}:
            raise InputError(f"network may hold only parameters, but it has {sorted(variables)}.")
        return variables["params"]

    def example(self) -> Tree:
        """The smallest batch of observations that it takes."""
        return self.inputs.example()

    def encode(self, obs: Tree) -> Tree:
        """The model's inputs."""
        return self.inputs.encode(obs, self.normalizer)

    def _at_its_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision(self.precision) if self.precision else nullcontext()

    def without(self, names: tuple[str, ...]) -> "Neural":
        """This network, blind to some entries of a dictionary observation."""
        if not names:
            return self
        inputs, normalizer = self.inputs.without(names, self.normalizer)
        return self.replace(inputs=inputs, normalizer=normalizer)

    def with_features(self) -> "Neural":
        """This network, giving the pair (output, the torso's features) as its output."""
        return self.replace(model=self.model.clone(features=True))

    def initial_carry(self, *batch: int) -> Tree:
        carry = self.model.initial_carry()
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape)), carry)

    def __call__(
        self, obs: Tree, carry: Tree = (), action: Float[Array, "*batch size"] | None = None
    ) -> tuple[Array, Tree]:
        batch = self.inputs.batch_shape(obs)
        flat = merge_axes((self.encode(obs), carry, action), len(batch))
        return split_axis(self._apply(*flat), batch)

    def unroll(self, obs: Tree, carry: Tree, done: Bool[Array, "T B"]) -> tuple[Array, Tree]:
        """Our own torso takes all the steps at once, and loops only where its state is needed."""
        if not (self.recurrent and isinstance(self.model.torso, Torso)):
            return super().unroll(obs, carry, done)
        batch = self.inputs.batch_shape(obs)
        rows, first = merge_axes(self.encode(obs), len(batch)), merge_axes(carry, len(batch) - 1)
        ends = jnp.broadcast_to(done.T, batch[::-1]).T.reshape(len(done), -1)
        return split_axis(self._apply(rows, first, None, ends), batch)

    def _apply(self, *arguments: Tree) -> Any:
        apply = functools.partial(self.model.apply, {"params": self.params}, *arguments)
        with self._at_its_precision():
            return apply() if isinstance(self.model.torso, Torso) else with_native_layers(apply)


def masked(output: Float[Array, "*batch A"], obs: Tree) -> Float[Array, "*batch A"]:
    """Logits or action values, with the actions that the observation masks ruled out."""
    mask = action_mask(obs)
    return output if mask is None else distributions.rule_out(output, mask)
