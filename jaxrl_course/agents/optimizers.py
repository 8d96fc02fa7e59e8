"""What an agent's `optimizer` setting may be, and the Optax transformation that it stands for."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import optax

from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import unknown
from jaxrl_course.core.types import Scalar, Tree

Given = str | Callable | optax.GradientTransformation | None

# A finished transformation holds its own step size and clipping, so these do nothing beside it.
REPLACED_SETTINGS = (
    *("learning_rate", "anneal_learning_rate", "weight_decay"),
    *("max_grad_norm", "clip_separately"),
)


@functools.cache
def optax_optimizers() -> dict[str, Callable[..., Any]]:
    """Optax's own functions of a learning rate, by name."""
    functions = inspect.getmembers(optax, inspect.isfunction)
    return {
        name: function
        for name, function in functions
        if list(inspect.signature(function).parameters)[:1] == ["learning_rate"]
        and name in optax.__all__
        and not name.startswith("scale_by")
    }


def _is_transformation(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "init") and hasattr(value, "update")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimiser as a user gave it: a name, a function of the learning rate, or finished."""

    given: Any

    @staticmethod
    def of(agent: Any) -> "Optimizer":
        """An agent's setting. `given` is None for the default, and if it has no such setting."""
        return Optimizer(agent.optimizer if "optimizer" in agent.fields() else None)

    def check(self) -> None:
        if self.given is None:
            return
        if isinstance(self.given, str) and self.given not in optax_optimizers():
            raise unknown("optimizer", self.given, optax_optimizers())
        if not (isinstance(self.given, str) or callable(self.given) or self.finished):
            raise InputError(
                "optimizer must be an Optax transformation, a function of the learning rate such "
                f"as optax.adamw, or the name of one, got {self.given!r}."
            )

    @property
    def finished(self) -> bool:
        return _is_transformation(self.given)

    @property
    def by_name(self) -> tuple[str, dict[str, Any]] | None:
        """The name and plain keywords of one of Optax's functions; None for the user's own."""
        if isinstance(self.given, str):
            return self.given, {}
        function, keywords = self.given, {}
        if isinstance(function, functools.partial) and not function.args:
            function, keywords = function.func, function.keywords
        plain = all(isinstance(x, int | float | str | None) for x in keywords.values())
        names = [name for name, known in optax_optimizers().items() if known is function]
        return (names[0], keywords) if names and plain else None

    def transformation(self, learning_rate: Scalar) -> optax.GradientTransformationExtraArgs:
        made = optax_optimizers()[self.given] if isinstance(self.given, str) else self.given
        if not self.finished:
            try:
                made = made(learning_rate)  # pyright: ignore[reportCallIssue]
            except TypeError as error:
                raise InputError(f"optimizer failed on a traced learning rate: {error}") from error
        if not _is_transformation(made):
            raise InputError(f"optimizer must return an Optax transformation, got {made!r}.")
        if isinstance(made, optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(made.init, made.update)  # pyright: ignore[reportArgumentType]
        return optax.with_extra_args_support(made)  # pyright: ignore[reportArgumentType]


class NotPassedIn:
    """Stands for a user's optimiser in a loaded folder. Its runs can act, but not train."""

    ADVICE = (
        "This was trained with your own optimizer, and a folder stores no code. Pass it in again, "
        "in Python: rl.resume(directory, optimizer=...)."
    )

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description

    def __repr__(self) -> str:
        return "<your own optimizer>"

    def init(self, params: Tree) -> None:
        return None

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(self.ADVICE)
