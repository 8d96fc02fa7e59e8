"""Which of an experiment's runs train together."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxrl_course.compiled.layout import shards_envs
from jaxrl_course.compiled.memory import MemoryBudget, evenly
from jaxrl_course.compiled.program import Program
from jaxrl_course.core.errors import InputError
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.experiment.batch import Batch, HostRunBatch, RunBatch
from jaxrl_course.experiment.language_batch import LanguageBatch
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.language.agent import LanguageAgent


class BatchPlan:
    """Which runs train together. With `pad_to`, every batch is padded to that many runs."""

    def __init__(self, experiment: Experiment, budget: MemoryBudget, pad_to: int | None) -> None:
        self._experiment, self._pads, self._planned = experiment, bool(pad_to), list[int]()
        self._budget, self.batch_class = budget, _batch_class(experiment)
        if jax.process_count() > 1 and not self.batch_class.spans_hosts:
            raise InputError(f"{experiment.task.name} runs on one host, and this job has several.")
        # For each group, the most runs that may fit. A folder keeps its batches until one does not.
        self._most = list[int]()
        for runs in experiment.groups:
            agent, task = experiment.variant(runs[0])
            fitting = self.batch_class.runs_that_fit(experiment, runs[0], budget)
            most = min(self.batch_class.most_runs(agent, task), pad_to or len(runs))
            self._planned.append(min(fitting, most))
            self._most.append(self._planned[-1] if pad_to else most)

    def cut(self, chosen: Sequence[int] | None) -> list[list[int]]:
        """The batches for these runs, or for all. A few large runs each get all the devices."""
        experiment, devices, batches = self._experiment, jax.device_count(), []
        for runs, most in zip(experiment.groups, self._planned, strict=True):
            runs = runs if chosen is None else sorted(set(runs) & set(chosen))
            for batch in evenly(runs, most) if runs else ():
                few = not self._pads and 2 * len(batch) <= devices
                alone = few and shards_envs(*experiment.variant(runs[0]), devices)
                batches += [[run] for run in batch] if alone else [batch]
        return batches

    def padded_size(self, batches: list[list[int]], number: int) -> int:
        """All batches of a group are padded to one size, so that they share a program."""
        group_of = self._experiment.group_of
        most = self._most[group := group_of[batches[number][0]]]
        if self._pads or len(batches[number]) > most:  # The second must be split first.
            return most
        return max(len(x) for x in batches if group_of[x[0]] == group and len(x) <= most)

    def batch(self, number: int, runs: list[int], program: Program | None, size: int) -> Batch:
        """The batch, whose `program` is for `size` runs. Raises OutOfMemory if they do not fit."""
        experiment = self._experiment
        if program is None:
            return LanguageBatch(experiment, number, runs, self._budget.device)
        agent = experiment.variant(runs[0]).agent
        fits_twice = self._budget.check(agent, program, size, bool(experiment.evaluations))
        return self.batch_class(experiment, number, runs, program, fits_twice)

    def split(self, runs: list[int], most: int) -> list[list[int]]:
        """Cut a batch into parts, and remember that no more than `most` such runs fit."""
        self._most[self._experiment.group_of[runs[0]]] = most
        return evenly(runs, most)


def _batch_class(experiment: Experiment) -> Any:
    if isinstance(experiment.agent, LanguageAgent):
        return LanguageBatch
    return HostRunBatch if isinstance(experiment.task, HostTask) else RunBatch
