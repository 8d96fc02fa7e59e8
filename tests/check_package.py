"""Install the wheel, and the checkout by its git URL, into new environments; then use them.

Run by `make package-check`. No constraints file is used, so this is what a user would get today.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def check(python, source, folder):
    def call(*command):
        environment = (
            os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
            if "jaxrl" in command[0].name
            else None
        )
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    def jaxrl(line):
        return json.loads(call(folder / "bin" / "jaxrl", *line.split(), "--json"))

    subprocess.check_call([python, "-m", "venv", folder])
    call(folder / "bin" / "pip", "install", "--quiet", "--no-compile", source)
    returns = jaxrl("train ppo CartPole-v1 --seeds 64")["returns"]
    assert sum(x >= 475 for x in returns) >= 58, returns
    assert (
        jaxrl("bench straggler --durations 1 1 2 8 --workers 4")["barrier"]["utilization"] == 0.375
    )
    assert jaxrl("reward-model --sample")["held_out_accuracy"] > 0.75
    assert list(folder.glob("lib/*/site-packages/jaxrl_course/py.typed"))
    print(
        f"ok: {Path(python).name}, from {'git' if source.startswith('git') else 'the wheel'}",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as built:
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", built, ROOT],
            check=True,
            capture_output=True,
        )
        (wheel,) = Path(built).glob("*.whl")
        for python in sys.argv[1:]:
            for source in (str(wheel), f"git+{ROOT.as_uri()}"):
                with tempfile.TemporaryDirectory() as folder:
                    check(python, source, Path(folder))
