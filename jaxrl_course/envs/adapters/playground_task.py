"""MuJoCo Playground's environments as tasks. They reset and step as Brax's do."""

import contextlib
import copy
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from jaxrl_course.core.errors import InputError, one_line
from jaxrl_course.core.files import local_path
from jaxrl_course.core.settings import check_type, checked
from jaxrl_course.core.types import Tree
from jaxrl_course.envs.adapters.brax_task import BraxTask
from jaxrl_course.envs.adapters.library import MENAGERIE, Picture, hashable

PRIVILEGED = "privileged_state"  # the entry of a robot's observation that is for its critic
DRAWN = "randomized_model"  # the entry of a state's `info` that holds its episode's draws
_MODEL_KEY = 2**31 - 1  # A small number would give one of the keys that the reset splits off.
# These call `clip` with the keyword `a_max`, which JAX 0.10 removed.
_OLD_CLIP = (
    "mujoco_playground._src.manipulation.franka_emika_panda_robotiq.push_cube",
    "mujoco_playground._src.manipulation.leap_hand.reorient",
)


class PlaygroundTask(BraxTask):
    library: ClassVar[str] = "playground"
    incidental: ClassVar[tuple[str, ...]] = (MENAGERIE,)

    @classmethod
    def names(cls) -> Sequence[str]:
        return cls.need("mujoco_playground").registry.ALL_ENVS

    @classmethod
    def defaults(cls, name: str) -> dict[str, Any]:
        """The entries of its configuration, as `reward_config.scales.torques`, and two of ours."""
        config = cls.need("mujoco_playground").registry.get_default_config(name)
        ours = {"impl": "jax", "randomize": False, MENAGERIE: None}
        return dict(_flatten(config.to_dict())) | ours

    @classmethod
    def from_id(cls, name: str, settings: Mapping[str, Any]) -> Self:
        if (folder := settings.get(MENAGERIE)) is not None:
            check_type(MENAGERIE, folder, (str, os.PathLike), "the path of a folder")  # pyright: ignore[reportArgumentType]
            if not (folder := local_path(folder).absolute()).is_dir():
                raise InputError(f"menagerie must be a folder of models, and {folder} is not.")
            settings = {**settings, MENAGERIE: str(folder)}
        return super().from_id(name, settings)

    @classmethod
    def build(cls, name: str, options: dict[str, Any]) -> Any:
        registry, folder = cls.need("mujoco_playground").registry, options.pop(MENAGERIE, None)
        randomize = checked("randomize", options.pop("randomize", False), "bool")
        randomizer = cls.randomizers().get(name)
        if randomize and not randomizer:
            having = ", ".join(cls.randomizers())
            raise InputError(f"Playground has no randomiser for {name}. It has one for {having}.")
        config = registry.get_default_config(name)
        with config.ignore_type():  # Its lists come as tuples.
            config.update_from_flattened_dict({"impl": "jax", **options})
        with cls._models_from(folder, name):
            env = registry.load(name, config)
        return Randomized(env, randomizer) if randomize and randomizer else env

    @classmethod
    def randomizers(cls) -> dict[str, Callable[..., Tree]]:
        """The library's domain randomisers, by the names of their tasks."""
        registry = cls.need("mujoco_playground").registry
        with contextlib.redirect_stdout(None):  # It prints the name of each task that has none.
            found = {name: registry.get_domain_randomizer(name) for name in cls.names()}
        return {name: randomizer for name, randomizer in found.items() if randomizer}

    @classmethod
    @contextlib.contextmanager
    def _models_from(cls, folder: str | None, name: str) -> Iterator[None]:
        """The library reads its robots from one global path, and clones them if it is missing."""
        library = cls.need("mujoco_playground._src.mjx_env")
        usual = library.MENAGERIE_PATH
        library.MENAGERIE_PATH = Path(folder) if folder else usual
        try:
            yield
        except (subprocess.CalledProcessError, OSError, ValueError) as error:
            if not library.MENAGERIE_PATH.exists():
                raise InputError(
                    f"playground/{name} must download its models with git, and could not "
                    f"({one_line(error)}). Give a copy of MuJoCo Menagerie as menagerie=FOLDER."
                ) from error
            if not folder:
                raise
            raise InputError(
                f"playground/{name} could not be made from the models in {folder}, which should "
                f"have a folder for each robot, such as unitree_go1. {one_line(error)}"
            ) from error
        finally:
            library.MENAGERIE_PATH = usual

    @classmethod
    def adapt(cls, env: Any) -> Self:
        if getattr(env.unwrapped, "_config", {}).get("impl", "jax") != "jax":
            raise InputError(
                "Playground's Warp physics keeps one state for all environments, so one cannot be "
                'reset alone. Load the environment with config_overrides={"impl": "jax"}.'
            )
        for module in filter(None, map(sys.modules.get, _OLD_CLIP)):
            module.jp = _NumpyWithOldClip()  # pyright: ignore[reportAttributeAccessIssue]
        return super().adapt(env)

    @classmethod
    def _episode(cls, env: Any) -> tuple[int, int]:
        config = getattr(env, "_config", {})
        return config.get("episode_length", 1000), config.get("action_repeat", 1)

    def _draw(self, states: Sequence[Tree]) -> list[Picture]:
        env = self.env.unwrapped if isinstance(self.env, Randomized) else self.env
        return env.render(list(states), camera=0 if env.mj_model.ncam else None)


class Randomized:
    """A robot whose model, such as its masses and frictions, is drawn anew for each episode.

    The state holds only the fields that `randomizer` draws. The reset gets the key that it would
    get with no randomiser, so the two can be compared from the same starts.
    """

    def __init__(self, env: Any, randomizer: Callable[..., Tree]) -> None:
        self.env = self.unwrapped = env
        self.randomizer, self.action_size = randomizer, env.action_size

    def reset(self, rng: UInt32[Array, "2"]) -> Tree:
        keys = jax.random.fold_in(rng, _MODEL_KEY)[None]
        with self._lent():
            models, axes = self.randomizer(self.env.mjx_model, keys)
        paths = (path for path, _ in jax.tree.leaves_with_path(axes))  # The rest are None.
        fields = dict(jax.tree.leaves_with_path(models))
        drawn = {jax.tree_util.keystr(x, simple=True, separator="."): fields[x][0] for x in paths}
        state = self._with(drawn).reset(rng)
        return state.replace(info=state.info | {DRAWN: drawn})

    def step(self, state: Tree, action: Array) -> Tree:
        info = dict(state.info)
        drawn = info.pop(DRAWN)
        state = self._with(drawn).step(state.replace(info=info), action)
        return state.replace(info=state.info | {DRAWN: drawn})

    def _lent(self) -> AbstractContextManager[Any]:
        """A hand's randomiser would make another environment, in Warp, just to look up names."""
        from unittest import mock  # It is slow to import, and the presets import this file.

        own = {type(self.env).__name__: lambda: self.env}
        return mock.patch.dict(self.randomizer.__globals__, own)

    def _with(self, drawn: dict[str, Array]) -> Any:
        env = copy.copy(self.env)
        env._mjx_model = env.mjx_model.tree_replace(drawn)
        return env


class _NumpyWithOldClip:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, *arguments: Any, **keywords: Any) -> Array:
        return jnp.clip(*arguments, **{k.removeprefix("a_"): x for k, x in keywords.items()})


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, hashable(name, value)
