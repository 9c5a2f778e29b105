"""A flow applied to many rows, where one that the solver cannot finish costs only itself."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cnf.data.table import BLOCK_ROWS
from cnf.errors import counted, listing, notify
from cnf.experiment.progress import progress_bar
from cnf.flow.backends.cpu_kernel import library as fused
from cnf.flow.bases import base_sample
from cnf.flow.model import CNF
from cnf.flow.results import Derivatives
from solvers import SolverError

Solve = Callable[[Tensor, Tensor | None], Tensor]
Result = TypeVar("Result", Tensor, Derivatives)

_FAILURES_NAMED = 12
# In rows times weights: the eager work that takes about as long as building the fused kernel.
_COMPILE_FROM_WORK = 3e8
_LEAST_WORK_A_ROW = 4000  # stepping costs this much however small the network is


class RowDensity:
    """Takes arrays of points and encoded context. A row that fails comes back as NaN."""

    def __init__(self, flow: CNF) -> None:
        self.flow = flow
        weight = next(flow.parameters())
        self.dtype, self.device = weight.dtype, weight.device

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def expect(self, rows: int, *, derivatives: bool = False) -> None:
        """Compile for a job that repays it. Only its size decides, so a result's digits repeat."""
        weights = sum(weight.numel() for weight in self.flow.parameters())
        channels = math.prod(self.flow.event_shape) + 2 if derivatives else 1
        large = rows * max(weights, _LEAST_WORK_A_ROW) * channels >= _COMPILE_FROM_WORK
        self.flow.compiled = large and fused.usable(self.device, self.dtype)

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

    def sample(
        self, n: int, context: np.ndarray | None, t: float | None, generator: torch.Generator | None
    ) -> Tensor:
        """Draw `n` points, each for its own row of `context`."""

        def solve(z: Tensor, c: Tensor | None) -> Tensor:
            return self.flow.from_base(z, t=t, context=c)

        shape, like = self.flow.event_shape, self.tensor(np.empty(0))
        with torch.no_grad():
            z = base_sample(self.flow.base, (n,), shape, like, generator)
        return self._over_rows(solve, shape[0], z.cpu().numpy(), context)

    def score(self, points: np.ndarray, context: np.ndarray | None) -> dict[str, Any]:
        self.expect(len(points))
        blocks = (slice(start, start + BLOCK_ROWS) for start in range(0, len(points), BLOCK_ROWS))
        parts = (self.log_prob(points[b], None if context is None else context[b]) for b in blocks)
        return summarise(
            watched(parts, len(points), "the held-out rows", lambda row: f"number {row + 1}")
        )

    @torch.no_grad()
    def _over_rows(
        self, solve: Solve, width: int, points: np.ndarray, context: np.ndarray | None
    ) -> Tensor:
        results = torch.full((len(points), width), math.nan, dtype=self.dtype, device=self.device)
        pending = np.split(np.arange(len(points)), range(BLOCK_ROWS, len(points), BLOCK_ROWS))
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


def watched(
    parts: Iterable[Result], rows: int, source: str, row_name: Callable[[int], str]
) -> Iterator[Result]:
    """Pass results on under a progress bar, and at the end name the rows that have none."""
    done, failures, named = 0, 0, list[str]()
    with progress_bar("Solving") as report:
        for part in parts:
            values = part.log_prob if isinstance(part, Derivatives) else part
            failed = values.isnan().reshape(len(values), -1).any(1).nonzero()[:, 0].tolist()
            named += [row_name(done + row) for row in failed[: _FAILURES_NAMED - len(named)]]
            done, failures = done + len(values), failures + len(failed)
            report(done / rows, "")
            yield part
    if failures:
        notify(
            f"The solver could not finish {counted(failures, 'row')} of {source} "
            f"({listing(named, _FAILURES_NAMED, failures)}), left without a result; look there for "
            "values far outside the training data."
        )


def summarise(parts: Iterable[Tensor]) -> dict[str, Any]:
    """Return the mean of the log-densities that are finite, with its standard error."""
    rows, failed, mean, squares = 0, 0, 0.0, 0.0
    for log_prob in parts:
        finished = log_prob[log_prob.isfinite()].double()
        failed += len(log_prob) - len(finished)
        if count := len(finished):  # Chan's update of a mean and the squares about it
            shift, rows = finished.mean() - mean, rows + count
            mean += float(shift) * count / rows
            squares += float(finished.var(correction=0) + shift**2 * (1 - count / rows)) * count
    return {
        "mean_log_prob": mean if rows else None,
        "standard_error": math.sqrt(squares / (rows - 1) / rows) if rows > 1 else None,
        "rows": rows,
        "failed_rows": failed,
    }
