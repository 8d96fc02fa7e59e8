"""A table's columns as labels or numbers, with errors that name the row and the column."""

import dataclasses
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxrl_course.core.errors import InputError
from jaxrl_course.storage.sheets import marks

_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_MEANT_AS_NUMBER = r"\W{0,3}\d[\d.,'\s]*(e[-+]?\d+)?\S{0,3}"  # also $5 and 12 ms
_SUMMARY = re.compile(r"(grand_|sub_?)?totals?(\W.*|_\(.*)?|(sum|average|avg|mean|median):?")


def column_name(text: Any) -> str:
    """`Chosen Safety` and `chosen-safety` both become `chosen_safety`."""
    return re.sub(r"[\s_\-]+", "_", "" if pd.isna(text) else str(text).strip().lower())


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows under a header, indexed by their number in the file."""

    source: str
    cells: Any  # a DataFrame
    separator: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def fault(self, position: int, column: str, problem: str) -> InputError:
        row = self.cells.index[position]
        return InputError(f"{self.source}, row {row}, column {column}: {problem}.")

    def check(self, name: str, good: Bool[np.ndarray, "rows"], problem: str) -> None:
        """Name the first cell of a column that is not `good`."""
        for position in np.flatnonzero(~good)[:1]:
            raise self.fault(position, name, f"{self.cells[name].iloc[position]} {problem}")

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if (count := self.columns.count(name)) != 1:
                problem = "appears twice" if count else "is missing"
                raise InputError(f"{self.source}: the column {name} {problem}.")

    def labels(self, name: str) -> np.ndarray:
        self.require([name])
        for position in np.flatnonzero(self.cells[name].isna())[:1]:
            raise self.fault(position, name, "the cell is empty")
        return self.cells[name].astype(str).str.strip().to_numpy()

    def is_text(self, names: list[str]) -> bool:
        """Whether these columns hold words, as against numbers with a few slips."""
        self.require(names)
        cells = pd.concat([self.cells[name].dropna().head(1000).astype(str) for name in names])
        text: Any = cells.str.strip().str.lower()
        text = text[~text.isin(["", "-", "na", "n/a", "nan", "null"])]
        numbers = text.isin(_TRUTH) | text.str.fullmatch(_MEANT_AS_NUMBER)
        return bool(numbers.sum() < len(text) / 2)

    def numbers(
        self, names: list[str], truth: bool = False, optional: Any = False
    ) -> Float[np.ndarray, "rows columns"]:
        """Finite numbers; with `truth`, also true and false. An `optional` cell may be NaN."""
        self.require(names)
        values = np.full((len(self.cells), len(names)), np.nan)
        text = {}
        for column, name in enumerate(names):
            cells = self.cells[name].reset_index(drop=True)
            if cells.dtype.kind in ("iufb" if truth else "iuf"):
                values[:, column] = cells.to_numpy(float, na_value=np.nan)
                continue
            if cells.dtype == object:  # A workbook may hold numbers and text in one column.
                typed = cells.map(type).isin([int, float]).to_numpy()
                values[typed, column], cells = cells[typed], cells[~typed]
            text[column] = cells.astype("string").str.strip()
        if text:
            cells = pd.concat(text)
            columns, rows = (np.array(cells.index.get_level_values(level)) for level in (0, 1))
            cells = cells.str.lower().replace(_TRUTH) if truth else cells
            values[rows, columns], ambiguous = marks.parse(cells, columns, self.separator)
            for at in np.flatnonzero(ambiguous)[:1]:
                raise self.fault(int(rows[at]), names[columns[at]], _ambiguous(cells.iloc[at]))
        for position, column in np.argwhere(~(np.isfinite(values) | optional))[:1]:
            cell = self.cells[names[column]].iloc[position]
            empty = pd.isna(cell) is True or not str(cell).strip()
            problem = "the cell is empty" if empty else f"{str(cell)!r} is not a finite number"
            raise self.fault(position, names[column], problem)
        return values

    def refuse_labelled_totals(self) -> None:
        """Look for a word such as Total in the first row and the last few."""
        for row in dict.fromkeys([*self.cells.index[-5:], self.cells.index[0]]):
            for column, cell in enumerate(self.cells.loc[row]):
                named = isinstance(cell, str) and _SUMMARY.fullmatch(column_name(cell))
                if named and (self.cells.iloc[:, column] == cell).sum() == 1:
                    raise InputError(
                        f"{self.source}, row {row}: remove the summary row {cell.strip()!r}. "
                        "It looks like a row of totals."
                    )

    def check_totals(self, values: Float[np.ndarray, "rows columns"]) -> None:
        """Name a first or last row whose `values` are the sum or the mean of the others."""
        if len(values) < 3:
            return
        empty = self.cells.isna().to_numpy()
        for position in (-1, 0):
            own, total = values[position], values.sum(0) - values[position]
            message = f"{self.source}, row {self.cells.index[position]} looks like a row of totals"
            lacks_a_label = (empty[position] & (empty.sum(0) == 1)).any()
            summaries = (total, total / (len(values) - 1))
            if lacks_a_label and any(np.allclose(own, x, rtol=0.01) for x in summaries):
                raise InputError(f"{message}. Remove it, or fill its empty cells.")
            if len(values) > 3 and np.allclose(own, total) and (values != 0).sum(0).max() > 2:
                warnings.warn(f"{message}: it is the sum of the rest. It is counted.", stacklevel=3)


def _ambiguous(cell: str) -> str:
    return (
        f"the {'comma' if ',' in cell else 'point'} in {cell!r} is ambiguous; "
        "save the numbers with no thousands separator, in a comma-separated or xlsx file"
    )
