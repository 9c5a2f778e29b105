"""A flow applied to many rows, where one that the solver cannot finish costs only itself."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnf.errors import counted, listing, notify
from cnf.experiment.progress import progress_bar
from cnf.flow.model import CNF
from cnf.flow.results import Derivatives
from solvers import SolverError

Solve = Callable[[Tensor, Tensor | None], Tensor]

_ROWS_AT_ONCE = 1024


class RowDensity:
    """Takes arrays of points and encoded context. A row that fails comes back as NaN."""

    def __init__(self, flow: CNF) -> None:
        self.flow = flow
        weight = next(flow.parameters())
        self.dtype, self.device = weight.dtype, weight.device

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def log_prob(
        self, points: np.ndarray, context: np.ndarray | None, t: float | None = None
    ) -> Tensor:
        def solve(x: Tensor, c: Tensor | None) -> Tensor:
            return self.flow.log_prob(x, t=t, context=c)[:, None]

        return self._over_rows(solve, 1, points, context)[:, 0]

    def derivatives(
        self, points: np.ndarray, context: np.ndarray | None, t: float | None = None
    ) -> Derivatives:
        def solve(x: Tensor, c: Tensor | None) -> Tensor:
            d = self.flow.derivatives(x, t=t, context=c)
            return torch.column_stack([d.log_prob, d.log_prob_laplacian, d.log_prob_dt, d.score])

        packed = self._over_rows(solve, 3 + points.shape[1], points, context)
        return Derivatives(
            log_prob=packed[:, 0],
            score=packed[:, 3:],
            log_prob_laplacian=packed[:, 1],
            log_prob_dt=packed[:, 2],
        )

    def score(self, points: np.ndarray, context: np.ndarray | None) -> dict[str, Any]:
        log_prob = self.log_prob(points, context)
        report_failures(log_prob, "the held-out rows", lambda row: f"number {row + 1}")
        return summarise(log_prob)

    @torch.no_grad()
    def _over_rows(
        self, solve: Solve, width: int, points: np.ndarray, context: np.ndarray | None
    ) -> Tensor:
        results = torch.full((len(points), width), math.nan, dtype=self.dtype, device=self.device)
        starts = range(0, len(points), _ROWS_AT_ONCE)
        with progress_bar("Solving") as report:
            for start in starts:
                report(start / len(points), "")
                pending = [np.arange(start, min(start + _ROWS_AT_ONCE, len(points)))]
                while pending:
                    rows = pending.pop()
                    given = None if context is None else self.tensor(context[rows])
                    try:
                        results[rows] = solve(self.tensor(points[rows]), given)
                    except SolverError as error:
                        pending += _smaller_groups(rows, error)
        results[results.isnan().any(1)] = math.nan
        return results


def _smaller_groups(rows: np.ndarray, error: SolverError) -> list[np.ndarray]:
    """Part the accused rows from the rest. Rows share steps, so only failing alone is proof."""
    if len(rows) == 1:
        return []
    accused = np.isin(np.arange(len(rows)), list(error.samples))
    if accused.all() or not accused.any():
        return np.array_split(rows, 2)
    return [rows[accused], rows[~accused]]


def report_failures(log_prob: Tensor, source: str, row_name: Callable[[int], str]) -> None:
    if failed := log_prob.isnan().nonzero()[:, 0].tolist():
        notify(
            f"The solver could not finish {counted(len(failed), 'row')} of {source} "
            f"({listing(map(row_name, failed))}), left without a result; look there for values "
            "far outside the training data."
        )


def summarise(log_prob: Tensor) -> dict[str, Any]:
    """Return the mean over the rows that have a result, with its standard error."""
    finished = log_prob[log_prob.isfinite()].double()
    rows = len(finished)
    return {
        "mean_log_prob": float(finished.mean()) if rows else None,
        "standard_error": float(finished.std() / math.sqrt(rows)) if rows > 1 else None,
        "rows": rows,
        "failed_rows": len(log_prob) - rows,
    }
