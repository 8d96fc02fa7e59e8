"""Estimate memory before allocating it, and cut an experiment into waves that fit."""

import math
from typing import NamedTuple

import jax

from jaxrl_course.agents.agent import Agent, bulk_of, without_bulk
from jaxrl_course.backends.hardware import Hardware, host_memory
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import nbytes
from jaxrl_course.envs.task import Task, step_shapes
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.networks.modules import is_image

_BOOKKEEPING_BYTES = 512


class Estimate(NamedTuple):
    """Bytes for one run."""

    replay: int
    rest: int  # networks, optimiser, environments and log: what a Result keeps
    work: int  # temporary arrays of one iteration, or of the evaluation

    @property
    def total(self) -> int:
        return self.replay + 2 * self.rest + self.work


def work_bytes(agent: Agent, task: Task, eval_episodes: int) -> int:
    state, step = step_shapes(task)
    images = any(is_image(x.shape) for x in jax.tree.leaves(step.obs))
    # A whole rollout goes forward, but only a minibatch goes back.
    per_unit = 4 + 12 // getattr(agent, "minibatches", 1)
    activations = per_unit * sum(getattr(agent, "hidden", ())) + 30 * nbytes(step.obs) * images
    per_step = 4 * nbytes(step.obs) + 2 * nbytes(state) + 128 + activations
    drawn = getattr(agent, "batch_size", 0) * getattr(agent, "n_steps", 1)
    training = max(agent.steps_per_iteration(task), drawn) * per_step
    return max(training, eval_episodes * (nbytes((state, step)) + 64))


def estimate(experiment: Experiment, run: int) -> Estimate:
    _, agent, task = experiment.variant(run)
    state = jax.eval_shape(loop.initial_state, agent, task, jax.random.key(0))
    rest = nbytes(without_bulk(state)) + 80 * experiment.log_points + _BOOKKEEPING_BYTES
    return Estimate(nbytes(bulk_of(state)), rest, work_bytes(agent, task, experiment.eval_episodes))


def check_count(experiment: Experiment, bytes_each: int = 2048) -> None:
    """Refuse more runs than the host can hold results for, before anything is listed."""
    needed, available = experiment.size * bytes_each, host_memory()
    if needed > available:
        raise InputError(
            f"The results of {experiment.size:,} runs need at least {_size(needed)} of memory, "
            f"and {_size(available)} is available. Lower seeds, or sweep fewer settings."
        )


def _refuse(needed: int, available: int, settings: str) -> InputError:
    return InputError(
        f"One run needs about {_size(needed)} of memory, and {_size(available)} is available. "
        f"Lower {settings}."
    )


def plan(experiment: Experiment, available: int) -> list[list[int]]:
    """The runs of each wave. A wave's runs share a program and fit in memory together."""
    waves = []
    for runs in experiment.groups:
        _, agent, task = experiment.variant(runs[0])
        if (work := work_bytes(agent, task, experiment.eval_episodes)) > available:
            names = ("num_envs", "rollout_length", "episodes", "batch_size", "hidden")
            sizes = [name for name in names if name in agent.settings()]
            raise _refuse(work, available, " or ".join([*sizes, "eval_episodes"]))
        need = estimate(experiment, runs[0])
        if need.total > available:
            larger = "buffer_size" if need.replay > need.rest else "hidden, num_envs or log_points"
            raise _refuse(need.total, available, larger)
        check_count(experiment, need.rest)
        devices = jax.device_count()
        fitting = Hardware.current().widest_wave(
            available, need.total, need.replay + need.rest, agent.vectorize_runs
        )
        size = math.ceil(len(runs) / math.ceil(len(runs) / fitting))
        size = min(fitting, size + -size % devices)
        waves += [runs[start : start + size] for start in range(0, len(runs), size)]
    return waves


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
