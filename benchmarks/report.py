"""Markdown tables of results, whole or a row at a time. A header has its names between bars."""

from collections.abc import Iterable


def markdown(header: str, rows: Iterable[Iterable[object]]) -> str:
    names = header.split(" | ")
    return "\n".join(map(_line, [names, ["---"] * len(names), *rows]))


def print_table(header: str, rows: Iterable[Iterable[object]] = ()) -> None:
    print("\n" + markdown(header, rows), flush=True)


def print_row(*cells: object) -> None:
    print(_line(cells), flush=True)


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
