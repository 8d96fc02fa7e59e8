"""A batch of runs on the devices, which can advance, be evaluated, be saved and be restored."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxrl_course.agents.agent import Agent, State, bulk_of, with_extra, without_bulk
from jaxrl_course.agents.reward_scaler import without_running_returns
from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.backends.hosts import to_host
from jaxrl_course.backends.strategy import fast_paths
from jaxrl_course.compiled import loop
from jaxrl_course.compiled.layout import Arguments, size_setting
from jaxrl_course.compiled.memory import MemoryBudget
from jaxrl_course.compiled.program import Program
from jaxrl_course.core.types import Arrays, Tree
from jaxrl_course.envs.host.session import PADDING, Session
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.experiment.snapshot import BUDGET, Snapshot, log_arrays
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.experiment.warm_start import first_arrays
from jaxrl_course.rollout.replay import Storage, end_episodes
from jaxrl_course.storage import checkpoint

_BETWEEN_BACKUPS = 20  # times the seconds that a backup takes


class Batch:
    """Runs that train together, as the training loop and its hooks see them. Use it in a `with`.

    `number` is its place among the experiment's batches.
    """

    spans_hosts: ClassVar[bool] = True
    has_one_program: ClassVar[bool] = True  # which is compiled before it starts

    @staticmethod
    def most_runs(agent: Agent, task: Any) -> int:
        """How many runs it could ever hold, whatever the memory."""
        return 2**62

    @staticmethod
    def runs_that_fit(experiment: Experiment, run: int, memory: MemoryBudget) -> int:
        """A first estimate, for runs like `run`. What is far too large is refused."""
        raise NotImplementedError

    def __init__(self, experiment: Experiment, number: int, runs: list[int]) -> None:
        self.experiment, self.number, self.runs = experiment, number, runs
        self.budget, self.iteration = experiment.budget(runs[0]), 0
        self.seconds = 0.0  # that the latest call of `start`, `restore` or `advance` took
        self.log: Any = None  # the metrics up to the latest `advance`, on the host
        self.evaluations: Arrays = {}  # Each snapshot stores these. Replace them; never change one.
        self.stopped_early = False  # Set this to have the runs scored and saved where they are.
        self.works_ahead = False  # Whether it trains the next chunk while the last is reported.
        self.samples: list[Any] = []  # recent conversations to show, each a list of messages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Free what it holds on the devices."""

    def start(self) -> None:
        """Begin the runs at iteration 0, with new parameters or those of `start_from`."""
        raise NotImplementedError

    def restore(self, saved: Snapshot) -> None:
        """Go on from a snapshot of these runs."""
        raise NotImplementedError

    def advance(self, target: int, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Train to iteration `target`, or perhaps a little past it, and call `meanwhile`."""
        raise NotImplementedError

    def evaluate(self, episode_set: int, policies: Arrays | None = None) -> Arrays:
        """Each run's mean metrics on a set of episodes, such as `loop.FINAL`. It changes no state.

        `policies`, in the form that `policy_arrays` gives, are scored in place of the latest.
        """
        raise NotImplementedError

    def policy_arrays(self) -> dict[str, Any]:
        """The arrays that the policies are made of, by path. They may still be on the devices."""
        raise NotImplementedError

    def snapshot(self, with_replay: bool, training_goes_on: bool = False) -> Snapshot:
        """Copy the runs to the host."""
        raise NotImplementedError

    def recover(self) -> bool:
        """After an error, return to a state that can be saved. False if there is none."""
        raise NotImplementedError


class RunBatch(Batch):
    """Runs that share one compiled program.

    `fits_twice` says whether the devices can hold a second copy of their replay buffers.
    """

    @staticmethod
    def runs_that_fit(experiment: Experiment, run: int, memory: MemoryBudget) -> int:
        agent, task = experiment.variant(run)
        copies = 1 + (isinstance(task, HostTask) and task._can_fail)  # with a backup
        sizes = experiment.size, experiment.log_points, experiment.eval_episodes
        return memory.estimate(agent, task, *sizes, copies)

    def __init__(
        self,
        experiment: Experiment,
        number: int,
        runs: list[int],
        program: Program,
        fits_twice: bool,
    ) -> None:
        super().__init__(experiment, number, runs)
        self.program, self.works_ahead = program, Hardware.current().works_ahead
        self._replay_fits_twice = fits_twice and jax.process_count() == 1
        self._run: Any = None  # a `loop.Run`, except while the program has its buffers
        self._open, self._launcher = contextlib.ExitStack(), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._arguments = self._arguments_of_runs()
        return self

    def __exit__(self, *_: object) -> None:
        _free(self._run)  # An exception that stops training would otherwise hold on to it.
        del self._run, self._arguments
        self._launcher.shutdown(wait=False)
        self._open.close()

    def start(self) -> None:
        self._run, self.seconds = _timed(self._first_run)

    def restore(self, saved: Snapshot) -> None:
        """The snapshot's replay buffers move to the devices."""
        arrays, self.iteration = saved.arrays | (saved.replay or {}), saved.iteration
        if saved.cut_short:  # Step back into the last iteration, with what it has played so far.
            quota = self.experiment.steps_per_iteration(self.runs[0])
            arrays["state.surplus"] = arrays["state.surplus"] + quota
            self.iteration -= 1
        template = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(self.runs), *x.shape[1:]), x.dtype),
            {"state": self.program.template.state},
        )
        # A replay holds observations as bare bits, so beside one their dtype must stay.
        may_widen = "state.lanes.state" if saved.replay else "state.lanes"
        state = checkpoint.unflatten(checkpoint.under("state", arrays), template, may_widen)
        run = loop.Run(state["state"], saved.log(self.program.template.log.names))
        self._run, self.seconds = _timed(self.program.layout.fill, run)
        self.evaluations, saved.replay = saved.evaluation_history(), None

    def advance(self, target: int, meanwhile: Callable[[], None] = lambda: None) -> None:
        """An accelerator trains while the host calls `meanwhile`. A CPU has no core to spare."""
        train, self._run = functools.partial(_timed, self._train, self._run, target), None
        finish = self._launcher.submit(train).result if self.works_ahead else train
        meanwhile()
        (run, self.iteration), self.seconds = finish()
        self._run, self.log = run, to_host(run.log, len(self.runs))

    def evaluate(self, episode_set: int, policies: Arrays | None = None) -> Arrays:
        state = {"state": without_bulk(self._run.state)}
        state = checkpoint.overlay(self.program.layout.fill(policies or {}), state)["state"]
        return to_host(self._evaluate(state, np.int32(episode_set)), len(self.runs))

    def policy_arrays(self) -> dict[str, Any]:
        fields = {name: getattr(self._run.state, name) for name in self._policy_fields}
        return checkpoint.flatten({"state": fields})

    def snapshot(self, with_replay: bool, training_goes_on: bool = False) -> Snapshot:
        """Copy the runs to the host.

        If training goes on and the replay buffers fit twice, their copy is left on the devices,
        for whoever saves it to fetch. If training does not go on, they are freed for evaluation.
        """
        (state, log), count = self._run, len(self.runs)
        arrays = to_host(checkpoint.flatten({"state": without_bulk(state)}), count)
        arrays |= log_arrays(to_host(log, count)) | self.evaluations
        arrays[BUDGET] = np.full(count, self.experiment.steps, np.int64)
        replay = checkpoint.flatten({"state": bulk_of(state)}) if with_replay else None
        on_device = training_goes_on and self._replay_fits_twice and self.works_ahead
        replay = _copied(replay) if on_device else replay and to_host(replay, count)
        if not training_goes_on:
            _free(bulk_of(state))
        return Snapshot(self.experiment, self.runs, self.iteration, arrays, replay)

    def recover(self) -> bool:
        return self._run is not None

    @functools.cached_property
    def _policy_fields(self) -> list[str]:
        return _acting_fields(*self.experiment.variant(self.runs[0]))

    def _arguments_of_runs(self) -> Arguments:
        experiment = self.experiment
        used, which = np.unique(np.array(self.runs) // len(experiment.seeds), return_inverse=True)
        variants, seeds = [experiment.variants[i] for i in used], map(experiment.seed, self.runs)
        return self.program.layout.arguments(variants, list(seeds), which)

    def _first_run(self) -> loop.Run:
        run = self.program.begin(self._arguments, None)
        given = self.program.layout.fill(first_arrays(self.experiment, self.runs))
        return run._replace(**checkpoint.overlay(given, {"state": run.state}))

    def _train(self, run: loop.Run, target: int) -> tuple[loop.Run, int]:
        return self.program.advance(self._arguments, run, self.budget, self.iteration, target)

    def _evaluate(self, state: State, episode_set: Any) -> Tree:
        return self.program.evaluate(self._arguments, state, episode_set)


class HostRunBatch(RunBatch):
    """Runs whose simulators are on the host. Those can fail, and they cannot be saved.

    After a failure the program trains on zeros until it returns. So the batch keeps a backup of an
    earlier state, and `recover` returns to that.
    """

    spans_hosts = False
    _backup: tuple[loop.Run, int] | None = None
    _next_backup = 0.0  # The backup must not be older than an evaluation or a checkpoint.

    @staticmethod
    def most_runs(agent: Agent, task: Any) -> int:
        each = vec_env(task).envs_to_play(size_setting(agent, "num_envs", 1))
        return max(1, task.max_simulators // each)

    def __enter__(self) -> Self:
        self._task: Any = self.experiment.variant(self.runs[0]).task

        def opened() -> Session:
            session = Session(self._task.name, self.runs, self._task.step_timeout)
            return self._open.enter_context(session)

        self._session = opened()
        # Evaluations during training have simulators of their own, so episodes in progress go on.
        self._evaluation_session = opened() if self.experiment.evaluations else self._session
        self._arguments = self._arguments_in(self._session)
        return self

    def restore(self, saved: Snapshot) -> None:
        self.iteration = saved.iteration - saved.cut_short
        fresh = self._first_run().state
        if saved.replay is None:  # Training has ended, and only the evaluation is left.
            saved.replay = to_host(checkpoint.flatten({"state": bulk_of(fresh)}), len(self.runs))
        _free(bulk_of(fresh))
        super().restore(saved)
        run, (agent, task) = self._run, self.experiment.variant(self.runs[0])
        if run.state.lanes is not None and self.iteration < self.budget.iterations:
            message = (
                f"A simulator on the host cannot be saved, so {task.name} resumes with new "
                "episodes. The run will differ from an unbroken one."
            )
            warnings.warn(message, stacklevel=1)
            state = _with_new_episodes(agent, task, run.state, without_bulk(fresh), self.iteration)
            self._run = run._replace(state=jax.device_put(state, self.program.layout.per_run))

    def snapshot(self, with_replay: bool, training_goes_on: bool = False) -> Snapshot:
        self._next_backup = 0.0
        return super().snapshot(with_replay, training_goes_on)

    def recover(self) -> bool:
        if self._run is None and self._backup:
            self._run, self.iteration = self._backup
        return super().recover()

    def _arguments_in(self, session: Session) -> Arguments:
        slots = self.program.layout.slots
        numbers = [*session.numbers, *[PADDING] * (slots - len(self.runs))]
        runs = [*self.runs, *self.runs[-1:] * (slots - len(self.runs))]
        variants: list[Any] = list(map(self.experiment.variant, runs))
        numbered = [(x, task.numbered(n)) for (x, task), n in zip(variants, numbers, strict=True)]
        seeds = list(map(self.experiment.seed, runs))
        return self.program.layout.arguments(numbered, seeds, np.arange(slots))

    def _first_run(self) -> loop.Run:
        self._session.resumed_at = self.iteration
        return self._session.run(super()._first_run)

    def _train(self, run: loop.Run, target: int) -> tuple[loop.Run, int]:
        if self._task._can_fail and (began := time.perf_counter()) >= self._next_backup:
            self._backup = None  # so that there are never three copies
            self._backup = _copied(run), self.iteration
            self._next_backup = began + _BETWEEN_BACKUPS * (time.perf_counter() - began)
        return self._session.run(super()._train, run, target)

    def _evaluate(self, state: State, episode_set: Any) -> Tree:
        self._next_backup, session = 0.0, self._evaluation_session
        return session.run(self.program.evaluate, self._arguments_in(session), state, episode_set)


def _acting_fields(agent: Agent, task: Task) -> list[str]:
    """The fields of the state that a policy is made of. A user's own `policy` may read any."""
    always = ["params", "normalizer"]
    if agent.policy.__module__.startswith("jaxrl_course."):  # Tracing takes milliseconds.
        return always

    def policy(state: State) -> Tree:
        return agent.policy(loop.task_of_run(task, jax.random.key(0)), state)

    state = without_bulk(loop.state_shapes(agent, task))
    traced = jax.make_jaxpr(policy)(state).jaxpr
    read = {id(x) for x in (*traced.outvars, *(x for step in traced.eqns for x in step.invars))}
    is_read = jax.tree.structure(state).unflatten(id(x) in read for x in traced.invars)
    return [
        name
        for name, flags in is_read._asdict().items()
        if name in always or any(jax.tree.leaves(flags))
    ]


def _timed(function: Callable[..., Tree], *arguments: Any) -> tuple[Tree, float]:
    began = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - began


def _copied(tree: Tree) -> Tree:
    return jax.block_until_ready(jax.device_put(tree, may_alias=False))


def _free(tree: Tree) -> None:
    for array in jax.tree.leaves(tree):
        array.delete()


@functools.partial(jax.jit, donate_argnums=2)
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0, None))
def _with_new_episodes(agent: Any, task: HostTask, state: State, fresh: State, done: Any) -> State:
    """Each run's `state`, with `fresh` episodes. Those that it was in count as truncated."""
    state = state._replace(lanes=fresh.lanes._replace(reward_range=state.lanes.reward_range))
    if isinstance(state.extra, dict) and "carry" in state.extra:  # a recurrent critic's memory
        state = with_extra(state, carry=fresh.extra["carry"])
    state = without_running_returns(state)
    if isinstance(state.replay, Storage):
        with fast_paths():
            ended = end_episodes(state.replay, agent._example_step(task, state), done - 1)
        state = state._replace(replay=ended)
    return state
