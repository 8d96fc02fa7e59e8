"""A task whose simulators are on the host. One call there resets or steps all of its envs."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_course.backends.host_call import call_host
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.limits import WORKERS, within
from jaxrl_course.core.settings import NAMES, NON_NEGATIVE, setting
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

    @property
    def needs_normalizer(self) -> bool:
        return self.task.normalized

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
        return max(training_envs, self.task.workers)

    def call(self, function: Callable[[Task], Tree]) -> Tree:
        with Session(self.task.name) as session:
            results = jax.block_until_ready(function(self.task.in_session(session)))
            session.check()
        return results

    def tidied(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        return success.tidied(totals)

    def require_jax(self, purpose: str) -> None:
        raise InputError(f"{self.task.name} runs on the host, so it cannot {purpose}")


class HostTask(Task):
    """A task whose simulators are ordinary Python objects, such as Gymnasium's environments."""

    workers: int = setting(0, "Processes that share the environments; 0 is this one.", NON_NEGATIVE)
    measures: tuple[str, ...] = setting((), "Entries of info to sum over each episode.", NAMES)
    use_action_mask: bool = setting(True, "Obey a mask in info, or from action_masks().")
    can_be_masked: bool = False  # by a mask that comes apart from its observation
    shows_a_mask: bool = False  # of that kind
    normalized: bool = False  # by a wrapper, whose work the agent takes over
    has_goals: bool = False  # and so a compute_reward
    session: Any = BY_HAND

    _vec_env_class: ClassVar[Any] = HostVecEnv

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

    def in_session(self, session: Session) -> Self:
        task = copy.copy(self)
        vars(task)["session"] = session.number
        return task

    def _recipe(self, num_envs: int, once: bool) -> Recipe:
        ignored = not (self.use_action_mask and self.can_be_masked)
        mask_size = None if ignored else actions_of(self).outputs * self.masked
        options = self.measures, mask_size, self.normalized, self.max_steps_in_episode
        return Recipe(self.make, num_envs, once, options)

    def reset_envs(self, keys: Key, once: bool = False) -> tuple[HostState, Tree]:
        """With `once`, each environment rests after its episode."""
        recipe, workers = self._recipe(len(keys), once), self.workers

        def begin(session: Session, keys: np.ndarray) -> Tree:
            return np.zeros(len(keys)), session.begin(recipe, workers, keys)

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

        def step(session: Session, turn: np.ndarray, action: Tree, at_limit: np.ndarray) -> Tree:
            each = [take(action, i) for i in range(len(turn))] if type(action) is dict else action
            obs, following, numbers = session.envs.step(each, at_limit)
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

        def ask(session: Session, needed: np.ndarray, *goals: np.ndarray) -> np.ndarray:
            if session.recipe is None:  # A user is asking, outside any run.
                session.begin(recipe, 0, np.zeros((1, 2), int))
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
        """`work(session, *arguments)` on the host. `shapes` are those of one env's results."""
        envs, name, make = len(arguments[0]), self.name, self.make
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((envs, *x.shape), x.dtype), shapes)
        wanted, structure = jax.tree.flatten(shapes)

        def converted(session: Session, arguments: Tree) -> list[np.ndarray]:
            pairs = zip(structure.flatten_up_to(work(session, *arguments)), wanted, strict=True)
            return [np.array(x, like.dtype).reshape(like.shape) for x, like in pairs]

        def on_host(number: np.ndarray, *arguments: Tree) -> list[np.ndarray]:
            session = Session.find(int(number), name, make)
            results = session.attempt(lambda: converted(session, arguments))
            return results or [np.zeros(x.shape, x.dtype) for x in wanted]

        return structure.unflatten(call_host(on_host, wanted, jnp.int32(self.session), *arguments))

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        return take(self.reset_envs(_alone(key)[None]), 0)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        given = jax.tree.map(lambda x: jnp.asarray(x)[None], (state, _alone(action), False))
        state, seen = take(self.step_envs(*given), 0)
        return state, seen._replace(info={name: seen.info[name] for name in self.measures})


@jax.custom_batching.custom_vmap
def _alone(x: Tree) -> Tree:
    return x


@_alone.def_vmap
def _(*_: Any) -> Any:
    raise InputError("A Gymnasium environment runs on the host, so it cannot be vmapped.")
