"""Trials of the user's own field, loss and weights: python -m benchmarks.own_code [TRIAL ...]

The digits and the drift are trained from the YAML files beside this one. The first takes the
`sklearn` extra and about five minutes; each of the others takes about one.
"""

import argparse
import math
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import minimize_scalar

import cnf

# drift.yaml starts at a rate of 0.5.
RATE, DIFFUSION, MEAN, SCALE = 1.5, 0.25, 2.0, 0.5


def digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    np.save(folder / "digits.npy", load_digits().images)
    run = cnf.train(folder / "digits.yaml", folder / "digits")
    print(run)
    start, end = run.history.validation_loss.iloc[[0, -1]] / 64 / math.log(2)
    print(f"Validation went from {start:.3f} bits a pixel to {end:.3f}.")


def drift(folder: Path) -> None:
    t = np.repeat([0.25, 0.5, 1.0], 1000)

    def exact(rate: float) -> stats.rv_continuous:
        decay = np.exp(-rate * t)
        variance = (SCALE * decay) ** 2 + DIFFUSION / rate * (1 - decay**2)
        return stats.norm(MEAN * decay, np.sqrt(variance))

    for seed in range(3):
        x = exact(RATE).rvs(random_state=seed)
        pd.DataFrame({"t": t, "x": x}).to_csv(folder / "snapshots.csv", index=False)
        run = cnf.train(folder / "drift.yaml", folder / f"drift-{seed}")
        learnt = run.metrics["learnt"]["rate"]

        def cost(rate: float, x: np.ndarray = x) -> float:
            return -exact(rate).logpdf(x).sum()

        best, step = minimize_scalar(cost, bounds=(0.1, 5)).x, 1e-3
        error = step / math.sqrt(cost(best + step) - 2 * cost(best) + cost(best - step))
        print(f"Learnt {learnt:.4f}; the exact likelihood gives {best:.4f} +/- {error:.4f}.")


def weights(folder: Path) -> None:
    rng, grid = np.random.default_rng(0), np.linspace(-8, 8, 801)

    def density(name: str, x: np.ndarray, w: np.ndarray | None = None) -> np.ndarray:
        data = {"path": {"x": x}} if w is None else {"path": {"x": x, "w": w}, "weights": "w"}
        run = cnf.train({"data": data, "train": {"figures": False}}, folder / name)
        return run.log_prob(grid).exp().numpy() * (grid[1] - grid[0])

    x = rng.normal(size=20_000)
    mean = grid @ density("tilted", x, np.exp(x / 2))
    own = np.average(x, weights=np.exp(x / 2))
    print(f"Weighted by exp(x / 2), the density's mean is {mean:.4f}, and the rows' {own:.4f}.")
    x = x[:5000]
    counts = rng.poisson(3 * np.sin(2 * x) ** 2)
    weighted, repeated = density("weighted", x, counts), density("repeated", x.repeat(counts))
    near, far = (abs(weighted - other).sum() / 2 for other in (repeated, density("plain", x)))
    print(f"Total variation of whole weights: {near:.3f} from repeated rows, {far:.3f} from none.")


TRIALS = {"digits": digits, "drift": drift, "weights": weights}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    warnings.simplefilter("ignore", cnf.Notice)
    for name in parser.parse_args().trials:
        with tempfile.TemporaryDirectory() as scratch:
            began = time.process_time()
            TRIALS[name](shutil.copytree(Path(__file__).parent, Path(scratch, name)))
            print(f"That took {time.process_time() - began:.0f} s of CPU time.", flush=True)


if __name__ == "__main__":
    main()
