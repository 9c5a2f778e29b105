"""Time against test log-likelihood, beside zuko's CNF, zuko's spline flow and the FFJORD recipe.

python -m benchmarks.likelihood DATA_FOLDER [--tables red] [--jobs 2] [--out FOLDER] [--quick]

All get the same training, validation and test rows, standardised, on one thread. Validating is
timed, and testing is not; both use the exact trace and a converged solver. A peer's curve is its
best weights so far. Each point of ours is a whole `cnf.train`, limited by `train.seconds` or, for
the last, by nothing. The kernel is built beforehand, as it is once for each machine.
"""

from concurrent.futures import as_completed
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import safetensors.numpy
import torch
from matplotlib.figure import Figure

import cnf
from benchmarks import peers, tables
from benchmarks.report import print_table

OURS = "cnf-toolkit"
MARKS, BUDGETS = (3.0, 6.0, 12.0, 30.0, 60.0, 120.0), (1.5, 3.0, 6.0, 11.0, None)
QUICK_MARKS, QUICK_BUDGETS = (1.0, 2.0), (0.5, 1.0)
_VALIDATION = {"validation": 1 / 9}

Curve = list[tuple[float, float]]


class Split(NamedTuple):
    seen: pd.DataFrame
    test: pd.DataFrame
    validation_rows: list[int]


def split(folder: Path, name: str) -> Split:
    """Standardise the first fold. A short run builds the kernel, and tells the validation rows."""
    seen, test = tables.folds(tables.read(folder, name))[0]
    seen, test = ((rows - seen.mean()) / seen.std(ddof=0) for rows in (seen, test))
    with tables.trained(seen, _VALIDATION, train={"steps": 1, "compile": True}) as run:
        record = safetensors.numpy.load_file(run.folder / "data.safetensors")
    return Split(seen, test, record["validation_rows"].tolist())


def our_curve(rows: Split, budgets: tuple[float | None, ...]) -> Curve:
    curve = []
    for seconds in budgets:
        budget = {} if seconds is None else {"seconds": seconds}
        with tables.trained(rows.seen, _VALIDATION, train=budget) as run:
            curve.append((run.metrics["seconds"], float(run.log_prob(rows.test).mean())))
    return curve


def peer_curve(rows: Split, name: str, marks: tuple[float, ...], warp: bool) -> Curve:
    seen, test = torch.tensor(rows.seen.to_numpy()), torch.tensor(rows.test.to_numpy())
    held = torch.isin(torch.arange(len(seen)), torch.tensor(rows.validation_rows))
    gain = 0.0
    if warp:
        transform = cnf.ColumnTransform.fit(seen[~held], whiten=True, warp=True)
        gain = -float(transform.log_abs_det_jacobian(transform.inv(test), test).mean())
        seen, test = transform.inv(seen), transform.inv(test)
    models = peers.fit(peers.PEERS[name], seen[~held].float(), seen[held].float(), marks)
    scores = [peers.mean_log_prob(model, test.float()) + gain for model in models]
    return list(zip(marks, scores, strict=True))


def summary(name: str, curves: dict[str, Curve]) -> list[str]:
    seconds, last = curves[OURS][-1]
    cells = [tables.TABLES[name].title, f"{last:.2f} in {seconds:.0f} s"]
    for method in list(curves)[1:]:
        goal = curves[method][-1][1]
        passed = [seconds for seconds, score in curves[OURS] if score >= goal]
        cells.append(f"{goal:.2f}, " + (f"passed by {min(passed):.1f} s" if passed else "unbeaten"))
    return cells


def save(results: dict[str, dict[str, Curve]], out: Path) -> None:
    figure = Figure(figsize=(3.6 * len(results), 3.2), layout="constrained")
    panels, points = figure.subplots(1, len(results), squeeze=False)[0], []
    for ax, (name, curves) in zip(panels, results.items(), strict=True):
        for method, curve in curves.items():
            ax.plot(*zip(*curve, strict=True), marker="o", markersize=4, label=method)
            points += [(name, method, *point) for point in curve]
        ends = [curve[-1][1] for curve in curves.values()]
        ax.set(title=tables.TABLES[name].title, xlabel="Seconds", xscale="log")
        ax.set_ylim(bottom=max(min(ends) - 2.5, ax.get_ylim()[0]), top=max(ends) + 0.4)
        ax.grid(alpha=0.3)
    panels[0].set_ylabel("Test log-likelihood, nats")
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=2 * len(results))
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "likelihood.png", dpi=100)
    frame = pd.DataFrame(points, columns=["table", "method", "seconds", "test_log_likelihood"])
    frame.round(3).to_csv(out / "likelihood.csv", index=False)


def main() -> None:
    parser = tables.parser_of(__doc__)
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument(
        "--warp", action="store_true", help="lend the peers our warp of the columns"
    )
    parser.add_argument("--out", type=Path, default=Path("runs"), help="for the curves and figure")
    given = parser.parse_args()
    marks, budgets = (QUICK_MARKS, QUICK_BUDGETS) if given.quick else (MARKS, BUDGETS)
    methods = [OURS, *(peers.PEERS[peer].title for peer in given.peers)]
    results: dict[str, dict[str, Curve]] = {t: {m: [] for m in methods} for t in given.tables}
    with tables.workers(given.jobs) as pool:
        folders = [given.folder] * len(given.tables)
        splits = dict(zip(given.tables, pool.map(split, folders, given.tables), strict=True))
        jobs = {
            pool.submit(peer_curve, rows, peer, marks, given.warp): (name, peers.PEERS[peer].title)
            for name, rows in splits.items()
            for peer in given.peers
        }
        jobs |= {pool.submit(our_curve, rows, budgets): (t, OURS) for t, rows in splits.items()}
        for job in as_completed(jobs):
            name, method = jobs[job]
            results[name][method] = curve = job.result()
            points = ", ".join(f"{score:.2f} at {seconds:.1f} s" for seconds, score in curve)
            print(f"{tables.TABLES[name].title}, {method}: {points}", flush=True)
    header = ["Table", "Defaults", *(f"{method}, {marks[-1]:.0f} s" for method in methods[1:])]
    print_table(" | ".join(header), [summary(name, curves) for name, curves in results.items()])
    save(results, given.out)
    print(f"\nThe curves are in {given.out / 'likelihood.csv'} and {given.out / 'likelihood.png'}.")


if __name__ == "__main__":
    main()
