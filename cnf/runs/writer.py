"""Claiming a folder for a new run, and publishing the run without harm to what is there."""

import errno
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import filelock

from cnf.data.files import flush_folder, flush_to_disk
from cnf.errors import InputError, notify, option
from cnf.runs import log
from cnf.runs.checkpoints import Checkpoints
from cnf.runs.format import CHECKPOINTS, FILES, LOG, METRICS, is_run

LOCK = ".training.lock"
DEFAULT_PARENT = Path("runs")
# A training that is to replace a run keeps its checkpoints and its log here until it finishes.
_REPLACEMENT = "replacement"
_SCRATCH = re.compile(r"\.(partial|previous)-\w{8}")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class Destination:
    """A folder claimed before training, so that a bad `--out` is refused at once.

    Files are moved into the folder, rather than a folder into place, because it may be a mount
    point or the working folder, or hold files that the user has added to an earlier run.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        name: str,
        *,
        overwrite: bool,
        resume: bool = False,
    ) -> None:
        if out is None and overwrite:
            raise InputError(
                f"{option('overwrite', True)} needs to know which run to replace; "
                f"give {option('out')} as well."
            )
        if out is None and resume:
            out = _latest_training(DEFAULT_PARENT / name)
        self.folder = DEFAULT_PARENT / name if out is None else Path(out).expanduser()
        self._created = out is None or not self.folder.exists()
        try:
            if out is None:
                self.folder = _fresh_folder(self.folder)
            else:
                self._refuse_if_foreign()
                self.folder.mkdir(parents=True, exist_ok=True)
            os.rmdir(_scratch(self.folder, "partial"))
            self._lock = _lock_folder(self.folder)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder} ({error.strerror}); choose another {option('out')}."
            ) from None
        self._own = Checkpoints(self.folder / CHECKPOINTS)
        replacement = Checkpoints(self._own.folder / _REPLACEMENT)
        try:
            self._replacing = self._will_replace(bool(replacement.files()), overwrite, resume)
        except InputError:
            self._lock.release()
            raise
        self.checkpoints = replacement if self._replacing else self._own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self.checkpoints.folder.rmdir()  # only if nothing was saved
        unused = False
        with suppress(OSError):
            unused = self._created and {path.name for path in self.folder.iterdir()} <= {LOCK}
        self._lock.release()
        if unused:
            with suppress(OSError):
                (self.folder / LOCK).unlink(missing_ok=True)
                self.folder.rmdir()

    @property
    def holds_own_run(self) -> bool:
        """Whether the folder's run, if it has one, came from the checkpoints in use."""
        return is_run(self.folder) and not self._replacing

    @property
    def logs(self) -> Path:
        """The folder for the log and its events while training goes on."""
        return self.checkpoints.folder if self._replacing else self.folder

    def last_checkpoint(self) -> bytes | None:
        if self._replacing and is_run(self.folder) and self.checkpoints.files():
            notify(
                f"The training to resume will replace the run in {self.folder}; "
                f"to keep that run, stop now and delete {self.checkpoints.folder}."
            )
        return self.checkpoints.read()

    def show_log(self, content: bytes) -> None:
        """Write the log so far, for the user to read while training goes on."""
        scratch = self.checkpoints.folder / f".partial-{LOG}"
        try:
            scratch.write_bytes(content)
            if self.holds_own_run:  # which would not open with an empty log after a power cut
                flush_to_disk(scratch)
            scratch.replace(self.logs / LOG)
        finally:
            scratch.unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove the traces of a training that there is no use in resuming."""
        log.clear_events(self.logs)
        for path in (self.logs / LOG, *self.checkpoints.files()):
            path.unlink(missing_ok=True)

    def publish(self, write: Callable[[Path], None], *, finished: bool) -> Path:
        """Have `write` fill a scratch folder, then move its files in. Returns where they went.

        One that is not `finished` replaces only an unfinished stage of itself. Any other run is
        kept, and this one goes beside it.
        """
        folder = self.folder
        if not finished and (self._replacing or _status(folder) == "finished"):
            folder = _fresh_folder(self.folder)
            notify(f"The run in {self.folder} was left as it is; this one is in {folder}.")
        folder.mkdir(parents=True, exist_ok=True)
        staged = _scratch(folder, "partial")
        try:
            write(staged)
            for path in staged.iterdir():
                flush_to_disk(path)
            _swap_in(folder, staged)
        finally:
            shutil.rmtree(staged)
        if self._replacing and finished:
            self._take_over_checkpoints()
        return folder

    def _take_over_checkpoints(self) -> None:
        """Make the replacement's checkpoints the run's; the newest last, in case of a crash."""
        for path in self._own.files():
            path.unlink()
        (self.logs / LOG).unlink(missing_ok=True)
        log.move_events(self.logs, self.folder)
        for path in self.checkpoints.files():
            path.replace(self._own.folder / path.name)
        self._replacing = False

    def _will_replace(self, begun: bool, overwrite: bool, resume: bool) -> bool:
        """Say whether this training is to take the place of a run, or refuse what is there."""
        run, resumable = is_run(self.folder), bool(self._own.files())
        if resume and (begun or resumable):
            return begun
        if overwrite or not (run or resumable or begun):
            return run or begun
        ways = f"choose another {option('out')}, or pass {option('overwrite', True)}"
        if resume:
            raise InputError(
                f"{self.folder} holds a run but no checkpoint, so it cannot be resumed; {ways}."
            )
        held = "a run" if run else "an unfinished training"
        if resumable or begun:
            ways += f", or {option('resume', True)} to go on with it"
        raise InputError(f"{self.folder} already holds {held}; {ways}.")

    def _refuse_if_foreign(self) -> None:
        if self.folder.exists() and not (is_run(self.folder) or _is_ours_or_empty(self.folder)):
            raise InputError(
                f"{self.folder} exists and is not a run, so it is never overwritten; "
                f"give {option('out')} a new or empty folder."
            )


def _is_ours_or_empty(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    saved = folder / CHECKPOINTS
    if Checkpoints(saved).files() or Checkpoints(saved / _REPLACEMENT).files():
        return True
    # A training that was killed in its first save leaves that folder with a hidden file in it.
    entries = [*folder.iterdir(), *(saved.iterdir() if saved.is_dir() else [])]
    return all(path.name.startswith(".") or (path == saved and saved.is_dir()) for path in entries)


def _status(folder: Path) -> str | None:
    """Say how the training of the folder's run ended, if there is a run."""
    try:
        return json.loads((folder / METRICS).read_bytes())["status"] if is_run(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _latest_training(first: Path) -> Path | None:
    """Return the last of the numbered folders, but for those with an unfinished one's weights."""
    for folder in reversed(_numbered_folders(first)):
        if _status(folder) in (None, "finished") or (folder / CHECKPOINTS).is_dir():
            return folder
    return None


def _swap_in(folder: Path, staged: Path) -> None:
    """Replace a run's files by the staged ones, or on a failure put them all back.

    The manifest leaves first and arrives last, so two runs' files never pass for one.
    """
    previous = _scratch(folder, "previous")
    moves = [(folder / name, previous / name) for name in reversed(FILES)]
    moves = [move for move in moves if move[0].is_file()]
    moves += [(staged / name, folder / name) for name in FILES if (staged / name).exists()]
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
    flush_folder(folder)
    for leftover in folder.iterdir():  # this one's, and those of trainings that were killed
        if _SCRATCH.fullmatch(leftover.name) and leftover != staged:
            shutil.rmtree(leftover, ignore_errors=True)


def _scratch(folder: Path, purpose: str) -> Path:
    # From Python 3.12 on the path is absolute, and so would equal none of a relative folder's.
    return folder / Path(tempfile.mkdtemp(prefix=f".{purpose}-", dir=folder)).name


def _numbered_folders(first: Path) -> list[Path]:
    """Return those of first, first-2, first-3, ... that there are, in that order."""
    numbered = {1: first} if first.is_dir() else {}
    for path in first.parent.glob("*-*"):
        name, _, number = path.name.rpartition("-")
        if name == first.name and number.isdecimal() and path.is_dir():
            numbered[int(number)] = path
    return [numbered[number] for number in sorted(numbered)]


def _fresh_folder(wanted: Path) -> Path:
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


def _lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Lock a folder against a second training. The system frees the lock of a killed process."""
    path = folder / LOCK
    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        # Where the system has no locks, filelock may write a marker, which outlives its process.
        stale = f" If it was killed, delete {path}." if path.stat().st_size else ""
        raise InputError(
            f"Another training is using {folder}; wait for it to end, "
            f"or choose another {option('out')}.{stale}"
        ) from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        notify(f"The file system of {folder} has no locks; start no other training there.")
    return lock
