"""Timing a call, and keeping measurements out of each other's process."""

import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


class Timing(NamedTuple):
    seconds: float
    """The best of the warm calls: as many as begin within three seconds, up to twenty."""
    first_call: float
    peak_megabytes: float
    result: np.ndarray


def timed(call: Callable[[], Any], device: str) -> Timing:
    times: list[float] = []
    while len(times) <= 20 and sum(times[1:]) < 3:
        start = time.perf_counter()
        result = call()
        # Bringing the result to the host waits for the device.
        result = np.asarray(result.cpu() if isinstance(result, torch.Tensor) else result)
        times.append(time.perf_counter() - start)
    return Timing(min(times[1:]), times[0], _peak_on(device), result)


def best_times(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that a busy spell on the machine slows them alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(map(sum, rounds)) < 2:
        rounds.append([])
        for job in jobs:
            start = time.perf_counter()
            job()
            rounds[-1].append(time.perf_counter() - start)
    return [min(times) for times in zip(*rounds, strict=True)]


def in_own_process(function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def caches_in(folder: str) -> dict[str, str]:
    """The environment in which all that is compiled is kept in a folder."""
    return {"CNF_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}


def peak_megabytes() -> float:
    """The most memory that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _peak_on(device: str) -> float:
    if device == "cpu":
        return peak_megabytes()
    if jax := sys.modules.get("jax"):
        return jax.devices(device)[0].memory_stats()["peak_bytes_in_use"] / 2**20
    return torch.cuda.max_memory_allocated() / 2**20


def require_agreement(found: np.ndarray, expected: np.ndarray, what: str) -> None:
    if not np.linalg.norm(found - expected) <= 2e-3 * np.linalg.norm(expected):
        raise SystemExit(f"The results disagree: {what}.")
