"""Linear semi-gradient SARSA with tile coding."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.tabular import traces
from jaxrl_course.agents.tabular.sarsa import TraceAgent, value_of_next_action
from jaxrl_course.agents.tabular.table import Table
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import POSITIVE, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.inputs import Inputs

MOST_TILES = 2**24


class Tiles(Table):
    """One row from each of several grids, which are shifted by 1, 3, 5... parts of a tile."""

    tilings: int
    tiles: int

    @property
    def box(self) -> Any:
        return self.inputs.spaces[0]

    @property
    def size(self) -> int:
        return self.tilings * (self.tiles + 1) ** self.box.size

    def rows(self, obs: Tree) -> Int[Array, "*batch tilings"]:
        unit = self.box.to_unit(self.inputs.arrays(obs)[0])
        tiling, axis = np.arange(self.tilings), np.arange(self.box.size)
        shift = tiling[:, None] * (2 * axis + 1) % self.tilings / self.tilings
        place = (jnp.clip(unit, -1, 1)[..., None, :] + 1) / 2 * self.tiles + shift
        cell = (place.astype(jnp.int32) * (self.tiles + 1) ** axis).sum(-1)
        return cell * self.tilings + tiling


class LinearSARSA(TraceAgent):
    """SARSA on tiles over a small, bounded, continuous observation. Traces are replacing."""

    tilings: int = setting(8, "Overlapping grids.", POSITIVE)
    tiles: int = setting(8, "Tiles along each dimension of a grid.", POSITIVE)

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        explorer = self.explorer(task, state, clock)
        state, newest, metrics = self.collect(task, state, explorer, key)
        value = functools.partial(value_of_next_action, self, task, state, explorer)
        state, learned = traces.learn(self, task, state, newest, value, clock, replacing=True)
        return state, metrics | learned

    def check_observations(self, task: Task, spaces: tuple[Any, ...]) -> None:
        if len(spaces) != 1 or not isinstance(spaces[0], Box) or not spaces[0].bounded:
            raise InputError(
                f"LinearSARSA needs one Box observation with finite bounds, but {task.name} has "
                f"{task.observation_space}."
            )
        if self.table(task).size > MOST_TILES:
            raise InputError(
                f"tiles ({self.tiles}) over {spaces[0].size} dimensions make more than "
                f"{MOST_TILES:,} tiles. Lower tiles, or use dqn."
            )

    def table(self, task: Task, weights: Any = None) -> Table:
        inputs = Inputs.of(task.observation_space)
        return Tiles(inputs=inputs, weights=weights, tilings=self.tilings, tiles=self.tiles)
