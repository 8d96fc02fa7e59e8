"""A task whose simulators are on the host. One call there resets or steps all of its lanes."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxrl_course.backends.host_call import call_host
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import NAMES, NON_NEGATIVE, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, TimeStep, Tree
from jaxrl_course.envs.host.session import BY_HAND, Recipe, Session
from jaxrl_course.envs.task import Task

# Entries of a step's `info`, in worker-microseconds: stepping, and stepping or waiting.
BUSY, CAPACITY = "worker_busy", "worker_capacity"
UTILIZATION = "worker_utilization"
NOT_IN_JAX = (
    "A Gymnasium environment runs on the host, so it cannot be vmapped, or be part of another "
    "task. Use Gymnasium's wrappers, in the function that builds it."
)


class HostState(NamedTuple):
    """All that the device knows of the simulators."""

    turn: Int[Array, "B"]  # passed from each call to the next, to keep them in order
    obs: Tree  # the one to act on: after an episode's last step, the next episode's first


class HostTask(Task):
    workers: int = setting(0, "Processes that share the lanes; 0 is this one.", NON_NEGATIVE)
    measures: tuple[str, ...] = setting((), "Entries of info to sum over each episode.", NAMES)
    session: Any = BY_HAND

    @property
    def make(self) -> Callable[[], Any]:
        """Builds one simulator."""
        raise NotImplementedError

    @property
    def obs_shapes(self) -> Tree:
        """Of one observation."""
        raise NotImplementedError

    def in_session(self, session: Session) -> Self:
        task = copy.copy(self)
        vars(task)["session"] = session.number
        return task

    def reset_lanes(self, keys: Key, once: bool = False) -> tuple[HostState, Tree]:
        """With `once`, each lane rests after its episode."""
        recipe, workers = Recipe(self.make, len(keys), once, self.measures), self.workers

        def begin(session: Session, keys: np.ndarray) -> Tree:
            return np.zeros(len(keys)), session.begin(recipe, workers, keys)

        shapes = jax.ShapeDtypeStruct((), jnp.int32), self.obs_shapes
        turn, obs = self._call(begin, shapes, jax.random.key_data(keys))
        return HostState(turn, obs), obs

    def step_lanes(
        self, state: HostState, action: Tree, at_limit: Bool[Array, "B"]
    ) -> tuple[HostState, TimeStep]:
        """A lane whose episode ends, or that is `at_limit`, begins its next in the same call."""
        timed = (BUSY, CAPACITY) if self.workers else ()

        def step(session: Session, turn: np.ndarray, action: Tree, at_limit: np.ndarray) -> Tree:
            obs, following, reward, terminated, truncated, info = session.lanes.step(
                action, at_limit
            )
            for name, seconds in zip(timed, ("busy", "capacity"), strict=False):
                info[name] = np.full(len(turn), getattr(session.lanes, seconds, 0) * 1e6)
            return turn, following, TimeStep(obs, reward, ~terminated, truncated, info)

        count, number, flag = (jax.ShapeDtypeStruct((), x) for x in (jnp.int32, jnp.float32, bool))
        info = dict.fromkeys((*self.measures, *timed), number)
        shapes = count, self.obs_shapes, TimeStep(self.obs_shapes, number, flag, flag, info)
        turn, following, seen = self._call(step, shapes, state.turn, action, at_limit)
        # `terminated` comes inverted, so that the zeros after a failure end every episode.
        return HostState(turn, following), seen._replace(terminated=~seen.terminated)

    def _call(self, work: Callable[..., Tree], shapes: Tree, *arguments: Tree) -> Tree:
        """`work(session, *arguments)` on the host. `shapes` are those of one lane's results."""
        lanes, name, make = len(arguments[0]), self.name, self.make
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype), shapes)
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
        return take(self.reset_lanes(_alone(key)[None]), 0)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        given = jax.tree.map(lambda x: jnp.asarray(x)[None], (state, _alone(action), False))
        state, seen = take(self.step_lanes(*given), 0)
        return state, seen._replace(info={name: seen.info[name] for name in self.measures})


@jax.custom_batching.custom_vmap
def _alone(x: Tree) -> Tree:
    return x


@_alone.def_vmap
def _(*_: Any) -> Any:
    raise InputError(NOT_IN_JAX)


@contextlib.contextmanager
def simulating(task: Task) -> Iterator[Task]:
    """`task`, with simulators of its own if it is on the host. Wait for all results inside."""
    if not isinstance(task, HostTask):
        yield task
        return
    with Session(task.name) as session:
        yield task.in_session(session)
        session.check()
