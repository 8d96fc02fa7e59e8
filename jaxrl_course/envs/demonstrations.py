"""Small tasks that each show the need for one feature."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.core.settings import COUNT, POSITIVE, setting
from jaxrl_course.core.types import COST, Key, TimeStep, Tree
from jaxrl_course.envs.spaces import Box, Discrete
from jaxrl_course.envs.task import Task


class TMaze(Task):
    """A partly observed gridworld: a corridor that ends in a junction.

    Only the first observation shows whether the goal is up or down from the junction. The right
    turn pays 1, so a policy without memory can expect 0.5 at most. Actions are up, right, down
    and left; the observation is (the cue, at the corridor's start, at the junction).
    """

    length: int = setting(5, "Steps from the start to the junction.", COUNT)
    max_steps_in_episode: int = 30

    action_space = Discrete(4)  # pyright: ignore[reportAssignmentType]
    observation_space = Box(-1.0, 1.0, (3,))  # pyright: ignore[reportAssignmentType]
    name = "TMaze-v0"  # pyright: ignore[reportAssignmentType]

    def reset(self, key: Key) -> tuple[Tree, Array]:
        up = jax.random.bernoulli(key)
        return (jnp.array(0), up), jnp.array([2.0 * up - 1, 1.0, 0.0])

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, TimeStep]:
        place, up = state
        turns = (place == self.length) & (action % 2 == 0)
        place = jnp.clip(place + (action == 1) - (action == 3), 0, self.length)
        obs = jnp.array([0.0, place == 0, place == self.length])
        return (place, up), TimeStep(obs, turns & (up == (action == 0)), turns)


class SpeedLimit(Task):
    """A task with a cost: distance pays, and wear grows with the square of the speed.

    The action is the throttle, and the observation is the speed. Full throttle costs about 45 an
    episode.
    """

    drag: float = setting(0.3, "Share of the gap to the throttle closed in one step.", POSITIVE)
    max_steps_in_episode: int = 50

    action_space = Box(0.0, 1.0, (1,))  # pyright: ignore[reportAssignmentType]
    observation_space = Box(0.0, 1.0, (1,))  # pyright: ignore[reportAssignmentType]
    name = "SpeedLimit-v0"  # pyright: ignore[reportAssignmentType]

    def reset(self, key: Key) -> tuple[Array, Array]:
        speed = jax.random.uniform(key, (1,), maxval=0.2)
        return speed, speed

    def step(self, state: Array, action: Array, key: Key) -> tuple[Array, TimeStep]:
        speed = state + self.drag * (action - state)
        return speed, TimeStep(speed, speed[0], info={COST: speed[0] ** 2})
