"""Atari games as tasks, under the protocol of Machado et al. (2018)."""

import csv
import dataclasses
import functools
import importlib.resources
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxrl_course.backends.startup import cpu_cores
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, UNIT, checked, setting
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.adapters.library import LIMIT, Held, LibraryTask
from jaxrl_course.envs.host.consoles import Consoles
from jaxrl_course.envs.host.session import Recipe, Session
from jaxrl_course.envs.host.task import HostTask
from jaxrl_course.envs.spaces import Box, Discrete
from jaxrl_course.envs.task import HUMAN_NORMALIZED, FrameStack

FRAMES = 108_000  # in a game: half an hour of play
# The options of ale-py's AtariVectorEnv that a user may set, with the standard value and a rule.
PROTOCOL = {
    "repeat_action_probability": (0.25, UNIT),
    "frameskip": (4, COUNT),
    "stack_num": (4, COUNT),
    "img_height": (84, COUNT),
    "img_width": (84, COUNT),
    "grayscale": (True, None),
    "maxpool": (True, None),
    "full_action_space": (False, None),
    "noop_max": (0, NON_NEGATIVE),
    "use_fire_reset": (False, None),
}


class Game(NamedTuple):
    """Call it to build a vector environment. It pays the game's own points, for whole games."""

    rom: str
    options: tuple[tuple[str, Any], ...]

    def __call__(self, num_envs: int = 1, steps: int = FRAMES, **changes: Any) -> Any:
        options = dict(self.options) | changes
        return AtariTask.need("ale_py").AtariVectorEnv(
            self.rom,
            num_envs,
            num_threads=min(num_envs, cpu_cores()),
            autoreset_mode="SameStep",
            reward_clipping=False,
            max_num_frames_per_episode=min(steps * options["frameskip"], 2**31 - 1),
            **options,
        )


class AtariTask(HostTask, LibraryTask):
    clip_rewards: bool = setting(True, "Clip rewards to ±1, for learning only.")
    actions: int
    shape: tuple[int, ...]  # of an observation: frames, height, width and any colours
    filmed: bool = False

    library: ClassVar[str] = "atari"
    distribution: ClassVar[str] = "ale-py"
    incidental: ClassVar[tuple[str, ...]] = ("max_simulators", "step_timeout")
    _can_fail: ClassVar[bool] = False
    _plays_at_once: ClassVar[int] = 16

    @classmethod
    def names(cls) -> Sequence[str]:
        cls.need("ale_py")  # It registers its games.
        specs = cls.need("gymnasium").registry.values()
        return [f"{x.name}-v5" for x in specs if x.namespace == "ALE" and x.version == 5]

    @classmethod
    def defaults(cls, name: str) -> dict[str, Any]:
        return {option: standard for option, (standard, _) in PROTOCOL.items()}

    @classmethod
    def build(cls, name: str, options: dict[str, Any]) -> Game:
        chosen = {
            option: checked(option, options.get(option, standard), type(standard).__name__, rule)
            for option, (standard, rule) in PROTOCOL.items()
        }
        if chosen["img_height"] > 210 or chosen["img_width"] > 160:
            raise InputError("img_height and img_width can be at most the screen's 210 and 160.")
        ale = cls.need("ale_py").ALEInterface
        ale.setLoggerMode(cls.need("ale_py").LoggerMode.Error)  # Each console would greet us.
        return Game(cls.need("gymnasium").spec(f"ALE/{name}").kwargs["game"], (*chosen.items(),))

    @classmethod
    def adapt(cls, env: Game) -> Self:
        built = env()
        return cls(
            held=Held(env),
            max_steps_in_episode=max(1, FRAMES // dict(env.options)["frameskip"]),
            actions=int(built.single_action_space.n),
            shape=built.single_observation_space.shape,
            measures=(HUMAN_NORMALIZED,) * (env.rom in reference_scores()),
        )

    @classmethod
    def _own_settings(cls) -> list[str]:
        return [LIMIT, "clip_rewards", *cls.incidental]

    @property
    def make(self) -> Game:
        return self.env

    @property
    def observation_space(self) -> Tree:
        return Box(0, 255, self.shape)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.actions)

    @property
    def obs_shapes(self) -> Tree:
        return jax.ShapeDtypeStruct(self.shape, np.uint8)

    @property
    def _frame_stack(self) -> FrameStack:
        # A million steps then fit in 7.5 GB. Even random play of Breakout lasts twice as long.
        return FrameStack(self.shape[0], axis=0, short_episode=80)

    @property
    def _references(self) -> tuple[float, float] | None:
        return reference_scores().get(self.env.rom)

    def for_filming(self) -> Self:
        return dataclasses.replace(self, filmed=True)

    def _opener(self) -> Callable[[Recipe, Session], Consoles]:
        make = functools.partial(self.env, steps=self.max_steps_in_episode)
        rest = self.clip_rewards, self._references, self.filmed
        return lambda recipe, _: Consoles(make, recipe.num_envs, recipe.once, *rest)


@functools.cache
def reference_scores() -> dict[str, tuple[float, float]]:
    """A random player's score and a human's, for the 57 games of Wang et al. (2016)."""
    table = importlib.resources.files("jaxrl_course") / "samples" / "atari_references.csv"
    rows = csv.DictReader(table.read_text().splitlines())
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}
