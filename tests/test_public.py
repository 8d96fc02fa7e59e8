"""The public interface, listed with its signatures. `python tests/test_public.py` rewrites the list.

A line may be added to the list, or gain an argument with a default. Any other change breaks users.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import jaxrl_course as rl
from jaxrl_course import registry
from jaxrl_course.cli.main import _parser
from jaxrl_course.node import Node, annotation

LIST = Path(__file__).parent / "fixtures" / "public.txt"
# The members of other classes are their settings, and what they inherit from these.
WITH_METHODS = {
    "Agent": "steps_per_iteration init step policy check replace settings",
    "OnlineAgent": "build greedy stochastic start collect scaled descend observe",
    "Task": "observation_space name reset step for_run restart replace settings",
    "Heuristic": "scores",
    "GridWorld": "tables",
    "TableTask": "tables",
    "Clock": "progress",
    "Box": "low high",
    **dict.fromkeys(("Policy", "Result", "Dataset", "RewardModel", "stragglers.Timeline"), "*"),
}


def public():
    for name in sorted(rl.__all__):
        found = getattr(rl, name)
        if inspect.ismodule(found):
            yield from ((f"{name}.{inner}", getattr(found, inner)) for inner in found.__all__)
            continue
        yield name, found


def members(name, cls):
    names = WITH_METHODS.get(name, "").split()
    if names == ["*"]:
        names = [
            k
            for k, x in vars(cls).items()
            if not k.startswith("_")
            and hasattr(x, "__get__")
            and k not in getattr(cls, "_fields", ())
        ]
    return [(f"{name}.{k}", getattr(cls, k)) for k in names]


def everything():
    return [pair for name, found in public() for pair in [(name, found), *members(name, found)]]


def signature(found):
    if not callable(found):
        return ""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(found).parameters.values()]
    return str(inspect.Signature(bare))


def flags(parser, name):
    yield f"{name}: " + " ".join(
        "/".join(a.option_strings) or a.dest
        for a in parser._actions[1:]
        if not isinstance(a, argparse._SubParsersAction)
    )
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from flags(inner, f"{name} {word}")


def listing():
    lines = [f"rl.{name}{signature(found)}" for name, found in everything()]
    lines += [
        f"task {name}{signature(registry.resolve(path))}" for name, path in registry.TASKS.items()
    ]
    lines += [f"agent {name}: {' '.join(rl.preset(name).settings())}" for name in registry.AGENTS]
    return [line.rstrip() for line in (*lines, *flags(_parser(), "jaxrl"))]


def test_the_interface_is_the_listed_one():
    assert listing() == LIST.read_text().splitlines()


def test_everything_public_has_a_docstring():
    assert not [
        name
        for name, found in everything()
        if not found.__doc__ or found.__doc__.startswith(f"{name}(")
    ]


def test_the_type_stub_has_the_same_names():
    stub = Path(rl.__file__).with_suffix(".pyi").read_text()
    assert set(re.findall(r" as (\w+)", stub)) == set(rl.__all__)


def test_a_setting_has_one_type_in_every_agent():
    kinds = {}
    for name in registry.AGENTS:
        cls = registry.agent_class(name)
        assert issubclass(cls, Node)
        for field in dataclasses.fields(cls):
            kinds.setdefault(field.name, set()).add(annotation(field).removesuffix(" | None"))
            assert field.metadata.get("help"), (name, field.name)
    assert not {name: found for name, found in kinds.items() if len(found) > 1}


if __name__ == "__main__":
    LIST.write_text("\n".join(listing()) + "\n")
