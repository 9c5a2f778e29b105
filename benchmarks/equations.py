"""Train each equation's config for several seeds, and hold the results against their targets.

python -m benchmarks.equations [--configs quartic,hooke] [--seeds 0,1,2] [--jobs 2]

Every run is the whole `cnf train` command with an empty compile cache. With `--jobs 2`, two run
side by side on one thread each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.report import print_row, print_table
from benchmarks.timing import caches_in

CONFIGS = Path(__file__).parents[1] / "configs"
MOST_SECONDS = 180

Figures = dict[str, Any]
Judge = Callable[[Figures], tuple[str, bool]]


def kl_under(limit: float, found: Figures) -> tuple[str, bool]:
    return f"KL {found['kl']:.1e} ± {found['kl_standard_error']:.0e}", found["kl"] < limit


def energy_within(limit: float, found: Figures) -> tuple[str, bool]:
    error, noise = found["energy_error"], found["energy_standard_error"]
    return f"energy {found['energy']:.6f} ± {noise:.0e}", abs(error) < limit and error > -3 * noise


def every_mode_found(found: Figures) -> tuple[str, bool]:
    error, least = found["log_z_error"], min(found["mode_shares"])
    return f"log Z off by {error:.0e}, least mode {least:.1%}", abs(error) < 0.02 and least > 0.1


JUDGES: dict[str, Judge] = {
    "double_well": partial(kl_under, 2e-4),
    "hooke": partial(energy_within, 1e-3),
    "ornstein_uhlenbeck": partial(kl_under, 5e-5),
    "ornstein_uhlenbeck_100": partial(kl_under, 2e-3),
    "quartic": partial(energy_within, 1e-4),
    "mixture_target": every_mode_found,
}


def timed_training(config: Path, overrides: list[str], out: Path, jobs: int) -> float:
    """Run the whole `cnf train` command as one of `jobs`, and return its seconds."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | caches_in(cache)
        if jobs > 1:
            environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, "-m", "cnf", "train", str(config), *overrides]
        start = time.perf_counter()
        subprocess.run(
            [*command, "--out", str(out), "--overwrite"],
            env=environment,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - start


def run(jobs: int, case: tuple[str, str]) -> bool:
    name, seed = case
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        seconds = timed_training(CONFIGS / f"{name}.yaml", [f"seed={seed}"], out, jobs)
        found = json.loads((out / "metrics.json").read_text())["solution"]
    result, met = JUDGES[name](found)
    met = met and seconds <= MOST_SECONDS
    print_row(name, seed, f"{seconds:.0f}", result, "met" if met else "missed")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", default=",".join(JUDGES))
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    cases = [
        (name, seed) for seed, name in product(options.seeds.split(","), options.configs.split(","))
    ]
    print_table("Config | Seed | Seconds | Result | Target")
    with ThreadPoolExecutor(options.jobs) as pool:
        if not all(list(pool.map(partial(run, options.jobs), cases))):
            raise SystemExit("Some targets were missed.")


if __name__ == "__main__":
    main()
