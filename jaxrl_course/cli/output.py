"""What the commands print and draw."""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_course.cli.arguments import Arguments


def save_plot(path: Path | None, draw: Callable[[], Any]) -> None:
    if path is not None:
        import matplotlib

        matplotlib.use("agg")
        path.parent.mkdir(parents=True, exist_ok=True)
        draw().savefig(path, dpi=110)
        print(f"Saved {path}", file=sys.stderr)


def _plain(value: Any) -> Any:
    if hasattr(value, "columns"):
        value = value.to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: Any) -> str:
    import pandas as pd

    def number(x: float) -> str:
        return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}"

    return pd.DataFrame(rows).to_string(index=False, float_format=number, na_rep="-")


def as_json(data: dict[str, Any], indent: int | None = None) -> str:
    """A number that is not finite is null."""
    return json.dumps(_plain(data), indent=indent)


def show(args: Arguments, data: dict[str, Any], text: Callable[[], str]) -> None:
    """Print `data` as JSON, or else the text."""
    print(as_json(data) if args.json else text())
