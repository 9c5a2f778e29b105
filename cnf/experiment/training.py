"""`cnf.train`: from a config to a run folder."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cnf.errors import InputError, TrainingError, listing, notify, quoted
from cnf.experiment import building, recording
from cnf.experiment.budget import Budget
from cnf.experiment.building import Architecture, Weights
from cnf.experiment.config import Config, DataConfig, TrainConfig
from cnf.experiment.config_file import ConfigSource, load_config
from cnf.experiment.dataset import Dataset, load_dataset
from cnf.experiment.destination import Destination
from cnf.experiment.figures import draw_figures
from cnf.experiment.loop import TOLERABLE_SOLVER_GAP, Status, Trainer
from cnf.experiment.progress import progress_bar
from cnf.experiment.run import Run
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.likelihood import Likelihood, Rows

_MOST_VALIDATION_ROWS = 2048
# Runs shorter than these end before compiling has paid for itself.
_COMPILE_FROM_STEPS, _COMPILE_FROM_SECONDS = 1500, 40


def train(
    config: ConfigSource, out: str | os.PathLike[str] | None = None, *, overwrite: bool = False
) -> Run:
    """Train the flow that a config describes, save it in `out`, and return the run.

    `config` is a YAML file, or a dict whose `data.path` may be a data frame, an array or a tensor.
    Without `out`, the run gets a fresh folder under `runs/`. After Ctrl-C, the best weights so far
    are saved before the KeyboardInterrupt goes on.
    """
    name = None if isinstance(config, Mapping) else Path(str(config)).stem
    return run_training(load_config(config), out, name=name, overwrite=overwrite)


def run_training(
    config: Config, out: str | os.PathLike[str] | None, *, name: str | None, overwrite: bool
) -> Run:
    budget = Budget(config.train.steps, config.train.seconds)
    config.device = str(building.find_device(config.device))
    config.train.compile = _compiling_pays(config.train)
    data = config.data or DataConfig()
    with Destination(out, name or data.toy or "run", overwrite=overwrite) as destination:
        dataset = load_dataset(data, config.model.transform.bounds, config.seed)
        dtype = _stored_dtype(config, dataset)
        weights = _initial_weights(config, dataset)
        trainer = _build_trainer(config, dataset, weights, budget)
        with progress_bar("Training") as report:
            status = trainer.fit(report)
        if status != "finished" and trainer.validator.best_step == 0:
            raise _failure(status, trainer, "nothing had been learnt, so nothing was saved")
        folder = destination.publish(
            lambda staged: recording.write_run(
                staged, config, dataset, weights, dtype, trainer, status
            ),
            finished=status == "finished",
        )
    kept = f"the best weights so far are in {folder}"
    try:
        recording.score_held_out(Run.open(folder, config.device), dataset)
        run = Run.open(folder, config.device)
        if status == "finished":
            _notify_of_doubts(trainer)
            draw_figures(run)
            return run
    except KeyboardInterrupt:
        raise _failure("interrupted", trainer, kept) from None
    raise _failure(status, trainer, kept)


def _compiling_pays(train: TrainConfig) -> bool:
    if train.compile != "auto":
        return train.compile
    enough_steps = train.steps is None or train.steps >= _COMPILE_FROM_STEPS
    return enough_steps and (train.seconds is None or train.seconds >= _COMPILE_FROM_SECONDS)


def _stored_dtype(config: Config, dataset: Dataset) -> str:
    """Training sees standardised columns, but the saved flow takes them in their own units."""
    if config.dtype == "float32" and (names := dataset.beyond_float32()):
        notify(
            f"float32 cannot hold column {listing(map(quoted, names))} faithfully, "
            "so the saved flow works in float64."
        )
        return "float64"
    return config.dtype


def _initial_weights(config: Config, dataset: Dataset) -> Weights:
    shape = Architecture.of(config.model)
    blocks = building.build_blocks(shape, dataset.columns, config.seed)
    points = torch.from_numpy(dataset.points[dataset.training])
    try:
        transform = ColumnTransform.fit(
            points, **building.transform_options(shape, dataset.columns)
        )
    except ValueError as error:
        raise InputError(f"In model.transform: {error}") from None
    return Weights(blocks.to(config.device, getattr(torch, config.dtype)), transform)


def _build_trainer(config: Config, dataset: Dataset, weights: Weights, budget: Budget) -> Trainer:
    dtype = getattr(torch, config.dtype)
    flow = CNF(
        list(weights.blocks),
        len(dataset.columns.modelled),
        t1=config.model.t1,
        solver=building.build_solver(config.solver),
        trace=building.build_trace(config.trace),
        compile=config.train.compile is True,
    ).to(config.device, dtype)
    validation = dataset.validation if len(dataset.validation) else dataset.training
    objective = Likelihood(
        _in_flow_space(dataset, dataset.training, weights.transform, config),
        _in_flow_space(dataset, validation[:_MOST_VALIDATION_ROWS], weights.transform, config),
        config.train.batch_size,
        kinetic=config.objective.kinetic,
        jacobian_norm=config.objective.jacobian_norm,
    )
    return Trainer(
        flow,
        objective,
        budget,
        learning_rate=config.train.learning_rate,
        converged=building.converged_solver(dtype),
        generator=torch.Generator(config.device).manual_seed(config.seed),
        add_solver_steps=config.solver.steps == "auto",
    )


def _in_flow_space(
    dataset: Dataset, rows: np.ndarray, transform: ColumnTransform, config: Config
) -> Rows:
    """Undo the transform once, in float64, so that no column's offset costs it any digits."""

    def place(values: Tensor) -> Tensor:
        return values.to(config.device, getattr(torch, config.dtype))

    x, context = torch.from_numpy(dataset.points[rows]), dataset.context_at(rows)
    z = transform.inv(x)
    return Rows(
        place(z),
        None if context is None else place(torch.from_numpy(context)),
        place(-transform.log_abs_det_jacobian(z, x).expand(len(x))),
    )


def _failure(status: Status, trainer: Trainer, outcome: str) -> BaseException:
    if status == "interrupted":
        return KeyboardInterrupt(f"Interrupted at step {trainer.step:,}; {outcome}.")
    return TrainingError(
        f"Training stopped at step {trainer.step:,} because {trainer.diagnosis} ({outcome}); "
        "lower train.learning_rate, or allow more solver.steps or solver.max_steps."
    )


def _notify_of_doubts(trainer: Trainer) -> None:
    best_step = trainer.validator.best_step
    ends = (best_step, trainer.step)
    gap = max(row["solver_gap"] or 0.0 for row in trainer.log if row["step"] in ends)
    if gap > 2 * TOLERABLE_SOLVER_GAP:
        notify(
            f"The training solver's loss is {gap:.2g} from the converged one, so the flow may have "
            "learnt the solver's error; raise solver.steps, or tighten solver.rtol and solver.atol."
        )
    if trainer.skipped_steps:
        notify(
            f"{trainer.skipped_steps:,} of {trainer.step:,} steps were skipped for want of a "
            "finite gradient; consider a lower train.learning_rate."
        )
    if best_step == 0:
        notify(
            "No step improved on the untrained flow, so that is what was saved; "
            "train for longer, or lower train.learning_rate."
        )
