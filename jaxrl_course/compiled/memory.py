"""How many runs fit in memory at once.

A first estimate counts only what a run surely needs. The batch's program is then compiled, and if
XLA says that it needs more than there is, the batch is split before anything is allocated.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrl_course.agents.agent import Agent, bulk_of, without_bulk
from jaxrl_course.backends.hardware import MARGIN, Hardware, device_memory, host_memory
from jaxrl_course.backends.hosts import agree
from jaxrl_course.compiled.layout import gains_by_vmap, work_bytes
from jaxrl_course.compiled.loop import state_shapes
from jaxrl_course.compiled.program import Program
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.trees import nbytes
from jaxrl_course.envs.task import Task

SAVING_COPIES = 3  # of a batch's state on the host, while Orbax writes or reads it
_WORK_OVERSTATED = 16  # `work_bytes` is never this many times too high
_SIZES = ("num_envs", "rollout_length", "episodes", "batch_size", "hidden", "tokens_per_pass")


class OutOfMemory(Exception):
    """A batch is too large, and at most `fitting` of its runs can train at once."""

    def __init__(self, fitting: int) -> None:
        self.fitting = fitting


class MemoryBudget(NamedTuple):
    """The bytes that training may use."""

    device: int  # of each accelerator, or of all CPU devices together
    saving: int | None  # of the host, if there are checkpoints to write

    @staticmethod
    def find(limit: int | None, saves: bool) -> "MemoryBudget":
        """What is free on the fullest host, so that all hosts make the same plan."""
        device, host = (-x << 20 for x in agree(-(device_memory() >> 20), -(host_memory() >> 20)))
        return MemoryBudget(limit or device, host if saves else None)

    def estimate(
        self, agent: Agent, task: Task, runs: int, log_points: int, episodes: int, copies: int = 1
    ) -> int:
        """How many runs may share a batch, before compiling. What is far too large is refused.

        `runs` is how many results the host must hold, and `copies` how many of each state.
        """
        work, state = work_bytes(agent, task, episodes), state_shapes(agent, task)
        if work // _WORK_OVERSTATED > self.device:
            raise self._too_large(work, work_settings(agent))
        replay = copies * nbytes(bulk_of(state))
        rest = copies * (nbytes(without_bulk(state)) + 80 * log_points + 512)  # with the log
        held = replay + rest
        larger = "buffer_size" if replay > rest else "hidden, num_envs or log_points"
        if held > self.device:
            raise self._too_large(held, larger)
        if not (saved := self._can_save(1, held, held)):
            raise self._too_large_to_save(held, held, larger)
        check_count(runs, rest)
        least = min(held + work // _WORK_OVERSTATED, self.device)
        together = gains_by_vmap(agent, task)
        return min(Hardware.current().largest_batch(self.device, least, held, together), saved)

    def check(self, agent: Agent, program: Program, count: int, evaluates_early: bool) -> bool:
        """Raise OutOfMemory if a batch of `count` runs does not fit, by XLA's own figures.

        Returns whether a copy of its replay buffers fits too, to be saved while it trains.
        """
        layout, state = program.layout, nbytes(program.template)
        needed = planned_bytes(program, evaluates_early)
        if Hardware.current().shares_memory:
            trained, alone = layout.slots * self.device // needed, count == 1
        else:
            trained = layout.width * self.device // needed * (layout.slots // layout.width)
            alone = layout.width == 1
        fitting = min(trained, self._can_save(layout.slots, state, needed))
        if fitting >= layout.slots:
            devices = 1 if Hardware.current().shares_memory else layout.slots // layout.width
            return needed + nbytes(bulk_of(program.template.state)) // devices <= self.device
        if alone and needed > self.device:
            raise self._too_large(needed, work_settings(agent))
        if count == 1:
            raise self._too_large_to_save(state, needed, work_settings(agent))
        raise OutOfMemory(max(1, min(fitting, count - 1)))

    def _can_save(self, runs: int, state: int, training: int) -> int:
        """How many runs can be saved, if `runs` have this much `state` and need this to train."""
        return 2**62 if self.saving is None else runs * self.saving // _to_save(state, training)

    def _too_large(self, needed: int, settings: str) -> InputError:
        return InputError(
            f"One run needs about {_size(needed)} of memory, and {_size(self.device)} is "
            f"available. Lower {settings}."
        )

    def _too_large_to_save(self, state: int, training: int, settings: str) -> InputError:
        return InputError(
            f"Saving one run needs about {_size(_to_save(state, training))} of the host's memory, "
            f"and {_size(self.saving or 0)} is available. "
            f"Lower {settings}, or train with no directory."
        )


def _to_save(state: int, training: int) -> int:
    return SAVING_COPIES * state + training * Hardware.current().shares_memory


def check_count(runs: int, bytes_each: int = 2048) -> None:
    """Refuse more runs than the host can hold results for, before anything is listed."""
    needed, available = runs * bytes_each, host_memory()
    if needed > available:
        raise InputError(
            f"The results of {runs:,} runs need at least {_size(needed)} of memory, "
            f"and {_size(available)} is available. Lower seeds, or sweep fewer settings."
        )


def evenly(runs: Sequence[int], most: int) -> list[list[int]]:
    """As few batches as can be, of like sizes that fill the devices."""
    devices = jax.device_count()
    most -= most % devices if devices < most < len(runs) else 0
    size = math.ceil(len(runs) / math.ceil(len(runs) / most))
    size = min(most, size + -size % devices)
    return [list(runs[start : start + size]) for start in range(0, len(runs), size)]


def call_bytes(use: Any) -> int:
    """XLA's peak for one call on one device: arguments, results and temporary arrays."""
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes


