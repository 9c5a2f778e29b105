"""Writing what a training produced as the files of a run folder."""

import math
from pathlib import Path

import safetensors.numpy
import safetensors.torch

from cnf.experiment import folder as layout
from cnf.experiment import logbook
from cnf.experiment.config_file import dump_config
from cnf.experiment.loop import Status
from cnf.experiment.preparing import Job


def write_run(staged: Path, job: Job, status: Status) -> None:
    """Write a run that opens, into a scratch folder whose files then move up into its parent."""
    config, task, model, trainer = job.config, job.task, job.model, job.trainer
    layout.write_json(staged / layout.MANIFEST, model.manifest.model_dump())
    (staged / layout.CONFIG).write_text(dump_config(config, staged.parent), encoding="utf-8")
    state = {key: value.cpu().contiguous() for key, value in model.weights.state_dict().items()}
    (staged / layout.WEIGHTS).write_bytes(safetensors.torch.save(state))
    (staged / layout.DATA).write_bytes(safetensors.numpy.save(task.arrays))
    (staged / layout.LOG).write_bytes(logbook.as_csv(trainer.log))
    best = next(row for row in trainer.log if row["step"] == trainer.validator.best_step)
    gap = best["solver_gap"]
    metrics = {
        "status": status,
        "steps": trainer.step,
        "best_step": trainer.validator.best_step,
        "skipped_steps": trainer.skipped_steps,
        "stalled": trainer.stalled,
        "seconds": round(trainer.budget.elapsed, 3),
        "solver_gap": gap if gap is not None and math.isfinite(gap) else None,
        **task.facts,
    }
    layout.write_json(staged / layout.METRICS, metrics)
