"""Linear dependence among columns, at the precision with which their values were written."""

from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

# Residuals are in standard deviations of their column.
_EXACT, _COARSEST = 1e-9, 0.05
_MARGIN = 1.5  # by which a residual may exceed what rounding would leave
_FEWEST_SPARE_ROWS = 10  # With fewer, a small residual may be chance.
_ROWS_AT_ONCE, _TYPICAL_ROWS, _ROWS_FOR_DIGITS = 2**14, 2**12, 500
_TRIMMED_FRACTION = 0.01


class Dependence(NamedTuple):
    """A column that is a linear combination of the earlier columns `on`, but for rounding."""

    column: int
    on: list[int]
    residual: float
    """The root mean square of what the combination leaves, in the column's standard deviations."""


def dependent_columns(points: np.ndarray) -> Iterator[Dependence]:
    """Yield each column that the independent ones before it determine. Constants are skipped."""
    kept = np.flatnonzero(np.ptp(points, axis=0) > 0).tolist()
    rows, place = len(points), 0
    if rows <= len(kept) + 1:
        return
    r = _triangular_factor(points, kept) / np.sqrt(rows)

    @cache
    def rounding(column: int) -> float:
        return rounding_error(points[:, column]) / points[:, column].std()

    while place < len(kept):
        # R's diagonal is what is left of each column once those before it have been fitted to it.
        spare = rows - place - 1
        residual = abs(r[place, place]) * np.sqrt(rows / spare)
        if residual < (_COARSEST if spare >= _FEWEST_SPARE_ROWS else _EXACT):
            slopes = solve_triangular(r[:place, :place], r[:place, place])
            errors = np.append(slopes, 1) * [rounding(column) for column in kept[: place + 1]]
            if residual < max(_EXACT, _MARGIN * np.linalg.norm(errors)):
                used = np.flatnonzero(np.abs(slopes) > max(residual, _EXACT))
                yield Dependence(kept.pop(place), [kept[i] for i in used], float(residual))
                r = qr_delete(np.eye(len(r)), r, place, which="col")[1]
                continue
        place += 1


def typical_rows(*blocks: np.ndarray | None) -> np.ndarray:
    """Return a sample of the blocks' rows, side by side, without the rows of most leverage.

    One mistyped value would otherwise hide a relation that holds in all other rows.
    """
    sample = np.hstack([_sample(block, _TYPICAL_ROWS) for block in blocks if block is not None])
    if len(sample) <= sample.shape[1] + _FEWEST_SPARE_ROWS:
        return sample
    varying = sample[:, np.ptp(sample, axis=0) > 0]
    axes, spreads, _ = np.linalg.svd((varying - varying.mean(0)) / varying.std(0), False)
    leverage = np.square(axes[:, spreads > _EXACT * np.sqrt(len(sample))]).sum(1)
    return sample[np.argsort(leverage)[: int((1 - _TRIMMED_FRACTION) * len(sample))]]


def rounding_error(values: np.ndarray) -> float:
    """Return the root mean square error of values cut to their decimals, digits or float32."""
    sample = np.abs(_sample(values[values != 0], _ROWS_FOR_DIGITS))
    written = [Decimal(f"{value:.15g}").normalize().as_tuple() for value in sample]
    last, digits = np.array([(number.exponent, len(number.digits)) for number in written]).T
    # Most values have all their column's digits, and a few averages among them may have more.
    decimals, most = np.quantile([-last, digits], 0.9, axis=1, method="higher")
    steps = 10.0 ** np.maximum(-decimals, last + digits - most)
    single = sample.clip(max=np.finfo(np.float32).max / 2).astype(np.float32)
    if (np.abs(single - sample) <= np.maximum(steps, 10.0**last)).all():
        steps = np.maximum(steps, 2 * np.spacing(single))  # its arithmetic rounds more than once
    return float(np.sqrt(np.square(steps).mean() / 12))


def _triangular_factor(points: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return R of the standardised columns' QR decomposition, without a copy of the table."""
    centre, scale = points.mean(0)[columns], np.array([points[:, c].std() for c in columns])
    r: Any = np.empty((0, len(columns)))
    for start in range(0, len(points), _ROWS_AT_ONCE):
        standard = (points[start : start + _ROWS_AT_ONCE, columns] - centre) / scale
        r = np.linalg.qr(np.vstack([r, standard]), mode="r")
    return r


def _sample(rows: np.ndarray, most: int) -> np.ndarray:
    if len(rows) <= most:
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), most, replace=False)]
