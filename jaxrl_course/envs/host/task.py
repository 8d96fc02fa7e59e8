"""A task whose simulators are on the host. One call there steps all envs of all runs."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import WORKERS, within
from jaxrl_course.core.settings import COUNT, NAMES, NON_NEGATIVE, POSITIVE, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import (
    ACHIEVED_GOAL,
    ACTION_MASK,
    UNSHAPED_REWARD,
    Key,
    TimeStep,
    Tree,
    with_applied,
)
from jaxrl_course.envs import success
from jaxrl_course.envs.host.calls import NO_VMAP, call_simulators
from jaxrl_course.envs.host.session import BY_HAND, Recipe, Session
from jaxrl_course.envs.task import NEVER_ENDS, Task, actions_of, settled
from jaxrl_course.envs.vec_env import VecEnv

# Entries of a step's `info`, in worker-microseconds: stepping, and stepping or waiting.
BUSY, CAPACITY = "worker_busy", "worker_capacity"
UTILIZATION = "worker_utilization"


class HostState(NamedTuple):
    """All that the device knows of the simulators."""

    turn: Int[Array, "B"]  # passed from each call to the next, to keep them in order
    obs: Tree  # the one to act on: after an episode's last step, the next episode's first


class HostVecEnv(VecEnv):
    """Steps a `HostTask`, by one call to the host for all of its simulators."""

    auto_resets = needs_valid_actions = True
    can_be_sharded = False
    steps_runs_together = True

    @property
    def needs_normalizer(self) -> bool:
        return self.task.normalized

    @property
    def has_workers(self) -> bool:
        return self.task.workers > 0

    def reset(self, keys: Key, once: bool) -> tuple[HostState, Tree]:
        return self.task.reset_envs(keys, once)

    def step(
        self, state: HostState, action: Tree, keys: Key, at_limit: Bool[Array, "B"]
    ) -> tuple[HostState, TimeStep]:
        state, step = self.task.step_envs(state, action, at_limit)
        return state, jax.vmap(settled)(step)

    def sample(self, play: Callable[[Key], Tree], keys: Key) -> Tree:
        return jax.lax.map(play, keys[:4])

    def envs_to_play(self, training_envs: int = 1) -> int:
        """No more than training opened, since a simulator may hold a licence or a robot."""
        return max(training_envs, self.task.workers, self.task._plays_at_once)

    def call(self, function: Callable[[Task], Tree]) -> Tree:
        with Session(self.task.name) as session:
            results = jax.block_until_ready(function(self.task.numbered(*session.numbers)))
            session.check()
        return results

    def tidied(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        return success.tidied(totals)

    def require_jax(self, purpose: str) -> None:
        raise InputError(f"{self.task.name} runs on the host, so it cannot {purpose}")


class HostTask(Task):
    """A task whose simulators are ordinary Python objects, such as Gymnasium's environments."""

    workers: int = setting(0, "Processes that share the environments; 0 is this one.", NON_NEGATIVE)
    max_simulators: int = setting(1024, "Runs train together while they need no more.", COUNT)
    step_timeout: float | None = setting(
        300.0, "Seconds after which a step or a reset counts as hung.", POSITIVE, static=True
    )
    measures: tuple[str, ...] = setting((), "Entries of info to sum over each episode.", NAMES)
    use_action_mask: bool = setting(True, "Obey a mask in info, or from action_masks().")
    can_be_masked: bool = False  # by a mask that comes apart from its observation
    shows_a_mask: bool = False  # of that kind
    normalized: bool = False  # by a wrapper, whose work the agent takes over
    has_goals: bool = False  # and so a compute_reward
    session: Any = BY_HAND  # the number by which a `Session` knows this run

    _vec_env_class: ClassVar[Any] = HostVecEnv
    _can_fail: ClassVar[bool] = True  # as a user's code can, so that training keeps a backup
    _plays_at_once: ClassVar[int] = 1  # simulators that an evaluation may always open

    def validate(self) -> None:
        within("workers", self.workers, WORKERS, NON_NEGATIVE)

    @property
    def make(self) -> Callable[[], Any]:
        """Builds one simulator."""
        raise NotImplementedError

    @property
    def obs_shapes(self) -> Tree:
        """Of one observation, without a mask that comes apart from it."""
        raise NotImplementedError

    @property
    def masked(self) -> bool:
        return self.use_action_mask and self.shows_a_mask

    @property
    def _arrays(self) -> list[Any]:
        """The shapes of an observation as a simulator gives it."""
        mask = jax.ShapeDtypeStruct((actions_of(self).outputs,), bool)
        return jax.tree.leaves(self.obs_shapes) + [mask] * self.masked

    def _observation(self, arrays: list[Array]) -> Tree:
        seen = jax.tree.structure(self.obs_shapes).unflatten(arrays[: len(arrays) - self.masked])
        return with_applied(seen, {ACTION_MASK: arrays[-1]} if self.masked else {})

    def numbered(self, number: int) -> Self:
        """This task for one run of a session."""
        task = copy.copy(self)
        vars(task)["session"] = number
        return task

    def for_filming(self) -> Self:
        """This task, with simulators in this process that can `render`."""
        return self

    def _opener(self) -> Callable[[Recipe, Session], Any]:
        """Makes what holds a session's simulators. It must keep none of this task's leaves."""
        return functools.partial(_open, self.workers)

    def _recipe(self, num_envs: int, once: bool) -> Recipe:
        ignored = not (self.use_action_mask and self.can_be_masked)
        mask_size = None if ignored else actions_of(self).outputs * self.masked
        options = self.measures, mask_size, self.normalized, self.max_steps_in_episode
        return Recipe(self.make, num_envs, once, options)

    def reset_envs(self, keys: Key, once: bool = False) -> tuple[HostState, Tree]:
        """With `once`, each environment rests after its episode."""
        recipe, opener = self._recipe(len(keys), once), self._opener()

        def begin(session: Session, envs: range, keys: np.ndarray) -> Tree:
            obs = session.begin(recipe, lambda: opener(recipe, session), envs, keys)
            return np.zeros(len(keys)), obs

        shapes = jax.ShapeDtypeStruct((), jnp.int32), self._arrays
        turn, arrays = self._call(begin, shapes, jax.random.key_data(keys))
        obs = self._observation(arrays)
        return HostState(turn, obs), obs

    def step_envs(
        self, state: HostState, action: Tree, at_limit: Bool[Array, "B"]
    ) -> tuple[HostState, TimeStep]:
        """An env whose episode ends, or that is `at_limit`, begins its next in the same call."""
        timed, limited = bool(self.workers), self._has_time_limit
        names = UNSHAPED_REWARD, success.FROM_THE_HOST, *self.measures, *(BUSY, CAPACITY) * timed

        def step(session: Session, envs: range, turn: Tree, action: Tree, at_limit: Tree) -> Tree:
            each = [take(action, i) for i in range(len(turn))] if type(action) is dict else action
            obs, following, numbers = session.envs.step(envs, each, at_limit)
            if not limited and at_limit.any():
                raise InputError(NEVER_ENDS)
            if timed:
                seconds = [getattr(session.envs, x, 0) for x in ("busy", "capacity")]
                numbers = np.hstack([numbers, np.tile(seconds, (len(turn), 1)) * 1e6])
            numbers[:, 0] = 1 - numbers[:, 0]  # so that the zeros after a failure end every episode
            return turn, following, obs, numbers

        count, row = jax.ShapeDtypeStruct((), jnp.int32), (3 + len(names),)
        shapes = count, self._arrays, self._arrays, jax.ShapeDtypeStruct(row, jnp.float32)
        turn, following, obs, numbers = self._call(step, shapes, state.turn, action, at_limit)
        goes_on, truncated, reward, *info = numbers.T
        ends, info = (goes_on == 0, truncated != 0), dict(zip(names, info, strict=True))
        seen = TimeStep(self._observation(obs), reward, *ends, info)
        return HostState(turn, self._observation(following)), seen

    @property
    def _computes_rewards(self) -> bool:
        return self.has_goals

    def _goal_outcomes(
        self, achieved: Array, desired: Array, needed: Bool[Array, "N"]
    ) -> tuple[Float[Array, "N"], Bool[Array, "N"]]:
        recipe = self._recipe(1, False)

        def ask(session: Session, _: range, needed: np.ndarray, *goals: np.ndarray) -> np.ndarray:
            if session.recipe is None:  # A user is asking, outside any run.
                key = np.zeros((1, 2), int)
                session.begin(recipe, lambda: _open(0, recipe, session), range(1), key)
            numbers = np.zeros((len(needed), 2))
            numbers[needed] = session.envs.goal_outcomes(*(x[needed] for x in goals))
            return numbers

        row = jax.ShapeDtypeStruct((2,), jnp.float32)
        reward, ends = self._call(ask, row, needed, achieved, desired).T
        return reward, ends != 0

    def compute_reward(self, achieved_goal: Tree, desired_goal: Tree) -> Array:
        return self._ask_about(achieved_goal, desired_goal)[0]

    def compute_terminated(self, achieved_goal: Tree, desired_goal: Tree) -> Array:
        return self._ask_about(achieved_goal, desired_goal)[1]

    def _ask_about(self, achieved: Tree, desired: Tree) -> list[Array]:
        """`_goal_outcomes` for one pair of goals, or for a batch of any shape."""
        if not self.has_goals:
            super().compute_reward(achieved, desired)
        shape = self.obs_shapes[ACHIEVED_GOAL].shape
        goals = jnp.broadcast_arrays(jnp.asarray(achieved), jnp.asarray(desired))
        flat = [x.reshape(-1, *shape) for x in goals]
        answers = self._goal_outcomes(flat[0], flat[1], jnp.ones(len(flat[0]), bool))
        return [x.reshape(goals[0].shape[: goals[0].ndim - len(shape)]) for x in answers]

    def _call(self, work: Callable[..., Tree], shapes: Tree, *arguments: Tree) -> Tree:
        return call_simulators(self.name, self.make, self.session, work, shapes, arguments)

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        return take(self.reset_envs(_alone(key)[None]), 0)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        given = jax.tree.map(lambda x: jnp.asarray(x)[None], (state, _alone(action), False))
        state, seen = take(self.step_envs(*given), 0)
        return state, seen._replace(info={name: seen.info[name] for name in self.measures})


def _open(workers: int, recipe: Recipe, session: Session) -> Any:
    from jaxrl_course.envs.host.worker import Share  # These import Gymnasium.
    from jaxrl_course.envs.host.workers import Workers

    given = recipe.make, recipe.once, recipe.options
    if not workers or session.numbers == [BY_HAND]:
        return Share(*given)
    return Workers(min(workers, len(session.runs) * recipe.num_envs), *given)


@jax.custom_batching.custom_vmap
def _alone(x: Tree) -> Tree:
    return x


@_alone.def_vmap
def _(*_: Any) -> Any:
    raise InputError(NO_VMAP)
