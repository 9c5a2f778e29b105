"""Finding out whether all processes of a job have asked for the same training.

A script under `torchrun` may also train in one process only, or a config of its own in each.
"""

import hashlib
import os
import time
from collections import Counter
from datetime import timedelta
from functools import cache

from torch import distributed

from cnf._torch_compat import default_store

SECONDS = 60.0

_calls: Counter[str] = Counter()


def all_answer(request: str) -> bool:
    """Wait for every process to make this request. All who make it get the same answer."""
    _calls[request] += 1
    name = f"{os.getenv('TORCHELASTIC_RESTART_COUNT')} {_calls[request]} {request}"
    roll = f"cnf/{hashlib.sha256(name.encode()).hexdigest()}"
    verdict, deadline = f"{roll}/verdict", time.monotonic() + SECONDS
    try:
        store, size = _store()
        complete = store.add(roll, 1) == size
        while not (complete or store.check([verdict])) and time.monotonic() < deadline:
            time.sleep(0.02)
        return store.compare_set(verdict, "", "all" if complete else "some") == b"all"
    except distributed.DistError:  # The process that would hold the store is not taking part.
        return False


def _store() -> tuple[distributed.Store, int]:
    if distributed.is_initialized():
        return default_store(), distributed.get_world_size()
    return _launchers_store()


@cache  # A process that holds the store must keep it open for the others.
def _launchers_store() -> tuple[distributed.Store, int]:
    store, _, size = next(distributed.rendezvous("env://", timeout=timedelta(seconds=SECONDS)))
    return store, size
