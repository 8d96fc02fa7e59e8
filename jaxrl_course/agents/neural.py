"""The base of agents with a neural network: it builds networks and takes gradient steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxrl_course.agents.agent import Agent, Clock
from jaxrl_course.agents.optimizers import Given, Optimizer
from jaxrl_course.backends.kernels import norm
from jaxrl_course.backends.layers import ACTIVATIONS
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, Rule, one_of, setting
from jaxrl_course.core.trees import cast_like
from jaxrl_course.core.types import Metrics, Scalar, Tree
from jaxrl_course.envs.task import Task, actions_of, step_shapes
from jaxrl_course.envs.wrappers import unwrapped
from jaxrl_course.networks.images import ENCODERS, fits, is_large
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.networks.modules import Model, Torso
from jaxrl_course.networks.network import PRECISIONS, Network, Neural
from jaxrl_course.networks.user_modules import as_linen
from jaxrl_course.ops import adam
from jaxrl_course.ops.exploration import EpsilonGreedy
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import LENGTH, RETURN

GRAD_NORM = "grad_norm"
MODULE = Rule(
    lambda x: x is None or isinstance(x, nn.Module),
    "a Flax module, or a function of rngs that makes an NNX one",
)
_NETWORK = Rule(
    lambda x: MODULE.holds(x) or (isinstance(x, str) and x in ENCODERS),
    f"one of {', '.join(ENCODERS)}; or {MODULE.words}",
)
_USUAL_HIDDEN = (64, 64)


class NeuralAgent(Agent):
    """An agent that builds networks and trains them by gradient descent."""

    hidden: tuple[int, ...] = setting(_USUAL_HIDDEN, "Sizes of the hidden layers.", POSITIVE)
    activation: str = setting("tanh", "Of the hidden layers.", one_of(*ACTIVATIONS))
    layer_norm: bool = setting(False, "Normalise each hidden layer before its activation.")
    network: Any = setting(
        None, "nature, impala or small, for images; or your own Flax module.", _NETWORK, static=True
    )
    optimizer: Given = setting(None, "One of Optax's, such as adamw; None is Adam.", static=True)
    learning_rate: float = setting(1e-3, "The optimiser's step size.", POSITIVE)
    anneal_learning_rate: bool = setting(True, "Lower the step size linearly to 0.")
    max_grad_norm: float | None = setting(None, "Clip gradients to this global norm.", POSITIVE)
    matmul_precision: str | None = setting(
        None, "Of the networks' products; None is JAX's setting.", one_of(*PRECISIONS)
    )

    infer_images: bool = setting(True, "Scale images of bytes, and put leading channels last.")
    flatten_images: bool = setting(False, "Read images as plain vectors, with no convolution.")

    supports_memory: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in self._own_networks():
            vars(self)[name] = as_linen(getattr(self, name))
        super().__post_init__()
        Optimizer.of(self).check()
        if self._critic_hidden is not None and self._own_networks():
            raise InputError("critic_hidden sizes the default critic, and your module replaces it.")

    def check(self, task: Task) -> None:
        super().check(task)
        if self.has_memory and not self.supports_memory:
            raise InputError(f"network has a carry, which {type(self).__name__} cannot train.")
        if isinstance(name := self.network, str) and not any(
            fits(name, x) for x in self._inputs(task).image_shapes
        ):
            raise InputError(
                f"network={name!r} is for images of at least {ENCODERS[name].smallest} pixels a "
                f"side, and {task.name} shows {task.observation_space}."
            )

    def torso(self) -> nn.Module:
        return Torso(self.hidden, self.activation, self._normalizes_layers)

    @property
    def _normalizes_layers(self) -> bool:
        return self.settings().get("layer_norm", False)

    @property
    def _critic_hidden(self) -> tuple[int, ...] | None:
        """That setting of our actor-critics. A user's own of the same name is left to them."""
        declared = self.fields().get("critic_hidden")
        return self.settings()["critic_hidden"] if declared and declared.metadata else None

    def _own_networks(self) -> dict[str, Any]:
        """The user's modules, by the settings that hold them."""
        fields = self.fields().items()
        held = (k for k, x in fields if k == "network" or x.metadata.get("rule") is MODULE)
        given = {name: getattr(self, name) for name in held}
        return {name: x for name, x in given.items() if not (x is None or isinstance(x, str))}

    def _encoder(self, inputs: Inputs) -> str:
        """The name of the network for the images among `inputs`."""
        if isinstance(self.network, str):
            return self.network
        return "nature" if any(map(is_large, inputs.image_shapes)) else "small"

    def _torso_for(self, inputs: Inputs) -> nn.Module:
        """Nature's and IMPALA's networks end in a layer of their own, so need no usual `hidden`."""
        torso, encoder = self.torso(), self._encoder(inputs)
        if not isinstance(torso, Torso) or encoder == "small":
            return torso
        return torso.clone(encoder=encoder, encoder_alone=torso.hidden == _USUAL_HIDDEN)

    @property
    def has_memory(self) -> bool:
        torsos = {"network": self.torso()} | self._own_networks()
        carries = [jax.eval_shape(Model(x, 1).initial_carry) for x in torsos.values()]
        return bool(jax.tree.leaves(carries))

    def build(
        self, task: Task, params: Tree = None, normalizer: Tree = None, **output: Any
    ) -> Neural:
        """Make a network on this agent's torso, with an output layer of your choice.

        Args:
            task: Gives the observation space.
            params: Its parameters. Leave them out, and call the network's `init(key)`, to draw new
                ones.
            normalizer: `state.normalizer`, to standardise the observations.
            **output: `outputs`, the size of the output layer; and if wanted `gain`, its first
                scale.

        Returns:
            A network. `network(obs)` returns the outputs and the next carry.
        """
        inputs, precision = self._inputs(task), self.settings().get("matmul_precision")
        if "network" not in self._own_networks():
            model = Model(self._torso_for(inputs), **output)
        else:
            mixer = Torso(self.hidden[-1:], self.activation, self._normalizes_layers)
            model = Model(self.network, mixer=mixer, **output)
        return Neural(
            inputs=inputs, model=model, precision=precision, params=params, normalizer=normalizer
        )

    def _build_critic(self, task: Task, params: Tree, normalizer: Tree, **output: Any) -> Neural:
        """`build`, on the `critic_network` or in the sizes of `critic_hidden`, if one is set."""
        critic, own = self.build(task, params, normalizer, **output), self._own_networks()
        if self._critic_hidden is not None:
            torso = critic.model.torso.clone(hidden=self._critic_hidden, encoder_alone=False)
            return critic.replace(model=critic.model.clone(torso=torso))
        if "critic_network" not in own:
            return critic
        model = Model(own["critic_network"], own_critic=True, **output)
        return critic.replace(model=model, inputs=self._inputs(task, for_own_network=True))

    def _inputs(self, task: Task, for_own_network: bool = False) -> Inputs:
        """A user's own network gets an image's axes in the task's order."""
        inputs = Inputs.of(task.observation_space)
        default = "network" not in self._own_networks() and not for_own_network
        if default and self.settings().get("flatten_images"):
            return dataclasses.replace(inputs, flattens=True)
        if not (self.infer_images and any(len(space.shape) > 2 for space in inputs.spaces)):
            return inputs
        colours = unwrapped(task)._bytes_are_colours
        obs = step_shapes(task)[1].obs if colours else jax.eval_shape(inputs.example)
        return inputs.with_images_of(obs, default)

    def stochastic(self, task: Task, params: Tree = None, normalizer: Tree = None) -> Any:
        """Make a policy with the action space's distribution: softmax, Gaussian, or several.

        Args:
            task: Gives the spaces.
            params: The actor's parameters. `policy.network.init(key)` draws new ones.
            normalizer: `state.normalizer`, to standardise the observations.

        Returns:
            The `Policy`.
        """
        space = actions_of(task)
        network = self.build(
            task, params, normalizer, outputs=space.outputs, gain=0.01, log_std=space.dimensions
        )
        return Policy(network=network, head=space.distribution(), action_space=space)

    def greedy(self, task: Task, values: Network, epsilon: Scalar) -> Policy:
        """Make the epsilon-greedy policy of some action values.

        Args:
            task: Gives the action space.
            values: A network from `build`, with one output for each action.
            epsilon: The share of random actions when it samples.

        Returns:
            The `Policy`.
        """
        head = EpsilonGreedy(epsilon=epsilon)
        return Policy(network=values, head=head, action_space=task.action_space)

    @property
    def sets_step_size(self) -> bool:
        """False with a finished optimiser, which has its own step size and clipping."""
        return not Optimizer.of(self).finished

    def step_size(self, clock: Clock) -> Scalar:
        return self.learning_rate * (1 - clock.progress if self.anneal_learning_rate else 1.0)

    def optimizer_state(self, params: Tree) -> Tree:
        """The optimiser's state before its first step."""
        if Optimizer.of(self).given is None:
            return adam.init(params)
        return Optimizer.of(self).transformation(self.learning_rate).init(params)

    def descend(
        self, loss: Callable[[Tree], tuple[Array, Any]], params: Tree, moments: Tree, clock: Clock
    ) -> tuple[Tree, Tree, Any]:
        """Take one gradient step, with this agent's optimiser, clipping and schedule.

        Args:
            loss: A function of the parameters that returns the loss and any extras, such as
                metrics.
            params: The parameters to move.
            moments: The optimiser's state, such as `state.optimizer`.
            clock: Anneals the step size.

        Returns:
            The new parameters, the optimiser's new state, and the extras. Extras that are a
            dictionary gain `grad_norm`, the gradient's length before any clipping.
        """
        (value, extras), raw = jax.value_and_grad(loss, has_aux=True)(params)
        gradient, limit = raw, self.max_grad_norm if self.sets_step_size else None
        # `clip_separately` is a setting of agents with several networks.
        if limit is not None and self.settings().get("clip_separately"):
            gradient, limit = {name: adam.clip(part, limit) for name, part in raw.items()}, None
        start, length = self._decayed(params, clock), norm(raw)
        if Optimizer.of(self).given is None:
            *after, seen = adam.descend(start, moments, gradient, self.step_size(clock), limit)
            length = seen if gradient is raw else length  # Adam's step has it at no cost.
        else:
            gradient = gradient if limit is None else adam.clip(gradient, limit)
            for_line_searches = {"value": value, "grad": raw, "value_fn": lambda x: loss(x)[0]}
            transformation = Optimizer.of(self).transformation(self.learning_rate)
            change, new = transformation.update(gradient, moments, params, **for_line_searches)
            annealing = self.step_size(clock) / self.learning_rate if self.sets_step_size else 1.0
            moved = optax.tree.add_scale(start, annealing, change)
            after = cast_like((moved, new), (params, jax.tree.map(jnp.asarray, moments)))
        return after[0], after[1], {GRAD_NORM: length} | extras if type(extras) is dict else extras

    def _decayed(self, params: Tree, clock: Clock) -> Tree:
        """The parameters after one step of weight decay, for an agent that has it."""
        return params


def loss_and_metrics(returned: Any, taken: tuple[str, ...] = ()) -> tuple[Array, Metrics]:
    """What a `loss` method returned, checked, since it may be a user's.

    A metric whose name is `taken` by the agent, or by the episodes, becomes `loss.NAME`.
    """
    pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)
    if not pair or jnp.shape(returned[0]) != ():
        raise InputError("loss must return a pair: one number, and a dictionary of metrics.")
    taken, metrics = (*taken, RETURN, LENGTH), returned[1].items()
    return returned[0], {f"loss.{k}" if k in taken else k: jnp.mean(x) for k, x in metrics}
