"""What the methods for language models share: the model, the adapter and the optimiser."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Agent, Clock, State
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, NAMES, POSITIVE, Rule, check_type, setting, unknown
from jaxrl_course.core.types import Key, Metrics
from jaxrl_course.envs.task import Task
from jaxrl_course.language.architecture import PROJECTIONS
from jaxrl_course.language.chat import Chat, LanguageTask, check_rows_fit
from jaxrl_course.language.conversation import Conversation
from jaxrl_course.language.learner import Learner
from jaxrl_course.language.model import LanguageModel
from jaxrl_course.language.packing import Example, Targets
from jaxrl_course.language.rows import Row, Rows
from jaxrl_course.language.transformer import new_adapter
from jaxrl_course.ops import adam

PerToken = Float[Array, "targets"]


class Iteration(NamedTuple):
    """One iteration of a run, as `LanguageAgent.learn` is given it."""

    learner: Learner
    clock: Clock
    seed: int
    key: Key

    def rows(self, rows: Sequence[Row], count: int) -> list[Row]:
        """This iteration's share. Every row comes once, in a random order, before any repeats."""
        epochs, places = np.divmod(int(self.clock.iteration) * count + np.arange(count), len(rows))
        orders = {
            x: np.random.default_rng([self.seed, x]).permutation(len(rows)) for x in {*epochs}
        }
        return [
            rows[int(orders[epoch][place])] for epoch, place in zip(epochs, places, strict=True)
        ]


class LanguageAgent(Agent):
    """The base of the methods that fine-tune a language model.

    Text and tools are Python's work, so an iteration is `learn`, on the host, and not `step`.
    """

    model: Any = setting(help="What rl.language.load returned.", static=True, kw_only=False)
    lora_rank: int | None = setting(8, "The adapter's rank; None trains all the weights.", COUNT)
    lora_alpha: float = setting(
        16.0, "The adapter's output is scaled by this over its rank.", POSITIVE, static=True
    )
    lora_targets: tuple[str, ...] = setting(
        tuple(PROJECTIONS), "The matrices of each layer that get an adapter.", NAMES
    )
    learning_rate: float | None = setting(
        None,
        "Adam's step size; None is the method's usual, for an adapter or all weights.",
        POSITIVE,
    )
    anneal_learning_rate: bool = setting(True, "Lower the step size linearly to 0.")
    max_grad_norm: float | None = setting(1.0, "Clip gradients to this global norm.", POSITIVE)
    tokens_per_pass: int | None = setting(
        None,
        "The most tokens in one backward pass, whose gradients are added; None is what fits.",
        Rule(lambda n: 64 <= n < 2**31, "at least 64"),
    )
    remat: bool | None = setting(
        None, "Compute each layer again in the backward pass; None does if memory is short."
    )

    _holds_weights: ClassVar[bool] = True
    _usual_learning_rates: ClassVar[tuple[float, float]]  # with an adapter, and without
    _data: ClassVar[str | None] = None  # the setting that holds the rows of an offline method

    def validate(self) -> None:
        check_type("model", self.model, LanguageModel, "what rl.language.load returned")
        if self.model._params:
            raise InputError(
                "model has been trained already. Pass the pretrained model here, and the trained "
                "one to rl.run as start_from."
            )
        for name in set(self.lora_targets or [""]) - PROJECTIONS.keys():
            raise unknown("name in lora_targets", name, PROJECTIONS)
        vars(self)["lora_targets"] = tuple(x for x in PROJECTIONS if x in self.lora_targets)

    def check(self, task: Task) -> None:
        if not isinstance(task, LanguageTask if self._data else Chat):
            name = f"rl.language.{type(self).__name__}"
            got = "none" if isinstance(task, LanguageTask) else task.name
            raise InputError(f"{name} needs an rl.language.Chat as its task, got {got}.")
        _ = self.model._weights  # They are loaded before the free memory is measured.
        if isinstance(task, Chat):
            task._check(self.model)

    def init(self, task: Task, key: Key) -> State:
        base = self.model._base
        if self.lora_rank is None:
            params = {name: jnp.array(x, jnp.float32) for name, x in base.weights.items()}
        else:
            params = new_adapter(base.architecture, self.lora_rank, self.lora_targets, key)
        return State(params, adam.init(params))

    def policy(self, task: Task, state: State) -> Any:
        return dataclasses.replace(
            self.model,
            _params=state.params,
            _lora_alpha=None if self.lora_rank is None else self.lora_alpha,
            _task=task if isinstance(task, Chat) else None,
            _temperature=self._temperature,
        )

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> NoReturn:
        raise InputError("A language model cannot be trained by a pure function: use rl.run.")

    def learn(self, task: Any, now: Iteration) -> tuple[dict[str, float], list[Conversation]]:
        """Do one iteration. Returns its metrics, and any conversations that it played."""
        raise NotImplementedError

    def loss(self, log_prob: PerToken, reference: PerToken | None, targets: Targets) -> Metrics:
        """The "loss" and any other metrics, each as a sum over one pack of the examples."""
        raise NotImplementedError

    def descend(self, now: Iteration, examples: Sequence[Example], count: int) -> dict[str, float]:
        """Take one gradient step on the examples' loss, divided by `count`."""
        rate = self.learning_rate or self._usual_learning_rates[self.lora_rank is None]
        rate *= 1 - float(now.clock.progress) * self.anneal_learning_rate
        return now.learner.descend(examples, count, rate)

    @property
    def _temperature(self) -> float:
        return 1.0

    @property
    def _needs_reference(self) -> bool:
        return False

    def _settings_alone(self) -> Self:
        """What a compiled program is given, so that JAX's caches keep no model or rows alive."""
        bare = copy.copy(self)
        vars(bare).update(dict.fromkeys(filter(None, ("model", self._data))))
        return bare

    def _schemas(self, task: Task) -> list[Any]:
        """The tools that an offline row's prompt describes, if it has none of its own."""
        return task._rules(self.model).schemas if isinstance(task, Chat) else []

    def _check_data(self, task: Task, rows: Rows, *sides: str) -> None:
        tools = self._schemas(task)
        for side in sides:
            each = ((row[side], row["tools"] or tools) for row in rows)
            check_rows_fit(self.model, str(self._data), each)
