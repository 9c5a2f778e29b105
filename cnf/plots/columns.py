"""Naming the coordinates, and choosing those to show."""

from collections.abc import Sequence
from numbers import Integral

from cnf.errors import quoted, suggestion

Columns = str | int | Sequence[str | int]


def column_names(names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [f"x{index + 1}" for index in range(count)]
    listed = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(listed) != count:
        raise ValueError(f"names must have {count} entries, one a coordinate, got {len(listed)}.")
    return listed


def positions(columns: Columns, names: list[str]) -> list[int]:
    """Find columns that are given by name, or by position from 0."""
    chosen = [columns] if isinstance(columns, str | int) else list(columns)
    found = [_position(column, names) for column in chosen]
    if not found or len(set(found)) < len(found):
        raise ValueError(f"columns must be one or more different columns, got {quoted(columns)}.")
    return found


def _position(column: str | int, names: list[str]) -> int:
    if isinstance(column, Integral):
        if not 0 <= column < len(names):
            raise ValueError(f"There is no column {column}; they run from 0 to {len(names) - 1}.")
        return int(column)
    if column not in names:
        raise ValueError(f"There is no column {quoted(column)}; {suggestion(str(column), names)}")
    return names.index(str(column))
