"""`cnf.FlowDensity`: a flow behind the interface of scikit-learn's `KernelDensity`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from cnf.config.loading import load_config, with_value
from cnf.config.root import Config
from cnf.data.cells import numbered_names
from cnf.errors import InputError, TrainingError, import_extra, notify
from cnf.experiment.job import prepare, training_scope
from cnf.objectives.distributed import SINGLE_PROCESS
from cnf.runs.reader import rebuilt
from cnf.runs.run import Run
from cnf.runs.saved_flow import SavedFlow
from cnf.training.schedule import Budget

try:
    from sklearn.base import BaseEstimator, DensityMixin
    from sklearn.utils import validation
except ImportError:  # `from cnf import *` must work without the extra.

    class DensityMixin:  # type: ignore[no-redef]
        def __new__(cls, *_: Any, **__: Any) -> Self:
            import_extra("sklearn", "sklearn", "cnf.FlowDensity", "scikit-learn")
            return super().__new__(cls)

    class BaseEstimator:  # type: ignore[no-redef]
        pass


Section = Mapping[str, Any] | str | None

_WEIGHTS = "sample_weight"
_NOT_FROM_X = {"path", "context", "time", "drop", "weights", "log_weights"}


class FlowDensity(DensityMixin, BaseEstimator):
    """A density estimator for scikit-learn, which trains as `cnf.train` does but writes no folder.

    Its parameters are a config's sections. A search names their keys with two underscores, as in
    `model__hidden`.

    Args:
        data: The config's `data` without its `path`. No rows are held out for a test.
        model: The config's `model`.
        solver: The config's `solver`.
        trace: The config's `trace`.
        objective: The config's `objective`.
        train: The config's `train`.
        seed: Fixes the split, the first weights and the batches.
        device: Where to train. The fitted flow is on the CPU.
        dtype: The precision of training.

    Attributes:
        flow_: The fitted `cnf.CNF`, in the data's units.
        history_: A data frame with one row for each validation.

    Examples:
        >>> import cnf, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> density = cnf.FlowDensity(model={"hidden": [8]}, train={"steps": 5}).fit(x)
        >>> density.score_samples(x).shape, density.sample(3).shape
        ((200,), (3, 2))
    """

    def __init__(
        self,
        *,
        data: Mapping[str, Any] | None = None,
        model: Section = None,
        solver: Section = None,
        trace: Section = None,
        objective: Any = None,
        train: Section = None,
        seed: int = 0,
        device: str = "auto",
        dtype: str = "float32",
    ) -> None:
        self.data, self.model, self.solver, self.trace = data, model, solver, trace
        self.objective, self.train = objective, train
        self.seed, self.device, self.dtype = seed, device, dtype

    def set_params(self, **parameters: Any) -> Self:
        """Set sections, or keys within them such as `train__steps`, and return the estimator."""
        super().set_params(**{name: v for name, v in parameters.items() if "__" not in name})
        for name, value in parameters.items():
            section, *keys = name.split("__")
            if keys:
                changed = with_value(self.get_params(deep=False), (section, *keys), value, Config)
                super().set_params(**{section: changed[section]})
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train a new flow, and return the estimator.

        Args:
            X: Numbers `(rows, columns)`.
            y: Ignored.
            sample_weight: How much each row counts.
        """
        table = self._table(X, reset=True, ensure_min_samples=2)
        for key in sorted(_NOT_FROM_X.intersection(self.data or ())):
            raise InputError(
                f"FlowDensity models every column of X; remove data.{key}, or use cnf.train."
            )
        data = {"test": 0, **(self.data or {}), "path": table}
        if sample_weight is not None:
            name, weights = _WEIGHTS, _checked_weights(sample_weight, len(table))
            while name in table:
                name += "_"
            data |= {"path": table.assign(**{name: weights}), "weights": name}
        config = load_config(self.get_params(deep=False) | {"data": data})
        saved, self.history_ = _fitted(config)
        self._own_code = config.replace(data=None)
        self._open(saved.manifest, saved.weights.cpu().state_dict())
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's log-density.

        Args:
            X: Numbers `(rows, columns)`.
        """
        validation.check_is_fitted(self)
        return self._run.log_prob(self._table(X, reset=False)).numpy()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the total log-density, as `KernelDensity` does, and not the mean.

        Args:
            X: Numbers `(rows, columns)`.
            y: Ignored.
            sample_weight: How much each row counts.
        """
        log_prob = self.score_samples(X)
        if sample_weight is None:
            return float(log_prob.sum())
        weights = _checked_weights(sample_weight, len(log_prob))
        return float(weights[weights != 0] @ log_prob[weights != 0])

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Return new rows, `(n_samples, columns)`.

        Args:
            n_samples: How many.
            random_state: A seed or a `numpy.random.RandomState`, as in scikit-learn.
        """
        validation.check_is_fitted(self)
        seed = validation.check_random_state(random_state).randint(2**31 - 1)
        drawn = self._run.sample(n_samples, generator=torch.Generator().manual_seed(seed))
        return drawn[self._names()].to_numpy()

    def __getstate__(self) -> dict[str, Any]:
        """Keep the weights and not the modules, whose class may come from a `file.py:name`."""
        return {k: v for k, v in super().__getstate__().items() if k not in ("_run", "flow_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_saved" in state:
            self._open(*state["_saved"])

    def _open(self, manifest: Any, weights: dict[str, torch.Tensor]) -> None:
        self._saved = manifest, weights
        self._run = Run(Path(), rebuilt(manifest, weights, self._own_code), {}, {}, self.history_)
        self.flow_ = self._run.flow

    def _table(self, X: Any, **checks: Any) -> pd.DataFrame:
        rows = validation.validate_data(self, X, dtype=np.float64, **checks)
        return pd.DataFrame(rows, columns=self._names())

    def _names(self) -> list[str]:
        numbered = numbered_names(self.n_features_in_)
        return [name.strip() for name in getattr(self, "feature_names_in_", numbered)]


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = validation.check_array(
        sample_weight, ensure_2d=False, ensure_non_negative=True, input_name=_WEIGHTS
    )
    if weights.shape != (rows,):
        raise InputError(f"{_WEIGHTS} has shape {weights.shape}; give one number a row.")
    return weights


def _fitted(config: Config) -> tuple[SavedFlow, pd.DataFrame]:
    """Train without a folder, and return the flow with its log."""
    with training_scope():
        budget = Budget(config.train.steps, config.train.seconds)
        job = prepare(config, budget, SINGLE_PROCESS, Path(), None)
        trainer = job.trainer
        status = trainer.fit(lambda *_: None, lambda trainer, now: None, lambda: False)
    if status == "interrupted":
        raise KeyboardInterrupt
    if status != "finished":
        cause = trainer.failure or f"{trainer.diagnosis}; lower train.learning_rate."
        raise TrainingError(f"Training stopped at step {trainer.step:,}: {cause}")
    for doubt in trainer.doubts():
        notify(doubt)
    return job.result(), pd.DataFrame(trainer.log)
