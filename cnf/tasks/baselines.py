"""The densities that a held-out figure stands beside: a Gaussian and a mixture of Gaussians.

In a space they are fitted with each circle cut where its rows are sparsest. Each coordinate's
Gaussian, given those before it, is then wrapped or folded, so that they integrate to 1 in the box.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from cnf.data.ends import Ends
from cnf.tasks.dataset import Dataset

_MOST_ROWS, _MOST_COMPONENTS, _MOST_ITERATIONS = 10_000, 32, 60
_MOST_WORK = 2e8  # multiplications in one pass over the rows
_LEAST_GAIN = 1e-3  # nats a row, in an iteration
_PRIOR = 0.05  # Each component also sees one row's worth of this share of the whole covariance.
_HOLD_OUT_EVERY, _PATIENCE = 5, 2
_TURNS = np.arange(-4, 5)[:, None]  # No fitted Gaussian is much wider than half of the box.


class Mixture(NamedTuple):
    """A mixture of Gaussians, each with the inverse of its covariance's Cholesky factor."""

    log_shares: np.ndarray
    means: np.ndarray
    whitenings: np.ndarray

    def joint(self, x: np.ndarray) -> np.ndarray:
        """Return the log-probability of each component with each row, `(components, rows)`."""
        volumes = (
            np.log(self.whitenings.diagonal(0, 1, 2)).sum(1) - x.shape[1] * np.log(2 * np.pi) / 2
        )
        with np.errstate(over="ignore"):
            squares = [
                np.square((x - mean) @ whitening.T).sum(1)
                for mean, whitening in zip(self.means, self.whitenings, strict=True)
            ]
        return (self.log_shares + volumes)[:, None] - np.array(squares) / 2

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        return logsumexp(self.joint(x), 0)


