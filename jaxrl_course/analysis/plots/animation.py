"""An episode as a GIF, drawn from its observations or by its library."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, UnidentifiedImageError

from jaxrl_course.analysis.plots.filming import filmed
from jaxrl_course.analysis.plots.grids import COLOURS
from jaxrl_course.catalog.registry import make
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.files import local_path
from jaxrl_course.core.settings import check_type
from jaxrl_course.envs.adapters.library import LibraryTask
from jaxrl_course.envs.gridworld import GridWorld, parse
from jaxrl_course.envs.wrappers import StackObservations, Wrapper, unwrapped
from jaxrl_course.networks.images import is_image
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.modes import collect

SIZE, MOST_FRAMES = 320, 1000
BLUE, GREY, ORANGE = "#1f77b4", "#888888", "#e8892b"


class _Canvas:
    """A white square that shows -reach to reach on both axes, with y upwards."""

    def __init__(self, reach: float) -> None:
        self.image, self.scale = Image.new("RGB", (SIZE, SIZE), "white"), SIZE / (2 * reach)
        self.draw = ImageDraw.Draw(self.image)

    def _pixel(self, x: float, y: float) -> tuple[float, float]:
        return SIZE / 2 + x * self.scale, SIZE / 2 - y * self.scale

    def line(self, points: Any, colour: str, width: int) -> None:
        self.draw.line([self._pixel(*point) for point in points], colour, width, joint="curve")

    def dot(self, point: Any, colour: str, radius: int) -> Image.Image:
        x, y = self._pixel(*point)
        self.draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        return self.image


def _cart_pole(obs: np.ndarray) -> Image.Image:
    canvas, x, angle = _Canvas(2.6), obs[0], obs[2]
    canvas.line([(-2.4, -0.5), (2.4, -0.5)], GREY, 1)
    canvas.line([(x - 0.3, -0.5), (x + 0.3, -0.5)], BLUE, 20)
    canvas.line([(x, -0.5), (x + 1.5 * np.sin(angle), -0.5 + 1.5 * np.cos(angle))], ORANGE, 6)
    return canvas.dot((x, -0.5), "black", 3)


def _pendulum(obs: np.ndarray) -> Image.Image:
    canvas = _Canvas(1.3)
    canvas.line([(0, 0), (-obs[1], obs[0])], ORANGE, 10)
    return canvas.dot((0, 0), "black", 6)


def _acrobot(obs: np.ndarray) -> Image.Image:
    canvas, angles = _Canvas(2.2), np.cumsum(np.arctan2(obs[[1, 3]], obs[[0, 2]]))
    joints = np.cumsum([(0, 0), *zip(np.sin(angles), -np.cos(angles), strict=True)], axis=0)
    canvas.line([(-2.2, 1), (2.2, 1)], GREY, 1)
    canvas.line(joints, BLUE, 8)
    canvas.dot(joints[1], ORANGE, 6)
    return canvas.dot((0, 0), "black", 6)


def _mountain_car(obs: np.ndarray) -> Image.Image:
    def hill(x: float, lift: float = 0.0) -> tuple[float, float]:
        return x + 0.3, 0.4 * np.sin(3 * x) + lift

    canvas = _Canvas(1.0)
    canvas.line(map(hill, np.linspace(-1.2, 0.6, 60)), GREY, 2)
    canvas.line([hill(0.5), hill(0.5, 0.2)], ORANGE, 4)
    return canvas.dot(hill(obs[0], 0.05), BLUE, 9)


def _cells(colours: np.ndarray) -> Image.Image:
    zoom = max(SIZE // max(colours.shape[:2]), 1)
    return Image.fromarray(colours.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1))


def _channels(obs: np.ndarray) -> Image.Image:
    """Each pixel takes the colour of its last lit channel."""
    palette = np.vstack([[0, 0, 0], 255 * colormaps["tab10"](np.arange(obs.shape[-1]) % 10)[:, :3]])
    return _cells(palette[((obs > 0) * np.arange(1, obs.shape[-1] + 1)).max(-1)])


def _painter(task: Any) -> Callable[[np.ndarray], Image.Image]:
    classic = {"CartPole": _cart_pole, "Pendulum": _pendulum, "Acrobot": _acrobot}
    classic |= dict.fromkeys(("MountainCar", "MountainCarContinuous"), _mountain_car)
    if isinstance(task, GridWorld):
        layout = parse(task.layout)

        def paint(obs: np.ndarray) -> Image.Image:
            colours = [COLOURS.get(letter, "#f4f4f4") for letter in layout.cells]
            colours[int(layout.grid.index(obs))] = BLUE
            rgb = np.array([list(bytes.fromhex(colour[1:])) for colour in colours])
            return _cells(rgb.reshape(layout.grid.rows, layout.grid.columns, 3))

        return paint
    if (family := task.name.split("-")[0]) in classic:
        return classic[family]
    if is_image(getattr(task.observation_space, "shape", ())):
        return _channels
    raise InputError(
        f"{task.name} cannot be drawn. Gridworlds, classic control and image tasks can."
    )


def _check_replaceable(path: Path) -> None:
    """A picture may replace a picture, and nothing else."""
    if path.suffix.lower() == ".gif" or not path.is_file() or not path.stat().st_size:
        return
    try:
        Image.open(path).close()
    except UnidentifiedImageError:
        raise InputError(f"{path} exists and is not a picture. Choose another file.") from None


def _save(frames: list[Image.Image], path: str | os.PathLike[str], pause: int) -> None:
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=pause, loop=0)


def render(policy: Policy, task: Any, path: str | os.PathLike[str], seed: int = 0) -> float:
    """Write one deterministic episode as a GIF of up to 1,000 frames.

    Args:
        policy: A `Policy`, such as `result.policy()` returns.
        task: Anything that `make` takes.
        path: The GIF file to write.
        seed: Decides the episode.

    Returns:
        The episode's return.
    """
    if isinstance(path, str | os.PathLike):
        _check_replaceable(path := local_path(path))
    check_type("policy", policy, Policy, "an rl.Policy, such as result.policy() returns")
    task = make(task)
    inner = unwrapped(task)
    if isinstance(inner, LibraryTask):
        pictures, pause, score = filmed(policy, task, jax.random.key(seed), MOST_FRAMES)
        _save(list(map(_cells, pictures)), path, pause)
        return score
    paint = _painter(inner)
    played = collect(
        task, policy, jax.random.key(seed), episodes=1, deterministic=True, record=True
    )
    length = min(int(played.totals["episode_length"][0]), MOST_FRAMES - 1)
    seen = np.concatenate([played.steps.obs[:1, 0], played.steps.next_obs[:length, 0]])
    while isinstance(task, Wrapper):
        if isinstance(task, StackObservations):
            seen = seen[..., -seen.shape[-1] // task.frames :]
        task = task.task
    pause = 300 if isinstance(inner, GridWorld) else 100 if paint is _channels else 30
    _save(list(map(paint, seen)), path, pause)
    return float(played.totals["episode_return"][0])
