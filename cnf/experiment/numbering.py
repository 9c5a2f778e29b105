"""Folders that share a name: toy, toy-2, toy-3 and so on."""

import itertools
from pathlib import Path


def numbered_folders(first: Path) -> list[Path]:
    """Return those of first, first-2, first-3, ... that there are, in that order."""
    numbered = {1: first} if first.is_dir() else {}
    for path in first.parent.glob("*-*"):
        name, _, number = path.name.rpartition("-")
        if name == first.name and number.isdecimal() and path.is_dir():
            numbered[int(number)] = path
    return [numbered[number] for number in sorted(numbered)]


def fresh_folder(wanted: Path) -> Path:
    """Create `wanted`, or else the first of wanted-2, wanted-3, ... that nobody has."""
    wanted = wanted.resolve() if wanted.name in ("", "..") else wanted
    wanted.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = wanted, itertools.count(2)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")
