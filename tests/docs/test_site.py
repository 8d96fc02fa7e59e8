"""`make docs`, on a copy of the pages."""

import shutil
import subprocess
import sys

from helpers import ROOT
from test_public import public


def build(root):
    command = [sys.executable, "-m", "mkdocs", "build"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_it_has_every_name_and_notebook_and_refuses_a_broken_link(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for path in ROOT.iterdir():
        if path.name not in ("docs", "build"):
            (tmp_path / path.name).symlink_to(path)
    done, site = build(tmp_path), tmp_path / "build" / "site"
    assert done.returncode == 0, done.stderr
    for name, _ in public():
        assert f"rl.{name}" in (site / "reference" / "python" / f"{name}.html").read_text()
    assert "Passes over each rollout." in (site / "reference/python/PPO.html").read_text()
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        page = (site / "notebooks" / f"{notebook.name}.html").read_text()
        assert "<math" in page and "<img" in page and "$$" not in page

    broken = ["nowhere.md", "agents.md#nowhere", "../examples/nothing.py"]
    (tmp_path / "docs" / "new.md").write_text(" ".join(f"[a link]({x})" for x in broken))
    done = build(tmp_path)
    assert done.returncode != 0
    assert all(link in done.stderr for link in broken)
