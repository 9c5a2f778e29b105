"""What a cell's text means: a number in either decimal convention, a missing value or a name."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np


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
    """Undo differences that a reader cannot see: padding, full-width forms and minus signs."""
    if not cell.isascii():
        # Compatibility folding would turn an exponent, as in 10², into a plain digit.
        cell = "".join(
            char if unicodedata.category(char) == "No" else unicodedata.normalize("NFKC", char)
            for char in cell
        )
        cell = unicodedata.normalize("NFC", cell).replace("\u2212", "-")
    return cell.strip()


def is_number(cell: str) -> bool:
    cell = tidy(cell)
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_missing(cell: str) -> bool:
    return tidy(cell).casefold() in _MISSING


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
    if decimal == "." and "_" not in "".join(cells):  # Python reads 1_2 as twelve
        try:
            return np.array(cells, dtype=np.float64)
        except ValueError:
            pass
    pattern, plain = _NUMBER[decimal], _TO_PLAIN[decimal]
    return np.array(
        [float(c.translate(plain)) if pattern.fullmatch(c) else np.nan for c in map(tidy, cells)]
    )


def as_spreadsheet_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    bare = tidy(cell)
    if bare.startswith(_FORMULA_STARTS) and not is_number(bare) and bare not in ("-", "-inf"):
        return "'" + cell
    return cell


def label(cell: str) -> str:
    """Return a column name or a category as it is compared, also after we have written it."""
    cell = " ".join(tidy(cell).split())
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_STARTS) else cell


def find_label(name: str, names: list[str]) -> list[int]:
    """Return where `name` is among `names`. Letter case counts only where it tells them apart."""
    name, labels = label(name), [label(other) for other in names]
    exact = [index for index, other in enumerate(labels) if other == name]
    return exact or [i for i, other in enumerate(labels) if other.casefold() == name.casefold()]
