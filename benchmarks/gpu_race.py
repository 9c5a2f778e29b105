"""The race at a GPU's scale: 65,536 points, or as many as each peer can hold.

    python -m benchmarks.gpu_race [--device cuda] [--points 65536] [--seconds 240]

The peers go first, one process each. The toolkit is then timed at every batch that they held. A
runner that fails, or uses up its share of the time, leaves those rows empty.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterable
from importlib.util import find_spec
from multiprocessing import TimeoutError as OutOfTime
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks import race
from benchmarks.cases import CASES
from benchmarks.report import markdown
from benchmarks.speed import PAGE, with_part
from benchmarks.timing import Timing, require_agreement

# Two hidden layers first: the Triton kernel is made for those.
ROWS = [(case, job) for case in ("medium", "wide", "small", "deep") for job in race.JOBS]
_NEEDS = {"jax-jvp": "jax", "jax-folx": "folx", "torchdiffeq": "torchdiffeq"}
_TITLES = "JAX, jvp | JAX, folx | torchdiffeq"

Entry = tuple[str, str, int]
"""A case, a job and a number of points."""


def largest_held(runner: str, entry: Entry, device: str) -> tuple[int, Timing]:
    """Time a job at its number of points, or at a quarter as many until they fit the memory."""
    case, job, points = entry
    while True:
        try:
            return points, race.measure(runner, CASES[case]._replace(batch=points), job, device)
        except RuntimeError as error:
            if points == 1 or not _is_out_of_memory(error):
                raise
        points = max(points // 4, 1)
        torch.cuda.empty_cache()


def run(runner: str, entries: Iterable[Entry], device: str, seconds: float) -> dict[Entry, Timing]:
    """Time the entries in one new process, as far as it gets in this time."""
    found, deadline = {}, time.monotonic() + seconds
    with get_context("spawn").Pool(1) as pool:
        for entry in entries:
            pending = pool.apply_async(largest_held, (runner, entry, device))
            try:
                points, timing = pending.get(max(deadline - time.monotonic(), 0))
            except OutOfTime:
                break
            except Exception as error:
                print(f"{runner} failed on {entry}: {error}", file=sys.stderr)
                continue
            found[*entry[:2], points] = timing
            print(runner, *entry[:2], points, f"{timing.seconds * 1e3:.2f} ms", file=sys.stderr)
    return found


def table(device: str, points: int, seconds: float) -> tuple[str, bool]:
    """Run the race within about this time. Return its table, and whether the toolkit finished."""
    peers = [peer for peer, package in _NEEDS.items() if find_spec(package)]
    theirs: dict[str, dict[Entry, Timing]] = {peer: {} for peer in _NEEDS}
    deadline = time.monotonic() + seconds
    for index, peer in enumerate(peers):
        share = (deadline - time.monotonic()) / (len(peers) - index + 1)
        entries = [(*row, points) for row in ROWS if (*row, peer) != race.TOO_HEAVY]
        theirs[peer] = run(peer, entries, device, share)
    held = {entry for own in theirs.values() for entry in own} | {(*row, points) for row in ROWS}
    in_order = sorted(held, key=lambda entry: (ROWS.index(entry[:2]), entry[2]))
    ours = run("toolkit", in_order, device, deadline - time.monotonic())
    rows = [_row(row, points, ours, theirs) for row in ROWS]
    header = f"Case | Job | Toolkit, ms | {_TITLES} | Speed-up"
    return markdown(header, rows), {*ROWS} == {entry[:2] for entry in ours}


def _row(
    row: tuple[str, str], points: int, ours: dict[Entry, Timing], theirs: dict[str, dict]
) -> list[str]:
    """Return a row's cells. The speed-up is the least over the peers, each at its own batch."""
    gains = {}
    for peer, own in theirs.items():
        for entry in (entry for entry in own if entry[:2] == row and entry in ours):
            require_agreement(own[entry].result, ours[entry].result, f"{peer}, {entry}")
            gains[peer] = own[entry].seconds / ours[entry].seconds
    cells = [_cell(row, points, own) for own in (ours, *theirs.values())]
    if not gains:
        return [*row, *cells, "not known"]
    # A peer that was not timed might be the fastest.
    whole = all(peer in gains or (*row, peer) == race.TOO_HEAVY for peer in theirs)
    return [*row, *cells, ("**{:.1f}**" if whole else "at most {:.1f}").format(min(gains.values()))]


def _cell(row: tuple[str, str], points: int, timings: dict[Entry, Timing]) -> str:
    if not (held := [entry for entry in timings if entry[:2] == row]):
        return "not run"
    entry = max(held)
    return f"{timings[entry].seconds * 1e3:,.1f}" + f" at {entry[2]:,}" * (entry[2] != points)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def warm(device: str, points: int) -> None:
    """Compile the toolkit's kernels side by side, into the caches on disk."""
    with get_context("spawn").Pool(min(len(ROWS), os.cpu_count() or 1)) as pool:
        pool.starmap(largest_held, [("toolkit", (*row, points), device) for row in ROWS])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--points", default=2**16, type=int)
    parser.add_argument("--seconds", default=240, type=float)
    parser.add_argument("--page", default=PAGE, type=Path, help="where the table is written")
    parser.add_argument("--warm", action="store_true", help="only compile the toolkit's kernels")
    options = parser.parse_args()
    if options.warm:
        warm(options.device, options.points)
        sys.exit()
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    text = f"On {machine} with torch {torch.__version__}, at {options.points:,} points:\n\n"
    rows, finished = table(options.device, options.points, options.seconds)
    print(text := text + rows)
    options.page.touch()
    options.page.write_text(with_part(options.page.read_text(), "race at a GPU's scale", text))
    sys.exit(0 if finished else "The toolkit did not finish every row.")
