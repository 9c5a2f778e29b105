"""Train systems of particles with the defaults, and hold them against their references.

python -m benchmarks.particles [--systems helium,dw4] [--seeds 1,2,3] [--jobs 2]
python -m benchmarks.particles --electrons 6,8,12,20

Every run is the whole `cnf train` command with an empty compile cache. The second form times one
step of the natural gradient.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

import cnf
from benchmarks.equations import CONFIGS, timed_training
from benchmarks.report import print_row, print_table
from benchmarks.timing import best_times
from cnf.config.loading import load_config
from cnf.config.objectives import ReverseKLConfig
from cnf.experiment.job import prepare
from cnf.objectives.distributed import SINGLE_PROCESS
from cnf.problems.particles import pair_distances
from cnf.training.schedule import Budget
from cnf.training.trainer import DescentTrainer


class System(NamedTuple):
    config: str
    reference: float
    overrides: tuple[str, ...] = ()


def electrons(up: int, down: int, dim: int = 2) -> tuple[str, ...]:
    return f"model.shape=[{up + down},{dim}]", f"model.base.up={up}", f"model.base.down={down}"


def trap(omega: float) -> str:
    return f"objective.potential.omega={omega}"


SYSTEMS = {
    "quantum_dot": System("quantum_dot", 20.15932),
    "helium": System("helium", -2.903724),
    "bosons": System("bosons", 17.206),
    "dw4": System("dw4", 32.890),
    "two_in_a_plane": System("quantum_dot", 3.0, electrons(1, 1)),
    "two_in_space": System("quantum_dot", 0.5, (*electrons(1, 1, 3), trap(0.1))),
    "six_at_0.28": System("quantum_dot", 7.60019, (trap(0.28),)),
    "twelve": System("quantum_dot", 65.7001, (*electrons(6, 6), "train.seconds=240")),
    "lithium": System(
        "helium", -7.47806, (*electrons(2, 1, 3), "objective.potential.nuclear_charges=3")
    ),
}


@torch.no_grad()
def shares_of_dw4(folder: Path) -> str:
    """Describe the shares of the states with two and four long pairs, 40.6% and 51.8% in truth."""
    flow = cnf.load(folder)
    flow.compiled = True
    x, log_prob = flow.rsample_and_log_prob(32_768, generator=torch.Generator().manual_seed(0))
    objective = load_config(CONFIGS / "dw4.yaml").objective
    assert isinstance(objective, ReverseKLConfig)
    target = objective.target.build_for((4, 2))
    weights, long = (target(x) - log_prob).softmax(0), (pair_distances(x) > 4).sum(1)
    weighted = " and ".join(f"{weights[long == count].sum():.1%}" for count in (2, 4))
    plain = " and ".join(f"{(long == count).double().mean():.1%}" for count in (2, 4))
    return f"shares {weighted}, unweighted {plain}"


def run(jobs: int, case: tuple[str, str]) -> None:
    (seed, name), system = case, SYSTEMS[case[1]]
    with tempfile.TemporaryDirectory() as scratch:
        out, overrides = Path(scratch, "run"), [*system.overrides, f"seed={seed}"]
        seconds = timed_training(CONFIGS / f"{system.config}.yaml", overrides, out, jobs)
        found = json.loads((out / "metrics.json").read_text())["solution"]
        key = "energy" if "energy" in found else "log_z"
        result = f"{found[key]:.5f} ± {found[f'{key}_standard_error'] or float('inf'):.5f}"
        if key == "log_z":
            effective = found["effective_sample_size"] / found["samples"]
            result += f", effective {effective:.0%}, {shares_of_dw4(out)}"
    print_row(name, seed, system.reference, result, found["converged"], f"{seconds:.0f}")


def time_of_a_step(count: int) -> float:
    """Return the least seconds of a few default steps for so many electrons in a plane."""
    overrides = electrons(count - count // 2, count // 2)
    config = load_config(CONFIGS / "quantum_dot.yaml", overrides)
    trainer = prepare(config, Budget(1, None), SINGLE_PROCESS, Path(), None).trainer
    assert isinstance(trainer, DescentTrainer)
    return best_times(partial(trainer.descent.step, 0.01, 0.0))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", default="quantum_dot,helium,bosons,dw4")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--electrons")
    options = parser.parse_args()
    if options.electrons:
        print_table("Electrons | Seconds a step")
        for count in map(int, options.electrons.split(",")):
            print_row(count, f"{time_of_a_step(count):.2f}")
        return
    print_table("System | Seed | Reference | Result | Converged | Seconds")
    cases = product(options.seeds.split(","), options.systems.split(","))
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(partial(run, options.jobs), cases))


if __name__ == "__main__":
    main()
