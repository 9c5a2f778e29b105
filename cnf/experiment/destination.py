"""Where a new run goes, and putting it there without harm to what is there already."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from cnf.data.files import flush_to_disk
from cnf.errors import InputError, notify
from cnf.experiment.folder import FILES, is_run

DEFAULT_PARENT = Path("runs")


class Destination:
    """A folder claimed before training, so that a bad `--out` is refused at once.

    Files are moved into the folder, rather than a folder into place, because it may be a mount
    point or the working folder, or hold files that the user has added to an earlier run.
    """

    def __init__(self, out: str | os.PathLike[str] | None, name: str, *, overwrite: bool) -> None:
        if out is None and overwrite:
            raise InputError("--overwrite needs to know which run to replace; give --out as well.")
        self._overwrite = overwrite
        self.folder = DEFAULT_PARENT / name if out is None else Path(out).expanduser()
        self._created = out is None or not self.folder.exists()
        try:
            if out is None:
                self.folder = _fresh_folder(self.folder)
            else:
                self._refuse_if_taken()
                self.folder.mkdir(parents=True, exist_ok=True)
            os.rmdir(self._scratch("partial"))
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder} ({error.strerror}); choose another --out."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._created:
            with suppress(OSError):
                self.folder.rmdir()  # only if nothing was saved

    def publish(self, write: Callable[[Path], None], *, finished: bool) -> Path:
        """Have `write` fill a scratch folder, then move its files in. Returns where they went.

        Only a `finished` run may replace another; otherwise both are kept, side by side.
        """
        if is_run(self.folder) and not (self._overwrite and finished):
            taken, self.folder = self.folder, _fresh_folder(_with_a_name(self.folder))
            notify(f"The run in {taken} was left as it is; this one is in {self.folder}.")
        self.folder.mkdir(parents=True, exist_ok=True)
        staged = self._scratch("partial")
        try:
            write(staged)
            for path in staged.iterdir():
                flush_to_disk(path)
            self._swap_in(staged)
        finally:
            shutil.rmtree(staged)
        return self.folder

    def _swap_in(self, staged: Path) -> None:
        """The manifest leaves first and arrives last, so two runs' files never pass for one."""
        previous = self._scratch("previous")
        moves = [(self.folder / name, previous / name) for name in reversed(FILES)]
        moves = [move for move in moves if move[0].is_file()]
        moves += [(staged / name, self.folder / name) for name in FILES if (staged / name).exists()]
        done = []
        try:
            for source, target in moves:
                done.append((source, target))
                source.replace(target)
        except BaseException:
            for source, target in reversed(done):
                if not source.exists():
                    target.replace(source)
            previous.rmdir()
            raise
        shutil.rmtree(previous)

    def _refuse_if_taken(self) -> None:
        if is_run(self.folder):
            if not self._overwrite:
                raise InputError(
                    f"{self.folder} already holds a run; choose another --out, or pass --overwrite."
                )
        elif self.folder.exists() and (
            not self.folder.is_dir()
            or any(not entry.name.startswith(".") for entry in self.folder.iterdir())
        ):
            raise InputError(
                f"{self.folder} exists and is not a run, so it is never overwritten; "
                "give --out a new or empty folder."
            )

    def _scratch(self, purpose: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f".{purpose}-", dir=self.folder))


def _with_a_name(folder: Path) -> Path:
    return folder.resolve() if folder.name in ("", "..") else folder


def _fresh_folder(wanted: Path) -> Path:
    """Create `wanted`, or else the first of wanted-2, wanted-3, ... that nobody has."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = wanted, itertools.count(2)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")
