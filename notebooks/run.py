"""Run notebooks with their solutions, and save what they show. The exercises stay blank.

python notebooks/run.py [WORD ...]     # those with one of these words in their names
"""

import ast
import copy
import os
import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).resolve().parent
NOTEBOOKS = sorted(HERE.glob("*.ipynb"))


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def solutions(path):
    """The source of each function that solves one of this notebook's exercises, by name."""
    source = (HERE / "solutions" / path.name).with_suffix(".py").read_text()
    functions = [x for x in ast.parse(source).body if isinstance(x, ast.FunctionDef)]
    return {x.name: ast.get_source_segment(source, x) for x in functions}


def solved(path):
    """The notebook after it has run in an empty folder, with the solutions in its blanks."""
    notebook, answers = nbformat.read(path, 4), solutions(path)
    for cell in tagged(notebook, "exercise"):
        cell.source = answers[ast.parse(cell.source).body[0].name]
    os.environ["MENAGERIE"] = str(HERE.parent / "build" / "menagerie")  # the robots' models
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=900, record_timing=False)
    for cell in tagged(notebook, "mark"):
        verdict = cell.outputs[-1].data["text/plain"]
        assert verdict == "'Right.'", f"{cell.source}: {verdict}"
    return notebook


def with_outputs(blank, ran):
    """No progress bars and no verdicts, and each table only once, as text."""
    notebook = copy.deepcopy(blank)
    for cell, source in zip(notebook.cells, ran.cells, strict=True):
        if cell.cell_type == "code" and not cell.metadata.get("tags"):
            cell.outputs = [x for x in source.outputs if x.get("name") != "stderr"]
            for output in cell.outputs:
                output.get("data", {}).pop("text/html", None)
                if "execution_count" in output:
                    output.execution_count = None
    return notebook


if __name__ == "__main__":
    for path in NOTEBOOKS:
        if any(word in path.name for word in sys.argv[1:] or [""]):
            began = time.perf_counter()
            ran = solved(path)
            nbformat.write(with_outputs(nbformat.read(path, 4), ran), path)
            print(f"{path.name}: {time.perf_counter() - began:.0f} s", flush=True)
