"""Time and peak memory of reading, `cnf evaluate` and `cnf derivatives`, as a table grows.

    python -m benchmarks.large_tables [--rows 100000,1000000] [--format csv]

Each figure is of a fresh process, with its start-up, which the table of 100 rows shows alone. The
table has an identifier and three columns of numbers. Reading ends with those as a float64 array.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import print_row, print_table

NAMES = ["a", "b", "c"]
CONFIG = """
data: {{path: 5000.{format}, drop: [id]}}
model: {{hidden: [16, 16], blocks: 1}}
train: {{steps: 200}}
"""
START_UP_ROWS = 100


def write(path: str, rows: str) -> None:
    import numpy as np

    from cnf.data.writing import write_table

    def parts() -> Iterator[list]:
        rng = np.random.default_rng(0)
        for start in range(0, int(rows), 10_000):
            ids = [f"row-{row}" for row in range(start, min(start + 10_000, int(rows)))]
            a, b, c = rng.normal(size=(3, len(ids)))
            yield [ids, a.round(6), (b + a**2 / 2).round(6), (c + np.sin(2 * a)).round(6)]

    write_table(Path(path), ["id"], NAMES, parts())


def read(path: str) -> None:
    from cnf.data.columns import Columns, ModelledColumn
    from cnf.data.reading import read_table

    columns = Columns(source=NAMES, modelled=[ModelledColumn(name=name) for name in NAMES])
    columns.points(read_table(path))


def own(function: str, *arguments: object) -> list[str]:
    """A child inherits its parent's peak, so all that is heavy is done in one."""
    call = f"import sys, benchmarks.large_tables as b; b.{function}(*sys.argv[1:])"
    return ["-c", call, *map(str, arguments)]


def command(*arguments: object) -> list[str]:
    return ["-m", "cnf", *map(str, arguments)]


def measure(arguments: list[str]) -> tuple[float, float]:
    """Return the seconds and the peak resident megabytes of a Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="100000,1000000")
    parser.add_argument("--format", default="csv", choices=["csv", "parquet"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config, run, out = folder / "config.yaml", folder / "run", folder / f"out.{options.format}"
        config.write_text(CONFIG.format(format=options.format))
        measure(own("write", folder / f"5000.{options.format}", 5000))
        measure(command("train", config, "--out", run))
        print_table("Rows | File | Reading | `cnf evaluate` | `cnf derivatives`")
        for index, rows in enumerate([START_UP_ROWS, *map(int, options.rows.split(","))]):
            table = folder / f"table-{index}.{options.format}"
            measure(own("write", table, rows))
            jobs = [
                own("read", table),
                command("evaluate", run, table),
                command("derivatives", run, table, "--out", out, "--overwrite"),
            ]
            for job in jobs[1:]:  # fills the cache of kernels
                measure(job)
            cells = [f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak in map(measure, jobs)]
            size = table.stat().st_size / 1e6
            print_row(f"{rows:,}", f"{size:.0f} MB", *cells)


if __name__ == "__main__":
    main()
