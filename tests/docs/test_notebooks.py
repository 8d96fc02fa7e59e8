"""The notebooks: their exercises, their solutions and their saved pictures."""

import ast
import importlib.util
import runpy

import jax.numpy as jnp
import nbformat
import pytest
from helpers import ROOT

import jaxrl_course as rl
from jaxrl_course.catalog.exercises import CASES

runner = runpy.run_path(str(ROOT / "notebooks" / "run.py"))
NOTEBOOKS, tagged = runner["NOTEBOOKS"], runner["tagged"]


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=pytest.mark.slow if number else pytest.mark.trains, id=path.stem)
        for number, path in enumerate(NOTEBOOKS)
    ],
)
def test_it_runs_with_its_solutions(path, monkeypatch):
    if "robot" in path.name and not importlib.util.find_spec("mujoco_playground"):
        pytest.skip("The extra playground is not installed.")
    monkeypatch.delenv("MPLBACKEND")
    assert pictures(runner["solved"](path)) == pictures(nbformat.read(path, 4))


def pictures(notebook):
    outputs = [x for cell in notebook.cells for x in cell.get("outputs", ())]
    return sum(kind.startswith("image/") for x in outputs for kind in x.get("data", ()))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_exercise_is_blank_follows_an_equation_is_marked_and_is_used(path):
    notebook = nbformat.read(path, 4)
    answers = runpy.run_path(str((path.parent / "solutions" / path.name).with_suffix(".py")))
    assert tagged(notebook, "exercise") and pictures(notebook)
    for cell in tagged(notebook, "exercise"):
        at, (function,), blank = notebook.cells.index(cell), ast.parse(cell.source).body, {}
        before, marking, *later = notebook.cells[at - 1], *notebook.cells[at + 1 :]
        exec(cell.source, blank)
        assert rl.course.mark(blank[function.name]).startswith("Your turn")
        assert rl.course.mark(answers[function.name]) == "Right."
        assert "$$" in before.source
        assert (marking.source, marking.outputs) == (f"mark({function.name})", [])
        assert any(function.name in x.source for x in later if x.cell_type == "code")


def test_every_case_belongs_to_a_notebook():
    assert {name for path in NOTEBOOKS for name in runner["solutions"](path)} == CASES.keys()


def test_a_verdict_names_the_situation_and_no_number():
    def clipped_loss(ratio, advantage, clip_range):
        return -(jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage).mean()

    def advantages(reward, *_):
        return reward.sum()

    def refit(*_):
        pass

    verdicts = [rl.course.mark(x) for x in (clipped_loss, advantages, refit)]
    assert verdicts == [
        "Not yet: it is wrong when the policy has moved far the wrong way.",
        "Not yet: its result has the wrong shape when no episode ends.",
        "Not yet: it returns nothing.",
    ]
    with pytest.raises(ValueError, match="Unknown exercise 'pictures'"):
        rl.course.mark(pictures)
