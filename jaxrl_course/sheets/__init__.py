"""The one reader of users' tables: CSV and xlsx, as people really save them."""

import csv
import dataclasses
import io
import itertools
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxrl_course.errors import InputError

LIMITS_MIB = {"csv": 512, "xlsx": 32}
HEADER_WITHIN = 50  # rows
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def column_name(text: Any) -> str:
    """`Chosen Safety` and `chosen-safety` both become `chosen_safety`."""
    return re.sub(r"[\s_\-]+", "_", "" if pd.isna(text) else str(text).strip().lower())


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows under a header, without the empty ones, indexed by their number in the file."""

    source: str
    cells: pd.DataFrame
    semicolons: bool = False

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def fault(self, row: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.source}, row {row}, column {column}: {problem}.")

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if (count := self.columns.count(name)) != 1:
                problem = "appears twice" if count else "is missing"
                raise InputError(f"{self.source}: the column {name} {problem}.")

    def labels(self, name: str) -> np.ndarray:
        self.require([name])
        column: Any = self.cells[name]
        if column.isna().any():
            raise self.fault(column.isna().idxmax(), name, "the cell is empty")
        return column.astype(str).str.strip().to_numpy()

    def numbers(self, names: list[str], truth: bool = False) -> Float[np.ndarray, "rows columns"]:
        """Finite numbers, with a decimal point or comma; with `truth`, also true and false."""
        self.require(names)
        table: dict[str, Any] = {name: self.cells[name] for name in names}
        kinds = "iufb" if truth else "iuf"
        text = {
            k: x.astype("string").str.strip() for k, x in table.items() if x.dtype.kind not in kinds
        }
        self._check_commas(table, text)
        for name, column in text.items():
            column = column.str.lower().replace(_TRUTH) if truth else column
            column = column.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
            table[name] = pd.to_numeric(column, errors="coerce")
        values = np.stack([x.to_numpy(float, na_value=np.nan) for x in table.values()], 1)
        for position, column in np.argwhere(~np.isfinite(values))[:1]:
            row, cell = self.cells.index[position], self.cells[names[column]].iloc[position]
            empty = pd.isna(cell) or not str(cell).strip()
            problem = "the cell is empty" if empty else f"{str(cell)!r} is not a finite number"
            raise self.fault(row, names[column], problem)  # pyright: ignore[reportArgumentType]
        return values

    def _check_commas(self, table: dict[str, Any], text: dict[str, Any]) -> None:
        """A comma is read as the decimal mark only where it cannot be anything else."""
        commas = {k: x[x.str.contains(r"\d,\d", na=False)] for k, x in text.items()}
        commas = {name: found for name, found in commas.items() if len(found)}
        if not commas:
            return
        points = any(x.str.contains(r"\d\.\d", na=False).any() for x in text.values())
        points |= any((x.dropna() % 1 != 0).any() for k, x in table.items() if k not in text)
        grouped = all(x.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+").all() for x in commas.values())
        if points or (grouped and not self.semicolons):
            name, found = next(iter(commas.items()))
            advice = "use one decimal mark throughout, and no thousands separator"
            raise self.fault(
                found.index[0], name, f"the comma in {found.iloc[0]!r} is ambiguous; {advice}"
            )


def read_sheet(
    path: str | os.PathLike[str], wanted: Callable[[str], Any], needs: str, sheet: str | None = None
) -> Sheet:
    """The table whose header has the most `wanted` column names. `needs` describes them."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    kind = "xlsx" if path.suffix.lower() in (".xlsx", ".xlsm") else "csv"
    if (size := path.stat().st_size / 2**20) > LIMITS_MIB[kind]:
        raise InputError(
            f"{path} is {size:,.0f} MiB, and the limit for {kind} is {LIMITS_MIB[kind]} MiB."
        )
    if kind == "csv" and sheet is not None:
        raise InputError(f"sheet is for xlsx workbooks, and {path} is read as CSV.")

    def score(row: Iterable[Any]) -> int:
        return sum(bool(wanted(column_name(cell))) for cell in row)

    found = _read_workbook(path, score, sheet) if kind == "xlsx" else _read_csv(path, score)
    if found is None:
        raise InputError(f"{path} has no header with {needs} in its first {HEADER_WITHIN} rows.")
    cells = found.cells
    if not any(
        dtype.kind in "iufb" and cells.iloc[:, i].notna().all()
        for i, dtype in enumerate(cells.dtypes)
    ):
        cells = cells.replace(r"^\s*$", np.nan, regex=True).dropna(how="all").infer_objects()
    if cells.empty:
        raise InputError(f"{found.source} has no rows under its header.")
    last = next(cell for cell in cells.iloc[-1] if not pd.isna(cell))
    if re.fullmatch(r"(grand_)?(totals?|sum|average|mean):?", column_name(last)):
        raise InputError(f"{found.source}, row {cells.index[-1]}: remove the summary row {last!r}.")
    return dataclasses.replace(found, cells=cells)


