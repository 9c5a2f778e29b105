"""Test log-likelihood with the defaults, under the ten-fold protocol of Uria et al. (2016).

python -m benchmarks.folds DATA_FOLDER [--tables parkinsons] [--jobs 2] [--quick]

Each fold trains on nine tenths of a table, validation included, and is scored on the other tenth
in units standardised by the nine. The wines are rounded and repeat rows, so they are also run
de-duplicated and dequantised. A Gaussian's figure, which the papers give too, checks the protocol.
"""

import time
from concurrent.futures import as_completed
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import multivariate_normal, sem

from benchmarks import tables
from benchmarks.report import print_table

# The Gaussian, RNADE (Uria et al., 2016) and an ensemble of deep RNADEs (Uria et al., 2014).
PUBLISHED = {
    "red": (-13.18, -9.36, -8.76),
    "white": (-13.20, -10.23, -9.67),
    "parkinsons": (-10.85, -0.90, -1.13),
}
ROUNDED = ("red", "white")
_QUICK_FOLDS, _QUICK_STEPS = 2, 30


class Case(NamedTuple):
    table: str
    cleaned: bool

    @property
    def title(self) -> str:
        return tables.TABLES[self.table].title + ", de-duplicated and dequantised" * self.cleaned


class Score(NamedTuple):
    flow: float
    gaussian: float
    seconds: float


def run_fold(folder: Path, case: Case, fold: int, quick: bool) -> Score:
    table = tables.read(folder, case.table)
    seen, test = tables.folds(table.drop_duplicates() if case.cleaned else table)[fold]
    began, budget = time.monotonic(), {"steps": _QUICK_STEPS} if quick else {}
    with tables.trained(seen, {"dequantize": case.cleaned}, train=budget) as run:
        seconds = time.monotonic() - began
        widths = [run.metrics["dequantized"].get(name, 0.0) for name in test]
        test = test + np.random.default_rng(fold).uniform(-0.5, 0.5, test.shape) * widths
        log_prob = float(run.log_prob(test).mean())
    mean, scale = seen.mean(), seen.std(ddof=0)
    gaussian = multivariate_normal(cov=seen.corr()).logpdf((test - mean) / scale).mean()
    return Score(log_prob + np.log(scale).sum(), gaussian, seconds)


def summary(case: Case, scores: list[Score]) -> list[str]:
    flow, gaussian, seconds = np.array(scores).T
    published = [""] * 3 if case.cleaned else [f"{x:.2f}" for x in PUBLISHED[case.table]]
    ours = [f"{flow.mean():.2f} ± {sem(flow):.2f}", f"{seconds.max():.0f} s"]
    return [case.title, *ours, f"{gaussian.mean():.2f}", *published]


def main() -> None:
    given = tables.parser_of(__doc__).parse_args()
    cases = [Case(name, False) for name in given.tables]
    cases += [Case(name, True) for name in given.tables if name in ROUNDED]
    scores: dict[Case, list[Score]] = {case: [] for case in cases}
    with tables.workers(given.jobs) as pool:
        jobs = {
            pool.submit(run_fold, given.folder, case, fold, given.quick): (case, fold)
            for case in cases
            for fold in range(_QUICK_FOLDS if given.quick else 10)
        }
        for job in as_completed(jobs):
            (case, fold), score = jobs[job], job.result()
            scores[case].append(score)
            print(f"{case.title}, fold {fold}: {score.flow:.2f}, {score.seconds:.0f} s", flush=True)
    header = ["Table", "Defaults", "Slowest fold", "Gaussian"]
    header += ["Published Gaussian", "RNADE", "Ensemble of deep RNADEs"]
    print_table(" | ".join(header), [summary(case, scores[case]) for case in cases])


if __name__ == "__main__":
    main()
