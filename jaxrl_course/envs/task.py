"""The interface of a task, and the calls through which the engine uses one."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_course.core.limits import EPISODE_STEPS, PADDED_STEPS
from jaxrl_course.core.pytree import Node
from jaxrl_course.core.settings import COUNT, setting
from jaxrl_course.core.trees import cast_like, in_lasting_dtypes
from jaxrl_course.core.types import Key, TimeStep, Tree
from jaxrl_course.envs.joint_spaces import as_action_space
from jaxrl_course.envs.spaces import Box, Space

NEVER_ENDS = (
    "it has no time limit, and an episode ran past the most that is played whole without one "
    f"({EPISODE_STEPS:,} steps, or {PADDED_STEPS:,} where it is padded). Set max_steps_in_episode"
)
HUMAN_NORMALIZED = "human_normalized_score"  # a metric of tasks that have `_references`


class FrameStack(NamedTuple):
    """How an observation is made of frames. With each step the oldest goes, and a new one comes."""

    frames: int = 1
    axis: int = 0  # 0 if the first axis counts them; -1 if they are joined along the last
    short_episode: int = 8  # steps. Episodes are seldom shorter on average.


class Task(Node):
    """An environment. Subclass it, and give `action_space`, `reset` and `step`.

    Declare parameters as dataclass fields: floats and arrays can then be swept without compiling
    again. Write one episode of one environment. The engine runs many copies, and adds resets,
    the time limit and statistics.
    """

    max_steps_in_episode: int = setting(1000, "Steps before an episode is truncated.", COUNT)

    _bytes_are_colours: ClassVar[bool] = True  # and not small codes, in an image with no bounds
    _vec_env_class: ClassVar[Any] = None  # a subclass of VecEnv, if `vmap` cannot step it

    if TYPE_CHECKING:

        @property
        def action_space(self) -> Any: ...

    @property
    def observation_space(self) -> Tree:
        """A space, or a dictionary of spaces. By default, unbounded boxes shaped like `reset`'s."""
        _, obs = jax.eval_shape(lambda: self.reset(jax.random.key(0)))
        lead = len(self._agent_axis)
        return jax.tree.map(lambda x: Box(-jnp.inf, jnp.inf, x.shape[lead:]), obs)

    @property
    def name(self) -> str:
        """The id that presets are looked up by."""
        return type(self).__name__

    @property
    def _agent_axis(self) -> tuple[int, ...]:
        """What leads the shapes of observations, actions and rewards: (agents,), or nothing."""
        return ()

    @property
    def _cheap(self) -> bool:
        """Whether a step is known to cost little beside a network's pass."""
        return False

    @property
    def _has_time_limit(self) -> bool:
        """False where neither the user nor a library set one, so that no episode may be cut."""
        return True

    @property
    def _has_dead_ends(self) -> bool:
        """Whether a state that allows no action is part of the game, and not a fault."""
        return False

    @property
    def _frame_stack(self) -> FrameStack:
        return FrameStack()

    @property
    def _references(self) -> tuple[float, float] | None:
        """The returns of a random player and of a human, where they are published."""
        return None

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        """Begin an episode.

        Args:
            key: Draws the first state.

        Returns:
            The state, which may be any tree of arrays, and its observation.
        """
        raise NotImplementedError(f"{type(self).__name__} has no reset(key).")

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        """Take one action in one environment. It must be pure JAX, and must not reset.

        Args:
            state: What `reset` or the previous `step` returned.
            action: One action from `action_space`.
            key: Draws any randomness of the step.

        Returns:
            The next state, and a `TimeStep` of what the agent sees.
        """
        raise NotImplementedError(f"{type(self).__name__} has no step(state, action, key).")

    def for_run(self, key: Key) -> Self:
        """Return this task with what is drawn from `key` once for each run, such as its arms."""
        return self

    def restart(self, last: Tree, fresh: Tree) -> Tree:
        """Return the state in which the next episode begins. Override it to keep hidden state.

        Args:
            last: The state in which the last episode ended.
            fresh: The state that `reset` gave, which is returned by default.
        """
        return fresh

    def compute_reward(self, achieved_goal: Tree, desired_goal: Tree) -> Array:
        """Return the reward of a step that reached `achieved_goal`. Hindsight replay needs it.

        Args:
            achieved_goal: That entry of the observation after the step.
            desired_goal: Any goal, and not only the episode's own.
        """
        raise NotImplementedError(f"{self.name} has no goals, and so no compute_reward.")

    def compute_terminated(self, achieved_goal: Tree, desired_goal: Tree) -> Array:
        """Return whether `achieved_goal` ends an episode that is after `desired_goal`.

        Override it beside `compute_reward`, if reaching the goal terminates.
        """
        return jnp.array(False)

    @property
    def _computes_rewards(self) -> bool:
        return type(self).compute_reward is not Task.compute_reward

    def _goal_outcomes(
        self, achieved: Tree, desired: Tree, needed: Bool[Array, "N"]
    ) -> tuple[Float[Array, "N"], Bool[Array, "N"]]:
        """Both of the above for a batch. The answers that are not `needed` may be anything."""
        reward = jax.vmap(self.compute_reward)(achieved, desired)
        ends = jax.vmap(self.compute_terminated)(achieved, desired)
        return reward.astype(float).reshape(-1), ends.astype(bool).reshape(-1)


def actions_of(task: Task) -> Space:
    return as_action_space(task.action_space)


def example_action(task: Task) -> Tree:
    """An action that `task.step` takes: one for each agent, if there are several."""
    one = actions_of(task).example()
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*task._agent_axis, *x.shape)), one)


def step_shapes(task: Task) -> tuple[Tree, TimeStep]:
    """The shapes and dtypes of a step. Tasks often reset to an int that later becomes a float."""
    return jax.eval_shape(_later_step, task)


def _later_step(task: Task) -> tuple[Tree, TimeStep]:
    def step(state: Tree) -> tuple[Tree, TimeStep]:
        return task.step(state, example_action(task), jax.random.key(1))

    def state_and_obs(now: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        state, seen = step(now[0])
        return state, seen.obs

    state, obs = in_lasting_dtypes(state_and_obs, task.reset(jax.random.key(0)))
    return state, step(state)[1]._replace(obs=obs)


def reset_task(task: Task, key: Key) -> tuple[Tree, Tree]:
    """`task.reset` in the dtypes that a step gives."""
    state, step = step_shapes(task)
    return cast_like(task.reset(key), (state, step.obs))


def step_task(task: Task, state: Tree, action: Tree, key: Key) -> tuple[Tree, TimeStep]:
    """`task.step` with settled dtypes."""
    next_state, step = task.step(state, action, key)
    return cast_like(next_state, state), settled(step)


def settled(step: TimeStep) -> TimeStep:
    """One step, in the dtypes that the engine uses.

    The observation after a termination has no value to learn, and a simulator that blew up leaves
    NaN in it. That becomes 0 here, so that no agent can multiply it by a discount of 0.
    """
    terminated = jnp.asarray(step.terminated, bool)

    def defined(x: Array) -> Array:
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            return x
        return jnp.where(terminated & ~jnp.isfinite(x), 0, x)

    return TimeStep(
        obs=jax.tree.map(defined, step.obs),
        reward=jnp.asarray(step.reward, float),
        terminated=terminated,
        truncated=jnp.asarray(step.truncated, bool),
        info={name: jnp.asarray(x, float) for name, x in (step.info or {}).items()},
    )
