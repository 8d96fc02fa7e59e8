"""A table as Markdown and as LaTeX. The names in it are text there, whatever they hold."""

import html
import re
from collections.abc import Callable

Rows = list[list[str]]  # The first row and the first column hold names, and the rest numbers.

_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # After a row's end, these would be its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


def markdown(rows: Rows, note: str) -> str:
    def text(cell: str) -> str:
        # The colon, the at sign and the dot after www would make links.
        marked = re.sub(r"[\\`*_\[\]|~$!#:@]|(?<=www)\.", r"\\\g<0>", cell)
        return html.escape(marked, quote=False)

    lines = [" | ".join(row) for row in _with_names_as(text, rows)]
    lines.insert(1, " | ".join(["---", *["---:"] * (len(rows[0]) - 1)]))
    return "".join(f"| {line} |\n" for line in lines) + f"\n{note}\n"


def latex(rows: Rows, note: str) -> str:
    """The last row stands apart. It needs the booktabs package."""

    def text(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", cell.translate(str.maketrans(_LATEX)))

    header, *body, last = (" & ".join(row) + r" \\" for row in _with_names_as(text, rows))
    lines = [
        f"% {note}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\midrule", last, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _with_names_as(text: Callable[[str], str], rows: Rows) -> Rows:
    def name(cell: str) -> str:
        return text(" ".join(cell.split()))

    return [[*map(name, rows[0])], *([name(first), *rest] for first, *rest in rows[1:])]
