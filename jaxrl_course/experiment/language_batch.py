"""A language model's run as a batch of one, whose iterations are driven from the host."""

import time
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.compiled import loop
from jaxrl_course.compiled.memory import SAVING_COPIES, MemoryBudget
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import nbytes
from jaxrl_course.core.types import Arrays, Tree
from jaxrl_course.experiment.batch import Batch
from jaxrl_course.experiment.snapshot import BUDGET, LOG_MEAN, Snapshot, log_arrays, named
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.experiment.warm_start import first_arrays
from jaxrl_course.language import evaluation
from jaxrl_course.language.agent import Iteration
from jaxrl_course.language.learner import Learner, device_bytes, state_shardings
from jaxrl_course.storage import checkpoint

_ALWAYS_LOGGED = ("loss",)  # Other metrics join the log when they first come.


class LanguageBatch(Batch):
    """One run of a `LanguageAgent`. It has the devices to itself, so seeds train in turn."""

    spans_hosts: ClassVar[bool] = False
    has_one_program: ClassVar[bool] = False  # It compiles as it trains, when the sizes are known.

    @staticmethod
    def most_runs(agent: Any, task: Any) -> int:
        return 1

    @staticmethod
    def runs_that_fit(experiment: Experiment, run: int, memory: MemoryBudget) -> int:
        agent: Any = experiment.variant(run).agent
        state = _placed_shapes(agent, experiment.variant(run).task)
        needs = {"Training": (device_bytes((state, state.params)), memory.device)}
        needs["Saving a checkpoint"] = SAVING_COPIES * nbytes(state), memory.saving or 2**62
        for what, (needed, available) in needs.items():
            if needed > available:
                raise InputError(
                    f"{what} needs {needed / 2**20:,.0f} MiB for the parameters and Adam's "
                    f"moments, and {available / 2**20:,.0f} MiB is available. "
                    f"{'Lower' if agent.lora_rank else 'Set'} lora_rank."
                )
        return 1

    def __init__(self, experiment: Experiment, number: int, runs: list[int], memory: int) -> None:
        super().__init__(experiment, number, runs)
        self._agent: Any = experiment.variant(runs[0]).agent
        self._task: Any = experiment.variant(runs[0]).task
        self._seed, self._memory = experiment.seed(runs[0]), memory
        self._key = loop.key_of_seed(np.uint32(self._seed))

    def __exit__(self, *_: object) -> None:
        vars(self).pop("_learner", None)  # An exception would otherwise hold on to its arrays.

    def start(self) -> None:
        state = loop.initial_state(self._agent, self._task, self._key)
        self._begin(state._replace(params=self._start_params() or state.params))
        empty = np.zeros((1, self.experiment.log_points, len(_ALWAYS_LOGGED)), np.float32)
        never = np.full(1, -1, np.int32)
        self.log = loop.Log(names=_ALWAYS_LOGGED, mean=empty, count=empty, diverged_at=never)  # pyright: ignore

    def restore(self, saved: Snapshot) -> None:
        self._begin(saved.state(0))
        self.iteration, self.evaluations = saved.iteration, saved.evaluation_history()
        self.log = saved.log(tuple(saved.named(LOG_MEAN)))

    def advance(self, target: int, meanwhile: Callable[[], None] = lambda: None) -> None:
        meanwhile()
        began, learner = time.perf_counter(), self._learner
        while self.iteration < target and self.log.diverged_at[0] < 0:
            clock: Any = Clock(self.iteration, self.budget.iterations)  # pyright: ignore[reportArgumentType]
            key = jax.random.fold_in(loop.training_key(self._key), self.iteration)
            metrics, played = self._agent.learn(
                self._task, Iteration(learner, clock, self._seed, key)
            )
            self.samples = [x.messages for x in played[:1]]
            self.log, self.iteration = self._log_with(metrics), self.iteration + 1
            learner.has_stepped = False
        # Once it has diverged, more steps could take hours and change nothing.
        self.iteration, self.seconds = target, time.perf_counter() - began

    def evaluate(self, episode_set: int, policies: Arrays | None = None) -> Arrays:
        params = _params_in(policies) if policies else self._learner.state.params
        policy = self._agent.policy(self._task, State(params))
        rows = evaluation.chosen_rows(self._task, self._seed)
        if self.experiment.evaluations and len(rows) > 1:  # The best is scored on other rows.
            rows = rows[int(episode_set == loop.FOR_THE_BEST) :: 2]
        given = self._agent.settings().get("num_envs"), self._learner.memory
        played = evaluation.greedy(
            policy, self._task, rows[: self.experiment.eval_episodes], *given
        )
        return {name: x.mean(keepdims=True) for name, x in played.totals().items()}

    def policy_arrays(self) -> Arrays:
        return _as_one_run({"params": self._learner.state.params})

    def snapshot(self, with_replay: bool, training_goes_on: bool = False) -> Snapshot:
        arrays = _as_one_run(self._learner.state) | log_arrays(self.log) | self.evaluations
        arrays[BUDGET] = np.full(1, self.experiment.steps, np.int64)
        return Snapshot(self.experiment, self.runs, self.iteration, arrays, {})

    def recover(self) -> bool:
        """Rewards and tools run before an iteration's first step, so their errors lose nothing."""
        return not self._learner.has_stepped

    def _start_params(self) -> Arrays:
        """Those of `start_from`, if there is one."""
        return _params_in(first_arrays(self.experiment, self.runs))

    def _begin(self, state: State) -> None:
        agent = self._agent
        model = agent.policy(self._task, state)._transformer
        state = jax.device_put(state, state_shardings(model, state))
        reference = None
        if agent._needs_reference:
            start = {name: x.astype(model.dtype) for name, x in self._start_params().items()}
            reference = jax.device_put(start, model.shardings(start))
        given = model, agent.model._weights, state, reference, self._memory
        self._learner = Learner(agent._settings_alone(), *given)

    def _log_with(self, metrics: dict[str, float]) -> loop.Log:
        names = tuple(dict.fromkeys([*self.log.names, *metrics]))
        wider = [(0, 0), (0, 0), (0, len(names) - len(self.log.names))]
        mean, count = np.pad(self.log.mean, wider), np.pad(self.log.count, wider)
        for name, x in metrics.items():
            at = 0, self.iteration // self.budget.window, names.index(name)
            count[at] += 1
            mean[at] += (np.float32(x) - mean[at]) / count[at]
        at = np.full(1, -1 if np.isfinite(metrics["grad_norm"]) else self.iteration, np.int32)
        return loop.Log(names=names, mean=mean, count=count, diverged_at=at)  # pyright: ignore


def _placed_shapes(agent: Any, task: Any) -> State:
    state = loop.state_shapes(agent, task)
    placed = state_shardings(agent.model._transformer, state)
    return jax.tree.map(lambda x, where: x.update(sharding=where), state, placed)


def _as_one_run(state: Tree) -> Arrays:
    return {name: np.array(x)[None] for name, x in checkpoint.flatten({"state": state}).items()}


def _params_in(arrays: Arrays) -> Arrays:
    return {name: x[0] for name, x in named("state.params.", arrays).items()}
