"""Writing what a training produced as the files of a run folder."""

import math
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
import safetensors.torch

from cnf.experiment import folder as layout
from cnf.experiment.building import Architecture, Weights
from cnf.experiment.config import Config
from cnf.experiment.config_file import dump_config
from cnf.experiment.dataset import Dataset
from cnf.experiment.loop import Status, Trainer
from cnf.experiment.run import Run

_PREVIEW_ROWS = 3000


def write_run(
    staged: Path,
    config: Config,
    dataset: Dataset,
    weights: Weights,
    dtype: str,
    trainer: Trainer,
    status: Status,
) -> None:
    """Write a run that opens, into a scratch folder whose files then move up into its parent."""
    manifest = layout.Manifest(
        written_by=_our_version(),
        dtype="float64" if dtype == "float64" else "float32",
        model=Architecture.of(config.model),
        columns=dataset.columns,
    )
    layout.write_json(staged / layout.MANIFEST, manifest.model_dump())
    (staged / layout.CONFIG).write_text(dump_config(config, staged.parent), encoding="utf-8")
    state = {key: value.cpu().contiguous() for key, value in weights.state_dict().items()}
    (staged / layout.WEIGHTS).write_bytes(safetensors.torch.save(state))
    (staged / layout.DATA).write_bytes(safetensors.numpy.save(_data_record(dataset)))
    pd.DataFrame(trainer.log).to_csv(staged / layout.LOG, index=False, lineterminator="\n")
    best = next(row for row in trainer.log if row["step"] == trainer.validator.best_step)
    gap = best["solver_gap"]
    metrics = {
        "status": status,
        "steps": trainer.step,
        "best_step": trainer.validator.best_step,
        "skipped_steps": trainer.skipped_steps,
        "seconds": round(trainer.budget.elapsed, 3),
        "solver_gap": gap if gap is not None and math.isfinite(gap) else None,
        "training_rows": len(dataset.training),
        "validation": None,
        "test": None,
    }
    layout.write_json(staged / layout.METRICS, metrics)


def score_held_out(run: Run, dataset: Dataset) -> None:
    """Add the held-out figures to a saved run, from the very files that a user will load."""
    metrics = dict(run.metrics)
    for split, rows in (("validation", dataset.validation), ("test", dataset.test)):
        if len(rows):
            score = run._density.score(dataset.points[rows], dataset.context_at(rows))
            gaussian = dataset.gaussian_log_prob(rows)
            baseline = None if gaussian is None else float(gaussian.mean())
            metrics[split] = score | {"gaussian_mean_log_prob": baseline}
    layout.write_json(run.folder / layout.METRICS, metrics)


def _data_record(dataset: Dataset) -> dict[str, np.ndarray]:
    """The split, and enough rows to draw the figures again wherever the folder is moved."""
    shown = np.concatenate([dataset.test, dataset.validation, dataset.training])[:_PREVIEW_ROWS]
    record = {
        "test_rows": np.sort(dataset.test),
        "validation_rows": np.sort(dataset.validation),
        "points": dataset.points[shown],
        "context": dataset.context_at(shown),
    }
    return {key: np.ascontiguousarray(value) for key, value in record.items() if value is not None}


def _our_version() -> str:
    try:
        return version("cnf-toolkit")
    except PackageNotFoundError:
        return "unknown"
