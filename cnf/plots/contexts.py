"""Choosing a few contexts at which to show a conditional flow, each with the rows near it."""

import numpy as np
from scipy.cluster.vq import kmeans
from scipy.stats import rankdata

_CONTEXTS = 3
_NEAR_FRACTION, _FEWEST_NEAR = 0.1, 40
_FEWEST_ALIKE = 5


def representatives(contexts: np.ndarray) -> dict[int, np.ndarray]:
    """Return up to three rows with typical, different contexts, and for each its nearest rows.

    They are those nearest the centres of k-means on the columns' ranks, which neither units nor
    outliers move. Near rows share the row's categories, unless hardly any do.
    """
    ranks = rankdata(contexts, axis=0)
    ranks = (ranks - ranks.min(0)) / np.ptp(ranks, axis=0).clip(min=1)
    centres = np.unique(ranks, axis=0)
    if len(centres) > _CONTEXTS:
        starts = np.linspace(0, len(centres), 2 * _CONTEXTS + 1)[1::2].astype(int)
        centres = kmeans(ranks, centres[starts])[0]
    chosen = {int(np.square(ranks - centre).sum(1).argmin()) for centre in centres}
    return {row: _near(ranks, row) for row in sorted(chosen, key=lambda row: tuple(ranks[row]))}


def _near(ranks: np.ndarray, row: int) -> np.ndarray:
    two_valued = np.isin(ranks, (0, 1)).all(0)
    alike = np.flatnonzero((ranks == ranks[row])[:, two_valued].all(1))
    rows = alike if len(alike) >= _FEWEST_ALIKE else np.arange(len(ranks))
    distances = np.square(ranks[rows] - ranks[row]).sum(1)
    if np.count_nonzero(distances == 0) >= _FEWEST_NEAR:
        return rows[distances == 0]
    count = min(max(int(_NEAR_FRACTION * len(ranks)), _FEWEST_NEAR), len(rows))
    return rows[distances <= np.sort(distances)[count - 1]]