class Baselines:
    """Both baselines, fitted to the training rows. Their means are linear in the context."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, training = dataset, dataset.training
        self._fits: dict[str, Mixture] = {}
        weights = dataset.weights_at(training)
        weights = np.ones(len(training)) if weights is None else weights
        self._ends = {i: c.ends for i, c in enumerate(dataset.columns.modelled) if c.ends}
        points = dataset.points.copy() if self._ends else dataset.points
        for axis, ends in self._ends.items():
            points[:, axis] = ends.cut_for(points[training, axis]).wrapped(points[:, axis])
        centre, scale = points[training].mean(0), points[training].std(0)
        x, dim = (points - centre) / scale, len(scale)
        inputs = [np.ones(len(x)), dataset.context, dataset.times]
        given = np.column_stack([part for part in inputs if part is not None])
        roots = np.sqrt(weights)[:, None]
        slopes, _, rank, _ = np.linalg.lstsq(
            roots * given[training], roots * x[training], rcond=None
        )
        residuals = x - given @ slopes
        covariance = (seen := roots * residuals[training]).T @ seen / len(training)
        if len(training) < rank + dim or np.linalg.eigvalsh(covariance)[0] < 1e-12:
            return  # The rows are too few to fit even one.
        root = np.linalg.cholesky(covariance)
        self._white = residuals @ np.linalg.inv(root).T
        self._spreads = root.diagonal() * scale
        self._fits["gaussian"] = gaussian = Mixture(
            np.zeros(1), np.zeros((1, dim)), np.eye(dim)[None]
        )
        some = slice(min(_MOST_ROWS, int(_MOST_WORK / dim**2)))
        self._fits["mixture"] = best_mixture(self._white[training[some]], weights[some]) or gaussian

    def scores(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the entries of `metrics.json` for held-out rows, or `None` for want of a fit."""
        found: dict[str, Any] = dict.fromkeys(["gaussian_mean_log_prob", "mixture_mean_log_prob"])
        for name in self._fits:
            log_prob = self.log_prob(name, rows)
            mean = float(np.average(log_prob, weights=self._dataset.weights_at(rows)))
            found[f"{name}_mean_log_prob"] = mean if np.isfinite(mean) else None
        mixture = self._fits.get("mixture")
        return found | {"mixture_components": None if mixture is None else len(mixture.means)}

    def log_prob(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the log-density of some rows under one of the fits, in the table's units."""
        fit, white = self._fits[name], self._white[rows]
        joint = fit.joint(white)
        for axis, ends in self._ends.items():
            values = self._dataset.points[rows, axis]
            for index, (mean, whitening) in enumerate(zip(fit.means, fit.whitenings, strict=True)):
                spread = self._spreads[axis] / whitening[axis, axis]
                joint[index] += _images((white - mean) @ whitening[axis], values, spread, ends)
        return logsumexp(joint, 0) - np.log(self._spreads).sum()


def _images(standard: np.ndarray, values: np.ndarray, spread: float, ends: Ends) -> np.ndarray:
    """Return what a Gaussian's log-density gains by being wrapped or folded between these ends."""
    period = ends.length * (1 if ends.periodic else 2) / spread
    sides = (
        [standard] if ends.periodic else [standard, standard + 2 * (ends.lower - values) / spread]
    )
    images = np.concatenate([side + period * (_TURNS - (side / period).round()) for side in sides])
    with np.errstate(over="ignore", invalid="ignore"):  # in a row whose density is zero anyway
        return logsumexp(-np.square(images) / 2, 0) + np.square(standard) / 2


def best_mixture(x: np.ndarray, weights: np.ndarray) -> Mixture | None:
    """Fit whitened rows with as many components as a fifth of them bears out, if more than one."""
    checked = np.arange(len(x)) % _HOLD_OUT_EVERY == 0
    rng, scores = np.random.default_rng(0), list[float]()
    fits = list[Mixture]()
    most = min(
        _MOST_COMPONENTS, len(x) / (2 * x.shape[1] + 2), 4 * _MOST_WORK / x.size / x.shape[1]
    )
    while (count := 2 ** len(fits)) <= most:
        start = _seeded_mixture(x[~checked], weights[~checked], count, rng)
        fits.append(_fitted(x[~checked], weights[~checked], start))
        scores.append(np.average(fits[-1].log_prob(x[checked]), weights=weights[checked]))
        if np.argmax(scores) < len(scores) - _PATIENCE:
            break
    best = int(np.argmax(scores)) if scores else 0
    return _fitted(x, weights, fits[best]) if best else None


def _seeded_mixture(
    x: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> Mixture:
    """Return narrow Gaussians at rows that k-means++ picks."""
    means, distances = [], np.full(len(x), 1e100)
    for _ in range(count):
        chances = weights * (distances + 1e-12)
        means.append(x[rng.choice(len(x), p=chances / chances.sum())])
        distances = np.minimum(distances, np.square(x - means[-1]).sum(1))
    return Mixture(np.zeros(count), np.array(means), np.array([2 * np.eye(x.shape[1])] * count))


def _fitted(x: np.ndarray, weights: np.ndarray, mixture: Mixture) -> Mixture:
    """Improve a mixture by expectation-maximisation."""
    weights, before = weights * weights.sum() / np.square(weights).sum(), -np.inf
    for iteration in range(_MOST_ITERATIONS):
        joint = mixture.joint(x)
        log_prob = np.logaddexp.reduce(joint)
        if (score := np.average(log_prob, weights=weights)) < before + _LEAST_GAIN:
            break
        before = score if iteration else before  # The first mixture need not be normalised.
        shares = np.exp(joint - log_prob) * weights
        counts = shares.sum(1) + 1e-12
        means = shares @ x / counts[:, None]
        scatters = np.array(
            [(x - mean).T * share @ (x - mean) for mean, share in zip(means, shares, strict=True)]
        )
        covariances = (scatters + _PRIOR * np.eye(x.shape[1])) / (counts + 1)[:, None, None]
        whitenings = np.linalg.inv(np.linalg.cholesky(covariances))
        mixture = Mixture(np.log(counts / counts.sum()), means, whitenings)
    return mixture
