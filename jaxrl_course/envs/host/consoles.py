"""Atari games in ale-py's vector environments, which step and preprocess them in C++ threads."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}


class Consoles:
    """As a `worker.Share`, for games. Each `size` of them in a row are one vector environment.

    `make(num_envs, **options)` builds one. A step's last figure adds up, over a game, to its score
    on the scale of `references`: a random player's score and a human's. With `filmed`, a second
    console in colour follows the first.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        size: int,
        once: bool,
        clips: bool,
        references: tuple[float, float] | None,
        filmed: bool,
    ) -> None:
        # A vector environment steps all of its games, so one that may rest must be alone.
        self._make, self._size, self._once = make, 1 if once else size, once
        self._clips, self._references = clips, references
        self._camera = make(1, **_SCREEN) if filmed else None
        self._groups: dict[int, Any] = {}  # by the number of the first game
        self._resting: dict[int, np.ndarray] = {}  # the last observation of each
        self._new: dict[int, np.ndarray] = {}  # which games have taken no step yet
        self._resetting: list[int] = []

    def at_work(self) -> list[int]:
        """Only resets are marked, since those of a whole batch can take minutes."""
        return self._resetting

    def reset(self, numbers: range, seeds: np.ndarray) -> list[np.ndarray]:
        each = []
        for first, rows in self._in_groups(numbers):
            self._resetting = [first]
            if first not in self._groups:
                self._groups[first] = self._make(self._size)
            each.append(self._groups[first].reset(seed=seeds[rows])[0])
            self._resting.pop(first, None)
            self._new[first] = np.ones(self._size, bool)
        self._resetting = []
        if self._camera:
            self._screen = self._camera.reset(seed=seeds)[0]
        return [np.concatenate(each)]

    def step(self, numbers: range, actions: np.ndarray, at_limit: np.ndarray) -> tuple[Any, ...]:
        groups = list(self._in_groups(numbers))
        for first, rows in groups:  # All play at once, and are then waited for.
            if first not in self._resting:
                self._groups[first].send(actions[rows])
        each = [self._receive(first, at_limit[rows]) for first, rows in groups]
        obs, following, figures = (
            each[0] if len(each) == 1 else map(np.concatenate, zip(*each, strict=True))
        )
        if self._camera:
            screen, *_, info = self._camera.step(actions)
            self._screen = info.get("final_obs", screen)
        return [obs], [following], figures

    def render(self) -> UInt8[np.ndarray, "210 160 3"]:
        return self._screen[0, 0]

    def close(self) -> None:
        self._groups.clear()

    def _in_groups(self, numbers: range) -> Iterator[tuple[int, slice]]:
        for row in range(0, len(numbers), self._size):
            yield numbers[row], slice(row, row + self._size)

    def _receive(self, first: int, at_limit: np.ndarray) -> tuple[np.ndarray, ...]:
        """The step's own observation, the one to act on next, and the step's figures."""
        if first in self._resting:
            return (
                self._resting[first],
                self._resting[first],
                np.zeros((1, 5 + bool(self._references))),
            )
        games = self._groups[first]
        following, points, terminated, truncated, info = games.recv()
        obs, ended = following, terminated | truncated
        if ended.any():  # Those have begun their next game already.
            obs = following.copy()
            obs[ended] = info["final_obs"][ended]
        if self._once and (ended | at_limit).any():
            self._resting[first] = obs
        elif (cut := at_limit & ~ended).any():
            following = games.reset(options={"reset_mask": cut})[0]
        reward = np.clip(points, -1, 1) if self._clips else points
        figures = [terminated, truncated, reward, points, np.full(self._size, -1)]
        if self._references:
            random, human = self._references
            figures.append((points - random * self._new[first]) / (human - random))
        self._new[first] = ended | at_limit
        return obs, following, np.stack(figures, 1, dtype=float)
