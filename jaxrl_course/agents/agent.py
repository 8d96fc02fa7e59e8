"""What the loop needs from a learning method."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Box, Discrete
from jaxrl_course.envs.task import Task, actions_of
from jaxrl_course.policies.policy import Policy

_JOINT = "PPO, A2C, IMPALA, TRPO, REINFORCE and GRPO take these."


class Clock(NamedTuple):
    """Where a run stands, as `Agent.step` is told. Use it for schedules.

    It counts iterations, since a count of steps would overflow 32 bits.

    Args:
        iteration: This one's number, from 0.
        iterations: How many the run has in all.
        padding: The steps that were added by rounding the budget up to whole iterations.
    """

    iteration: Int[Array, ""]  # from 0; the same for every run of a batch
    iterations: Int[Array, ""]
    padding: Any = 0  # the steps added by rounding the budget up to whole iterations

    @property
    def progress(self) -> Float[Array, ""]:
        """0 on the first iteration, rising towards 1."""
        return self.iteration / self.iterations


def linear_decay(start: float, end: float, fraction: float, clock: Clock) -> Float[Array, ""]:
    """From `start` to `end` over the first `fraction` of the run."""
    return start + (end - start) * jnp.minimum(clock.progress / fraction, 1.0)


class State(NamedTuple):
    """Everything about a run that changes as it trains. An agent fills the fields that it needs.

    Args:
        params: What is learned.
        optimizer: The optimiser's own state.
        lanes: The environments, with their episodes in progress.
        normalizer: Running statistics of the observations.
        reward_scaler: Running statistics of the rewards.
        target: Target networks: slow copies of `params`, or of some of its entries.
        replay: The replay buffer.
        extra: What only this method needs, by name.
        surplus: With whole episodes, the steps taken beyond the iterations' quota.
        data: Training data that `init` prepares, and `step` only reads.
        next_batch: With whole episodes, where a longer run goes on in its last iteration.
        bonus: What `init_bonus` and `update_bonus` return, for an agent with a reward bonus.
        bonus_scaler: Running statistics of that bonus.
    """

    params: Tree  # what is learned
    optimizer: Tree = None  # the optimiser's own state
    lanes: Any = None  # the environments and their episodes in progress, a rollout.envs.Envs
    normalizer: Tree = None  # statistics of the observations
    reward_scaler: Tree = None  # statistics of the task's rewards
    target: Tree = None  # slow copies of `params`, or of some of its entries under their names
    replay: Tree = None  # the replay buffer
    extra: Tree = None  # what only this method needs, by name
    surplus: Any = None  # steps taken beyond iterations * steps_per_iteration, where they vary
    data: Tree = None  # training data that `init` prepares, and `step` only reads
    next_batch: Any = None  # of episodes, in an iteration that the end of the budget cut short
    bonus: Tree = None  # a reward bonus's own parameters and state
    bonus_scaler: Tree = None  # statistics of that bonus


BULK = ("replay", "data")  # These are large and only training needs them, so a Result has neither.


def without_bulk(state: State) -> State:
    return state._replace(**dict.fromkeys(BULK))


def bulk_of(state: State) -> dict[str, Tree]:
    return {name: getattr(state, name) for name in BULK}


def with_extra(state: State, **entries: Tree) -> State:
    return state._replace(extra={**(state.extra or {}), **entries})


class Agent(Node):
    """The base of every learning method: frozen settings, and pure functions of a `State`.

    To write a method, subclass it or `OnlineAgent`, declare its settings as dataclass fields, and
    give `steps_per_iteration`, `init`, `step` and `policy`. A sweep over float settings compiles
    once.
    """

    action_spaces: ClassVar[tuple[type, ...]] = (Discrete, Box)
    # Whether it learns a `MultiAgentTask`, and no other.
    _several_agents: ClassVar[bool] = False
    # Whether one run's arrays are so tiny that runs are best vmapped on any device.
    vectorize_runs: ClassVar[bool] = False
    # Whether its step is fixed work on its networks, of which `vmap` over runs wastes none.
    _steady: ClassVar[bool] = False
    # Whether its step is `rollout.budget.spend`, so that its last iteration can stop part way.
    _plays_episodes: ClassVar[bool] = False
    # Whether it holds a pretrained model, whose state may be too large for one device.
    _holds_weights: ClassVar[bool] = False
    # What `init` copies within the state, by path, so that `start_from` can copy it too.
    _copies: ClassVar[dict[str, str]] = {"target": "params"}

    def steps_per_iteration(self, task: Task) -> int:
        """Return how many environment steps one call of `step` takes on `task`.

        A run makes `steps` divided by this many calls, rounded up.
        """
        raise NotImplementedError

    def init(self, task: Task, key: Key) -> State:
        """Return the `State` of one run before any learning.

        Args:
            task: The task that is trained on.
            key: Draws the first parameters and episodes.
        """
        raise NotImplementedError

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        """Do one iteration of training: collect experience, then learn from it.

        Args:
            task: The task that is trained on.
            state: What `init` or the previous `step` returned.
            key: This iteration's random key.
            clock: Which iteration this is, for schedules.

        Returns:
            The next state, with the same shapes, and scalar metrics by name for the curves.
        """
        raise NotImplementedError

    def policy(self, task: Task, state: State) -> Policy:
        """Return the `Policy` for `task` that `state` has learned so far."""
        raise NotImplementedError

    def _update_schedule(self) -> Any:
        """A `UpdateSchedule`, if the updates in an iteration depend on its number."""
        return None

    def check(self, task: Task) -> None:
        """Raise a ValueError that says why, if this agent cannot learn `task`."""
        name, space = type(self).__name__, actions_of(task)
        if task._agent_axis and not self._several_agents:
            raise InputError(
                f"{name} trains one agent, but {task.name} has several: use IPPO or MAPPO."
            )
        if self._several_agents and not task._agent_axis:
            raise InputError(f"{name} trains several agents, but {task.name} has one: use PPO.")
        if not isinstance(task.action_space, self.action_spaces):
            needs = " or ".join(getattr(kind, "kind", "dictionary") for kind in self.action_spaces)
            others = "PPO and SAC take both." if isinstance(space, Discrete | Box) else _JOINT
            raise InputError(
                f"{name} needs a {needs} action space, but {task.name} has "
                f"{space.kind} actions: {space}. {others}"
            )
