"""An agent's settings as flags, and NAME=VALUE pairs."""

import argparse
import json
from typing import Any

from jaxrl_course.cli.arguments import Arguments, start_jax
from jaxrl_course.core.errors import InputError

_PREFIX = "setting:"


def value(text: str) -> Any:
    """A number, true, false, none, a JSON list, sizes such as 64x64, or else the text itself."""
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    for convert in (int, float, json.loads, lambda text: [int(size) for size in text.split("x")]):
        try:
            return convert(text)
        except ValueError:
            continue
    return text


def pair(text: str) -> tuple[str, str]:
    name, equals, rest = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name.replace("-", "_"), rest


def pairs(text: str) -> dict[str, Any]:
    """NAME=VALUE pairs between commas, or none at all."""
    found = [pair(item.strip()) for item in text.split(",") if item.strip()]
    return {name: value_of(name, rest) for name, rest in found}


def value_of(name: str, text: str) -> Any:
    """`value`, where one size is a list of hidden layers."""
    return _sizes(value(text.strip())) if name == "hidden" else value(text.strip())


def _sizes(found: Any) -> list[Any]:
    return found if isinstance(found, list) else [found]


def add_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Give `parser` a flag for each setting of the agent that `arguments` name."""
    words = [word for word in arguments if not word.startswith("-")]
    if not words:
        return
    start_jax()
    from jaxrl_course.catalog import presets, registry
    from jaxrl_course.core.pytree import annotation

    name = next((word for word in words if word in registry.AGENTS), words[0])
    agent, group = presets.preset(name), parser.add_argument_group(f"settings of {name}")
    for key, field in agent.fields().items():
        kind, flag = annotation(field), key.replace("_", "-")
        options: dict[str, Any] = {"dest": _PREFIX + key, "default": argparse.SUPPRESS}
        if "Any" in kind:
            continue  # Objects, such as a network, can only be given in Python.
        text = f"{field.metadata.get('help', '')} Without a preset: {getattr(agent, key)}."
        extra = {"bool": {"nargs": "?", "const": True}, "tuple": {"nargs": "*"}}.get(
            kind.partition("[")[0], {}
        )
        group.add_argument(f"--{flag}", type=value, metavar="X", help=text, **options, **extra)
        if kind == "bool":
            group.add_argument(
                f"--no-{flag}", action="store_false", help=argparse.SUPPRESS, **options
            )


def agent_settings(args: Arguments) -> dict[str, Any]:
    given = {k.removeprefix(_PREFIX): x for k, x in vars(args).items() if k.startswith(_PREFIX)}
    if "hidden" in given:
        parts = [value(x.replace(",", "x")) if isinstance(x, str) else x for x in given["hidden"]]
        given["hidden"] = [size for part in parts for size in _sizes(part)]
    return given


def sweep(args: Arguments) -> dict[str, list[Any]] | list[dict[str, Any]]:
    if args.variant and args.sweep:
        raise InputError("Give --sweep for a grid of settings or --variant for a list, not both.")
    lists: dict[str, list[Any]] = {}
    for name, text in args.sweep:
        lists.setdefault(name, []).extend(value_of(name, item) for item in text.split(","))
    return args.variant or lists
