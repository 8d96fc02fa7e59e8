"""The public interface, listed with its signatures. `python tests/test_public.py` rewrites the list.

The lists of releases, `public-COMMIT.txt`, are never rewritten, and today's must accept each of them.
"""

import argparse
import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import jaxrl_course as rl
from jaxrl_course.catalog import registry
from jaxrl_course.cli.main import _parser
from jaxrl_course.core.pytree import Node, annotation
from jaxrl_course.policies.base import BasePolicy
from jaxrl_course.storage import migrations

LIST = Path(__file__).parent / "fixtures" / "public.txt"
# The members of other classes are their settings, and what they inherit from these.
WITH_METHODS = {
    "Agent": "steps_per_iteration init step policy check replace settings",
    "OnlineAgent": "build greedy stochastic start collect scaled descend observe "
    "bonus_for init_bonus update_bonus",
    "PPO": "loss",
    **dict.fromkeys(("DQN", "SAC"), "loss replay_batch"),
    "TD3": "replay_batch",
    "Task": "observation_space name reset step for_run restart replace settings "
    "compute_reward compute_terminated",
    "MultiAgentTask": "agents",
    "MPC": "model",
    "Heuristic": "scores",
    "Study": "summary",
    "GridWorld": "tables",
    "TableTask": "tables",
    "Clock": "progress",
    "Box": "low high",
    "language.LanguageModel": "tokenizer logits reply export",
    **dict.fromkeys(
        ("Policy", "Result", "Progress", "Dataset", "RewardModel", "stragglers.Timeline"), "*"
    ),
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
            for owner in (BasePolicy, cls)
            if issubclass(cls, owner)
            for k, x in vars(owner).items()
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


def parameters(text):
    """A signature's parameters by name: (position or None, default or None)."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    ordered = found.posonlyargs + found.args
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults
    places = [*range(len(ordered)), *[None] * len(found.kwonlyargs)]
    listed = {
        x.arg: (place, default and ast.unparse(default))
        for x, place, default in zip(
            ordered + found.kwonlyargs, places, defaults + found.kw_defaults, strict=True
        )
    }
    listed = {
        k + "/" * (k != "self" and k in [x.arg for x in found.posonlyargs]): x
        for k, x in listed.items()
    }
    stars = {"*": found.vararg, "**": found.kwarg}
    return listed | {star: (None, "empty") for star, x in stars.items() if x}


def accepts(new, old):
    """Whether every use of `old` still works. Both are what follows a name in the list."""
    if old.startswith(":"):  # an agent's settings, or a command's arguments
        return set(re.split("[ /]", old)) <= set(re.split("[ /]", new))
    if not (old and new):
        return old == new
    new, old = parameters(new), parameters(old)
    kept = all(
        name in new and place in (None, new[name][0]) and default in (None, new[name][1])
        for name, (place, default) in old.items()
    )
    return kept and all(new[name][1] for name in new.keys() - old.keys())


@pytest.mark.parametrize(
    "release", sorted(LIST.parent.glob("public-*.txt")), ids=lambda path: path.stem
)
def test_a_released_interface_is_still_accepted(release):
    today, released = (
        dict(re.fullmatch(r"([^(:]+)(.*)", line).groups() for line in lines)
        for lines in (listing(), release.read_text().splitlines())
    )
    for name in today.keys() & {f"rl.{x}" for x in rl.__all__}:  # CHANGELOG.md lists these.
        for setting, former in migrations._former_defaults(getattr(rl, name[3:])).items():
            today[name] = re.sub(rf"\b{setting}=[^,)]+", f"{setting}={former}", today[name])
    broken = [k for k, old in released.items() if k not in today or not accepts(today[k], old)]
    upgrade_steps = (LIST.parents[2] / "CHANGELOG.md").read_text()
    assert not [name for name in broken if f"`{name}` is gone" not in upgrade_steps]


def test_what_counts_as_a_break():
    old = "(a, b=1, *, c=2)"
    assert all(accepts(new, old) for new in ("(a, b=1, c=2)", "(a=0, b=1, *, d=3, c=2)"))
    broken = (
        "(b=1, a=0, c=2)",
        "(a, *, b=1, c=2)",
        "(a, b=1)",
        "(a, b=5, c=2)",
        "(a, /, b=1, c=2)",
    )
    assert not any(accepts(new, old) for new in (*broken, "(a, b=1, *, c=2, d)", ""))
    assert not accepts(": --out", ": --out --seeds")


def test_everything_public_has_a_docstring():
    assert not [
        name
        for name, found in everything()
        if not found.__doc__ or found.__doc__.startswith(f"{name}(")
    ]


def test_a_docstring_names_every_argument():
    unnamed = [
        (name, argument)
        for name, found in everything()
        if inspect.isfunction(found)
        for argument in inspect.signature(found).parameters
        if argument != "self" and not re.search(rf"`{argument}`|\b{argument}:", found.__doc__)
    ]
    assert not unnamed


def test_every_method_cites_its_paper_in_its_docstring_and_in_the_manual():
    manual = " ".join((LIST.parents[2] / "docs" / "references.md").read_text().split())
    for cls in {registry.agent_class(name) for name in registry.AGENTS}:
        if not issubclass(cls, rl.Heuristic):
            cited = re.search(r"References:\s+(.+? \(\d{4}\))", cls.__doc__)
            assert cited and cited[1] in manual, cls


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
