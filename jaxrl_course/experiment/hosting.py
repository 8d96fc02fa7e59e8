"""Training on simulators that live on the host: they cannot be saved, and they can fail."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_course.agents.agent import Agent, State, with_extra
from jaxrl_course.agents.off_policy.updates import example_step
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.core.trees import take
from jaxrl_course.envs.host.session import Session
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.experiment import loop
from jaxrl_course.experiment.definition import Experiment
from jaxrl_course.experiment.keeper import Keeper
from jaxrl_course.experiment.layout import Arguments, Layout
from jaxrl_course.experiment.program import Program
from jaxrl_course.rollout.replay import Storage, end_episodes

_BETWEEN_COPIES = 20  # times the seconds that a copy takes


class Hosted:
    """The program of a wave of one run, with its simulators.

    After a failure the program trains on zeros until it returns. So it is `sound`, a copy of the
    run from before and its iteration, that is saved then.
    """

    def __init__(
        self, program: Program, layout: Layout, experiment: Experiment, run: int, session: Session
    ) -> None:
        task: Any = experiment.task
        in_session = dataclasses.replace(experiment, task=task.in_session(session))
        self.program, self.session, self.variant = program, session, experiment.variant(run)
        self.arguments = layout.arguments(in_session, [run])
        self.sound: tuple[loop.Run, int] | None = None
        self.copy_at = 0.0

    def begin(self, saved: loop.Run | None, done: int) -> loop.Run:
        fresh = self._checked(self.program.begin(self.arguments, None))
        if saved is None:
            return fresh
        if saved.state.lanes is not None:
            message = (
                f"A Gymnasium environment cannot be saved, so {self.session.name} resumes with new "
                "episodes. The run will differ from an unbroken one."
            )
            warnings.warn(message, stacklevel=1)
            state = _with_new_episodes(*self.variant[1:], saved.state, fresh.state, done)
            saved = saved._replace(state=state)
        return saved

    def advance(
        self, arguments: Arguments, run: loop.Run, budget: loop.Budget, start: int, stop: int
    ) -> tuple[loop.Run, int]:
        if (began := time.perf_counter()) >= self.copy_at:
            self.sound = None
            self.sound = jax.block_until_ready(jax.device_put(run, may_alias=False)), start
            self.copy_at = began + _BETWEEN_COPIES * (time.perf_counter() - began)
        return self._checked(self.program.advance(arguments, run, budget, start, stop))

    def keep_sound(self, keeper: Keeper, wave: int, runs: Sequence[int]) -> None:
        """After a failure, unless a later checkpoint is kept already."""
        keeper.wait()
        kept = keeper.outcomes.get(wave)
        if self.sound and (kept is None or kept.iteration < self.sound[1]):
            keeper.keep(wave, runs, *self.sound)

    @property
    def evaluate(self) -> Any:
        scores = self.program.evaluate
        return scores and (lambda arguments, state: self._checked(scores(arguments, state)))

    def _checked(self, results: Any) -> Any:
        jax.block_until_ready(results)
        self.session.check()
        return results


@functools.partial(jax.jit, donate_argnums=2)
def _with_new_episodes(
    agent: Agent, task: HostTask, saved: State, fresh: State, done: Any
) -> State:
    """`saved`, with `fresh` episodes. Those that it was in count as truncated."""
    state, fresh = take((saved, fresh), 0)
    state = state._replace(lanes=fresh.lanes)
    if isinstance(state.extra, dict) and "carry" in state.extra:  # a recurrent critic's memory
        state = with_extra(state, carry=fresh.extra["carry"])
    if state.reward_scaler is not None:
        running = jnp.zeros_like(state.reward_scaler.running)
        state = state._replace(reward_scaler=state.reward_scaler._replace(running=running))
    if isinstance(state.replay, Storage):
        with fast_paths():
            ended = end_episodes(state.replay, example_step(agent, task, state), done - 1)
        state = state._replace(replay=ended)
    return take(state, None)
