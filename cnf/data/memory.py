"""Refusing at once what this machine, or the container in it, can never hold."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from cnf.errors import InputError


def require_memory(needed: float, what: str, remedy: str) -> None:
    limit = memory_limit()
    if limit is not None and needed > limit:
        raise InputError(
            f"{what} would need about {_gigabytes(needed)} of memory, and this process may use "
            f"{_gigabytes(limit)}; {remedy}."
        )


@cache
def memory_limit() -> int | None:
    """Return the least of the machine's memory and the limits set on this process, if known."""
    if sys.platform == "win32":
        return None
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *cgroup_limits(Path("/"))]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((limit for limit in limits if limit > 0), default=None)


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
