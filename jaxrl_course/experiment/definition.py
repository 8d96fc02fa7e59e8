"""An experiment: an agent and a task, times a sweep, times some seeds."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_course.agents.agent import Agent
from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.agents.optimizers import REPLACED_SETTINGS, NotPassedIn, Optimizer
from jaxrl_course.catalog import presets, registry
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import NON_NEGATIVE, POSITIVE, Rule, checked, unknown
from jaxrl_course.envs.check import check_shapes
from jaxrl_course.envs.task import Task
from jaxrl_course.experiment.loop import Budget

SEED = Rule(lambda seed: 0 <= seed < 2**32, "between 0 and 2**32 - 1")
_REPLACED = [("agent", name) for name in REPLACED_SETTINGS]


class Variant(NamedTuple):
    """One point of a sweep."""

    values: dict[str, Any]
    agent: Agent
    task: Task


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Everything that decides the results. Runs are numbered by variant, then by seed."""

    agent: Agent
    task: Task
    steps: int
    seeds: Sequence[int]
    sweep: dict[str, list[Any]]
    eval_episodes: int
    log_points: int

    @staticmethod
    def of(
        agent: Any,
        task: Any,
        steps: Any,
        seeds: Any,
        sweep: Any,
        eval_episodes: Any,
        log_points: Any,
    ) -> "Experiment":
        """An experiment from arguments as a user gives them."""
        task = registry.make(task)
        if isinstance(agent, str):
            steps = presets.preset_steps(agent, task) if steps is None else steps
            agent = presets.preset(agent, task)
        if not isinstance(agent, Agent):
            raise InputError(f"agent must be a name or an agent such as rl.PPO(), got {agent!r}.")
        if steps is None:
            raise InputError("steps is needed, unless the agent is given by name.")
        return Experiment(
            agent,
            task,
            checked("steps", steps, "int", POSITIVE),
            _seeds(seeds),
            _sweep(sweep),
            checked("eval_episodes", eval_episodes, "int", NON_NEGATIVE),
            checked("log_points", log_points, "int", POSITIVE),
        )

    @property
    def size(self) -> int:
        return len(self.seeds) * math.prod(map(len, self.sweep.values()))

    @functools.cached_property
    def variants(self) -> list[Variant]:
        owners = {name: self._owner(name) for name in self.sweep}
        variants = []
        for point in itertools.product(*self.sweep.values()):
            values = dict(zip(self.sweep, point, strict=True))
            changes: dict[str, dict[str, Any]] = {"agent": {}, "task": {}}
            for name, (owner, setting) in owners.items():
                changes[owner][setting] = values[name]
            agent = self.agent.replace(**changes["agent"])
            variants.append(
                Variant(values, agent, registry.with_settings(self.task, changes["task"]))
            )
        return variants

    def swept(self, name: str) -> list[Any]:
        """The values of a swept setting, with optimisers marked as such."""
        if isinstance(self.agent, NeuralAgent) and self._owner(name) == ("agent", "optimizer"):
            return [x if x is None else Optimizer(x) for x in self.sweep[name]]
        return self.sweep[name]

    @functools.cached_property
    def labels(self) -> list[dict[str, Any]]:
        """Each variant's swept values as a table shows them."""
        columns = [list(itertools.starmap(_label, enumerate(self.swept(x), 1))) for x in self.sweep]
        return [dict(zip(self.sweep, point, strict=True)) for point in itertools.product(*columns)]

    def label(self, run: int) -> dict[str, Any]:
        return self.labels[run // len(self.seeds)]

    def variant(self, run: int) -> Variant:
        return self.variants[run // len(self.seeds)]

    def seed(self, run: int) -> int:
        return self.seeds[run % len(self.seeds)]

    def steps_per_iteration(self, run: int) -> int:
        _, agent, task = self.variant(run)
        return agent.steps_per_iteration(task)

    def budget(self, run: int) -> Budget:
        return Budget.of(self.steps, self.steps_per_iteration(run), self.log_points)

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """The runs, in groups that can share one compiled program."""
        groups: dict[Any, list[int]] = {}
        for number, (_, agent, task) in enumerate(self.variants):
            leaves, structure = jax.tree.flatten((agent, task))
            tables = tuple(np.asarray(x).tobytes() for x in leaves if np.ndim(x) and self.sweep)
            first = number * len(self.seeds)
            groups.setdefault((structure, tables), []).extend(range(first, first + len(self.seeds)))
        return list(groups.values())

    def check(self) -> None:
        """Raise ValueError if any variant cannot be trained."""
        self._check_optimizers()
        for runs in self.groups:
            _, agent, task = self.variant(runs[0])
            check_shapes(task)
            agent.check(task)
            self.budget(runs[0])

    def _check_optimizers(self) -> None:
        optimizers = [Optimizer.of(variant.agent) for variant in self.variants]
        if any(isinstance(x.given, NotPassedIn) for x in optimizers):
            raise InputError(NotPassedIn.ADVICE)
        idle = [name for name in self.sweep if self._owner(name) in _REPLACED]
        if idle and all(x.finished for x in optimizers):
            raise InputError(
                f"Sweeping {idle[0]} would change nothing: a finished optimizer is used as given. "
                "Pass a function of the learning rate, such as optimizer=optax.adamw."
            )

    def _owner(self, name: str) -> tuple[str, str]:
        """A name is the agent's if it has such a setting; `task.NAME` says otherwise."""
        known = {"agent": self.agent.settings(), "task": self.task.settings()}
        prefix, _, setting = name.partition(".")
        if prefix not in known:  # A library's setting may have dots of its own.
            prefix, setting = "", name
        for owner, settings in known.items():
            if prefix in ("", owner) and setting in settings:
                return owner, setting
        raise unknown("sweep setting", name, [*known["agent"], *known["task"]])


def _seeds(seeds: Any) -> Sequence[int]:
    if isinstance(seeds, numbers.Number | str) or not isinstance(seeds, Iterable):
        count = Rule(lambda count: 0 < count <= 2**32, "between 1 and 2**32")
        return range(checked("seeds", seeds, "int", count))
    if isinstance(seeds, range) and seeds and SEED.holds(seeds[0]) and SEED.holds(seeds[-1]):
        return seeds
    listed = [checked("seeds", seed, "int", SEED) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise InputError("seeds must be a count, or a list of different seeds that is not empty.")
    return listed


def _sweep(sweep: Any) -> dict[str, list[Any]]:
    if sweep is None:
        return {}
    if not isinstance(sweep, Mapping):
        raise InputError(f"sweep must map setting names to lists of values, got {sweep!r}.")
    lists = {}
    for name, values in sweep.items():
        listable = isinstance(values, Iterable) and not isinstance(values, str)
        lists[name] = [_plain(value) for value in values] if listable else []
        if not lists[name]:
            raise InputError(f"sweep needs a list of values for {name}, got {values!r}.")
        if any(value in lists[name][:i] for i, value in enumerate(lists[name])):
            raise InputError(f"sweep lists a value of {name} twice.")
    return lists


def _label(place: int, value: Any) -> Any:
    """A user's optimiser or NNX module has no lasting name, so it goes by its place in the list."""
    if isinstance(value, Optimizer) and (named := value.by_name):
        keywords = ", ".join(f"{name}={x}" for name, x in named[1].items())
        return f"{named[0]}({keywords})" if keywords else named[0]
    is_nnx = any(cls.__module__.startswith("flax.nnx") for cls in type(value).__mro__)
    return f"own {place}" if isinstance(value, Optimizer) or is_nnx else value


def _plain(value: Any) -> Any:
    if Optimizer(value).finished:  # It is a named tuple.
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
