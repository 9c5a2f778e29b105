"""Dependence among columns or their logarithms, at the precision that their values have."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

from cnf.flow.warp_fit import thinned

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
    logarithmic: bool = False
    """Whether the combination is of logarithms."""

    @property
    def relation(self) -> str:
        return "a product or ratio of powers" if self.logarithmic else "a linear combination"


def nearly_dependent_columns(*blocks: np.ndarray | None) -> Iterator[Dependence]:
    """Yield each column that is a sum, a product or a ratio of earlier ones in nearly all rows.

    The blocks of columns stand side by side.
    """
    points = np.hstack([thinned(block, _TYPICAL_ROWS) for block in blocks if block is not None])
    sums = list(dependent_columns(_typical_rows(points)))
    yield from sums
    others = np.setdiff1d(np.flatnonzero(points.min(0) >= 0), [found.column for found in sums])
    sample = points[:, others]
    positive = (sample == 0).mean(0) <= _TRIMMED_FRACTION  # a small product may be rounded to 0
    sample, place = sample[:, positive], others[positive].tolist()
    if len(place) > 1 and len(sample := sample[(sample > 0).all(1)]):
        for found in dependent_columns(_typical_rows(sample, np.log), logarithmic=True):
            yield found._replace(column=place[found.column], on=[place[i] for i in found.on])


def dependent_columns(written: np.ndarray, *, logarithmic: bool = False) -> Iterator[Dependence]:
    """Yield each column that the independent ones before it determine. Constants are skipped."""
    points = np.log(written) if logarithmic else written
    kept = np.flatnonzero(np.ptp(points, axis=0) > 0).tolist()
    rows, place = len(points), 0
    if rows <= len(kept) + 1:
        return
    r = _triangular_factor(points, kept) / np.sqrt(rows)

    @cache
    def rounding(column: int) -> float:
        return _rounding_error(written[:, column], relative=logarithmic) / points[:, column].std()

    while place < len(kept):
        # R's diagonal is what is left of each column once those before it have been fitted to it.
        spare = rows - place - 1
        residual = abs(r[place, place]) * np.sqrt(rows / spare)
        if residual < (_COARSEST if spare >= _FEWEST_SPARE_ROWS else _EXACT):
            slopes = solve_triangular(r[:place, :place], r[:place, place])
            errors = np.append(slopes, 1) * [rounding(column) for column in kept[: place + 1]]
            if residual < max(_EXACT, _MARGIN * np.linalg.norm(errors)):
                used = np.flatnonzero(np.abs(slopes) > max(residual, _EXACT))
                on = [kept[i] for i in used]
                yield Dependence(kept.pop(place), on, float(residual), logarithmic)
                r = qr_delete(np.eye(len(r)), r, place, which="col")[1]
                continue
        place += 1


def _typical_rows(
    sample: np.ndarray, scale: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> np.ndarray:
    """Return the rows but for those of most leverage on that scale.

    One mistyped value would otherwise hide a relation that holds in all other rows.
    """
    if len(sample) <= sample.shape[1] + _FEWEST_SPARE_ROWS:
        return sample
    scaled = scale(sample)
    varying = scaled[:, np.ptp(scaled, axis=0) > 0]
    axes, spreads, _ = np.linalg.svd((varying - varying.mean(0)) / varying.std(0), False)
    leverage = np.square(axes[:, spreads > _EXACT * np.sqrt(len(sample))]).sum(1)
    return sample[np.argsort(leverage)[: int((1 - _TRIMMED_FRACTION) * len(sample))]]


def _rounding_error(values: np.ndarray, *, relative: bool = False) -> float:
    """Return the root mean square error of values cut to their decimals, digits or float32."""
    sample = np.abs(thinned(values[values != 0], _ROWS_FOR_DIGITS))
    written = [Decimal(f"{value:.15g}").normalize().as_tuple() for value in sample]
    last, digits = np.array([(number.exponent, len(number.digits)) for number in written]).T
    # Most values have all their column's digits, and a few averages among them may have more.
    decimals, most = np.quantile([-last, digits], 0.9, axis=1, method="higher")
    steps = 10.0 ** np.maximum(-decimals, last + digits - most)
    single = sample.clip(max=np.finfo(np.float32).max / 2).astype(np.float32)
    if (np.abs(single - sample) <= np.maximum(steps, 10.0**last)).all():
        steps = np.maximum(steps, 2 * np.spacing(single))  # its arithmetic rounds more than once
    return float(np.sqrt(np.square(steps / sample if relative else steps).mean() / 12))


def _triangular_factor(points: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return R of the standardised columns' QR decomposition, without a copy of the table."""
    centre, scale = points.mean(0)[columns], np.array([points[:, c].std() for c in columns])
    r: Any = np.empty((0, len(columns)))
    for start in range(0, len(points), _ROWS_AT_ONCE):
        standard = (points[start : start + _ROWS_AT_ONCE, columns] - centre) / scale
        r = np.linalg.qr(np.vstack([r, standard]), mode="r")
    return r
