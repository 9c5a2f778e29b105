"""The memory limit of this process, and the early refusal of work that exceeds it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from cnf.errors import InputError


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Raise an `InputError` with this remedy if `what` needs more bytes than the limit."""
    if needed > (limit := memory_limit()):
        raise InputError(
            f"{what} would need about {_gigabytes(needed)} of memory, and this process may use "
            f"{_gigabytes(limit)}; {remedy}."
        )


@cache
def memory_limit() -> int:
    """Return the least of the machine's memory and the limits set on this process."""
    limits = [psutil.virtual_memory().total, *cgroup_limits(Path("/"))]
    if sys.platform != "win32":
        from resource import RLIMIT_AS, RLIMIT_DATA, getrlimit

        limits += [getrlimit(RLIMIT_AS)[0], getrlimit(RLIMIT_DATA)[0]]
    return min(limit for limit in limits if limit > 0)


def cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's control groups, of either version, and their parents."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                yield int((root / "sys/fs/cgroup" / mount / folder / file).read_text())


def _gigabytes(count: float) -> str:
    return f"{min(count, 10**30) / 10**9:,.2f} GB"