def peak_bytes(program: Program, evaluates_early: bool = False) -> int:
    """XLA's peak on one device. An early evaluation runs while the replay buffers are held."""
    peaks = [call_bytes(program.memory[x]) for x in (program.begin, *program.loops.values())]
    if program.evaluate:  # The state is there, whatever the evaluation reads of it.
        scoring, run = program.memory[program.evaluate], program.template
        held = nbytes(run if evaluates_early else without_bulk(run.state))
        held = held * program.layout.width // program.layout.slots
        held += program.memory[program.begin].argument_size_in_bytes
        held = max(held, scoring.argument_size_in_bytes)
        peaks.append(held + scoring.output_size_in_bytes + scoring.temp_size_in_bytes)
    return max(peaks)


def planned_bytes(program: Program, evaluates_early: bool = False) -> int:
    """What a batch is given of `MemoryBudget.device`."""
    local = program.layout.mesh.size // jax.process_count()
    sharing = max(1, local) if Hardware.current().shares_memory else 1
    return math.ceil(MARGIN * peak_bytes(program, evaluates_early) * sharing)


@contextlib.contextmanager
def halving(count: int, agent: Agent) -> Iterator[None]:
    """Turn a failed allocation, in a batch of `count` runs, into OutOfMemory for half as many."""
    try:
        yield
    except Exception as error:
        # Other hosts may be waiting inside the program, and could not be told.
        if not ran_out(error) or jax.process_count() > 1:
            raise
        if count == 1:
            raise InputError(f"One run ran out of memory. Lower {work_settings(agent)}.") from error
        half = (count + 1) // 2
        message = f"Ran out of memory with {count} runs at once, and goes on with {half}."
        warnings.warn(message, stacklevel=1)
        raise OutOfMemory(half) from None


def ran_out(error: Exception) -> bool:
    """Whether an allocation failed. XLA raises this under several types and status codes."""
    from_xla = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    says_so = re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error))
    return isinstance(error, MemoryError) or bool(from_xla and says_so)


def work_settings(agent: Agent) -> str:
    settings = agent.settings()
    names = [*_SIZES, "buffer_size", *(["atoms"] if settings.get("distribution") else [])]
    own = ["the size of your network"] if callable(settings.get("network")) else []
    return " or ".join([*(name for name in names if name in settings), *own, "eval_episodes"])


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