def _named(cells: Any, header: Iterable[Any], first_row: int) -> pd.DataFrame:
    cells.columns = [column_name(name) for name in header]
    cells.index = pd.RangeIndex(first_row, first_row + len(cells))
    return cells


def _read_csv(path: Path, score: Callable[[Any], int]) -> Sheet | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as xlsx.") from error
    try:
        candidates = []
        for separator in ",;\t|":
            reader = csv.reader(
                io.StringIO(text[: 2**17]), delimiter=separator, skipinitialspace=True
            )
            for number, row in enumerate(itertools.islice(reader, HEADER_WITHIN), 1):
                candidates.append((score(row), len(row), number, reader.line_num, separator, row))
        best = max(candidates, key=lambda found: found[:2], default=None)
        if best is None or not best[0]:
            return None
        _, width, number, lines, separator, header = best
        body = "".join(text.split("\n", lines)[lines:])
        if width == 1 and re.search(r"\d,\d", body):  # One column: its commas separate nothing.
            separator = "\t"
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            cells = pd.read_csv(
                io.BytesIO(body.encode()),
                sep=separator,
                names=range(width + 1),
                index_col=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
    except (csv.Error, pd.errors.ParserError, pd.errors.ParserWarning) as error:
        reason = str(error).strip().rpartition("error: ")[2]
        raise InputError(
            f"{path} has a row that does not fit its header. Below it: {reason}"
        ) from error
    cells = _named(cells, [*header, ""], number + 1)
    if (spare := cells.iloc[:, -1].notna()).any():
        raise InputError(f"{path}, row {spare.idxmax()} has more cells than the header.")
    return Sheet(str(path), cells.iloc[:, :-1], separator == ";")


def _read_workbook(path: Path, score: Callable[[Any], int], sheet: str | None) -> Sheet | None:
    try:
        book = pd.ExcelFile(path, engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise InputError(f"{path} is not an xlsx workbook: {error}.") from error
    with book:
        every = [str(name) for name in book.sheet_names]
        names = [x for x in every if sheet is None or column_name(x) == column_name(sheet)]
        if not names:
            raise InputError(f"{path} has no sheet {sheet!r}. It has: {', '.join(every)}.")
        options: dict[str, Any] = {"header": None, "keep_default_na": False, "na_values": [""]}
        scores = {}
        for name in names:
            top: Any = pd.read_excel(book, name, nrows=HEADER_WITHIN, **options)
            scores[name] = [score(row) for row in top.to_numpy()] or [0]
        best = max(map(max, scores.values()))
        # A codebook names a column or two in a row; a second table names many.
        names = [name for name in names if max(scores[name]) >= min(best, max(3, best / 2))]
        if not best:
            return None
        if len(names) > 1:
            raise InputError(
                f"{path} has such columns in {', '.join(names)}. Choose one with --sheet."
            )
        rows: Any = pd.read_excel(book, names[0], **options)
    header = scores[names[0]].index(best)
    cells = _named(rows.iloc[header + 1 :].infer_objects(), rows.iloc[header], header + 2)
    return Sheet(f"{path}, sheet {names[0]}", cells)
