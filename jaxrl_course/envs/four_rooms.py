"""Four rooms, with options that walk to their doorways (Sutton, Precup and Singh, 1999)."""

import functools

import numpy as np
from jaxtyping import Bool, Int

from jaxrl_course.envs.gridworld import GridWorld, Layout, parse

ROOMS = """
    S....#.....
    .....#.....
    ...........
    .....#.....
    .....#.....
    #.####.....
    .....###G##
    .....#.....
    .....#.....
    ...........
    .....#.....
"""


class FourRooms(GridWorld):
    """Only the goal pays. A move goes where it is aimed two times in three."""

    layout: str = "/".join(ROOMS.split())
    slip: float = 4 / 9
    step_reward: float = 0.0
    goal_reward: float = 1.0
    max_steps_in_episode: int = 1000

    @property
    def name(self) -> str:
        return "FourRooms-v0"

    def options(self) -> Int[np.ndarray, "options S"]:
        """For each room and each of its doorways, the move towards it; -1 outside the room."""
        return _to_doorways(self.layout)


@functools.cache
def _to_doorways(text: str) -> Int[np.ndarray, "options S"]:
    from scipy import ndimage  # Slow to import.

    layout = parse(text)
    floor = (layout.cells != "#").reshape(layout.grid.rows, -1)
    wall = np.pad(~floor, 1)
    doorway = floor & (wall[:-2, 1:-1] & wall[2:, 1:-1] | wall[1:-1, :-2] & wall[1:-1, 2:])
    rooms, count = ndimage.label(floor & ~doorway)  # pyright: ignore[reportGeneralTypeIssues]
    found = []
    for number in range(1, count + 1):
        inside = floor & ndimage.binary_dilation(rooms == number)  # with its doorways
        found += [_walk(layout, inside.ravel(), int(x)) for x in np.flatnonzero(inside & doorway)]
    return np.array(found, np.int32).reshape(-1, layout.grid.n)


def _walk(layout: Layout, inside: Bool[np.ndarray, "S"], door: int) -> Int[np.ndarray, "S"]:
    """The first move of a shortest path to `door`, from each other cell that is `inside`."""
    distance = np.where(np.arange(len(inside)) == door, 0.0, np.inf)
    for _ in range(inside.sum()):
        nearer = np.minimum(distance, 1 + distance[layout.entered].min(1))
        distance = np.where(inside, nearer, np.inf)
    return np.where(inside & (distance > 0), distance[layout.entered].argmin(1), -1)
