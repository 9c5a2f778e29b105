"""Keeping a second training out of a folder."""

import errno
from pathlib import Path

import filelock

from cnf.errors import InputError, notify

LOCK = ".training.lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """The system holds the lock, not the file, so it goes with a process that is killed."""
    path = folder / LOCK
    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        # Where the system has no locks, filelock may write a marker, which outlives its process.
        stale = f" If it was killed, delete {path}." if path.stat().st_size else ""
        raise InputError(
            f"Another training is using {folder}; wait for it to end, or choose another --out."
            + stale
        ) from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
            raise
        notify(f"The file system of {folder} has no locks; start no other training there.")
    return lock
