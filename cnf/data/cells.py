"""Parsing a cell's text as a number, a missing value or a name, and the formula guard."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pandas as pd


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+|\d+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eEdD][+-]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("dD", "ee", ", '\u2019"),
    ",": str.maketrans("dD,", "ee.", ". '\u2019"),
}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "."}
_FORMULA_STARTS = ("=", "+", "-", "@")


def tidy(cell: str) -> str:
    """Normalise what a reader cannot see: padding, full-width forms and minus signs."""
    if not cell.isascii():
        # Compatibility folding would turn an exponent, as in 10², into a plain digit.
        cell = "".join(
            char if unicodedata.category(char) == "No" else unicodedata.normalize("NFKC", char)
            for char in cell
        )
        cell = unicodedata.normalize("NFC", cell).replace("\u2212", "-")
    return cell.strip()


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    cell = tidy(cell)
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_accounting_negative(cell: str) -> bool:
    """Whether a number is written as (1.5) or 1.5-."""
    return cell.rstrip().endswith((")", "-")) and is_number(cell.strip("()- "))


def is_missing(cell: str) -> bool:
    return tidy(cell).casefold() in _MISSING


def lead_of_numbers(cells: list[str]) -> int:
    """Return how many more cells are numbers than are text. A missing value is neither."""
    if "_" not in "".join(cells):
        with suppress(ValueError):
            if np.isfinite(np.array([cell.replace(",", ".") for cell in cells], np.float64)).all():
                return len(cells)
    present = ((cell, count) for cell, count in Counter(cells).items() if not is_missing(cell))
    return sum(count if is_number(cell) else -count for cell, count in present)


def as_text(values: list[str] | pd.Series) -> list[str]:
    """Return a column as text, with an empty string for a null."""
    if isinstance(values, list):
        return values
    return ["" if gap else str(value) for value, gap in zip(values, pd.isna(values), strict=True)]


def pick(values: list[str] | pd.Series, rows: np.ndarray) -> list[str] | pd.Series:
    """Return a column's values at the given positions."""
    return [values[row] for row in rows] if isinstance(values, list) else values.iloc[rows]


def proven_decimals(cells: Iterable[str]) -> list[str]:
    """Return the decimal mark of each cell that is a number under one convention only."""
    marks = []
    for cell in map(tidy, cells):
        point, comma = _NUMBER["."].fullmatch(cell), _NUMBER[","].fullmatch(cell)
        if bool(point) != bool(comma):
            marks.append("." if point else ",")
    return marks


def first_ambiguous(cells: Iterable[str], mark: str) -> int | None:
    """Find a number, such as 1,234, whose `mark` may be a decimal or a thousands mark."""
    for row, cell in enumerate(cells):
        if mark in cell and all(pattern.fullmatch(tidy(cell)) for pattern in _NUMBER.values()):
            return row
    return None


def parse_numbers(cells: list[str], decimal: str) -> np.ndarray:
    """Return the cells in float64, with NaN for each that is not a number."""
    joined = "".join(cells)
    if "_" not in joined and (decimal == "." or "." not in joined):  # Python reads 1_2 as twelve
        pointed = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
        try:
            return np.array(pointed, dtype=np.float64)
        except ValueError:
            pass
    pattern, plain = _NUMBER[decimal], _TO_PLAIN[decimal]
    return np.array(
        [float(c.translate(plain)) if pattern.fullmatch(c) else np.nan for c in map(tidy, cells)]
    )


def is_formula(cell: str) -> bool:
    """Whether a spreadsheet would run this text as a formula."""
    bare = tidy(cell)
    return bare.startswith(_FORMULA_STARTS) and not is_number(bare) and bare not in ("-", "-inf")


def as_spreadsheet_text(cell: str) -> str:
    """Guard against formula injection, by an apostrophe and by removing carriage returns."""
    if "\r" in cell:
        cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return "'" + cell if is_formula(cell) else cell


@lru_cache(maxsize=2**14)
def label(cell: str) -> str:
    """Normalise a column name or a category for comparison, undoing the formula guard."""
    cell = " ".join(tidy(cell).split())
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_STARTS) else cell


def numbered_names(count: int) -> list[str]:
    """Return x1, x2 and so on, the names of columns or coordinates that were given none."""
    return [f"x{index + 1}" for index in range(count)]


def find_label(name: str, names: list[str]) -> list[int]:
    """Return where `name` is among `names`. Letter case counts only where it tells them apart."""
    name, labels = label(name), [label(other) for other in names]
    exact = [index for index, other in enumerate(labels) if other == name]
    return exact or [i for i, other in enumerate(labels) if other.casefold() == name.casefold()]
