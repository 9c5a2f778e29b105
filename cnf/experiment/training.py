"""`cnf.train`: from a config to a run folder."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from cnf.errors import TrainingError, notify
from cnf.experiment import building, recording
from cnf.experiment.budget import Budget
from cnf.experiment.config import Config
from cnf.experiment.config_file import ConfigSource, load_config
from cnf.experiment.destination import Destination
from cnf.experiment.equation_task import EquationTask
from cnf.experiment.figures import draw_figures
from cnf.experiment.folder import METRICS, write_json
from cnf.experiment.loop import TOLERABLE_SOLVER_GAP, Status, Trainer
from cnf.experiment.model import Model, initial_model
from cnf.experiment.optimizers import build_optimizer
from cnf.experiment.progress import progress_bar
from cnf.experiment.run import Run
from cnf.experiment.table_task import TableTask
from cnf.experiment.task import Task
from cnf.experiment.train_config import TrainConfig
from cnf.flow.model import CNF

# Runs shorter than these end before compiling has paid for itself.
_COMPILE_FROM_STEPS, _COMPILE_FROM_SECONDS = 1500, 40


def train(
    config: ConfigSource,
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
) -> Run:
    """Train the flow that a config describes, save it in `out`, and return the run.

    `config` is a YAML file, or a dict whose `data.path` may be a data frame, an array or a tensor,
    and which may hold functions and a base distribution in place of references to them.
    Without `out`, the run gets a fresh folder under `runs/`. After Ctrl-C, the best weights so far
    are saved before the KeyboardInterrupt goes on.
    """
    name = None if isinstance(config, Mapping) else Path(str(config)).stem
    return run_training(load_config(config), out, name=name, overwrite=overwrite, resume=resume)


def run_training(
    config: Config,
    out: str | os.PathLike[str] | None,
    *,
    name: str | None,
    overwrite: bool,
    resume: bool = False,
) -> Run:
    budget = Budget(config.train.steps, config.train.seconds)
    config.device = str(building.find_device(config.device))
    config.train.compile = _compiling_pays(config.train)
    toy = None if config.data is None else config.data.toy
    with Destination(out, name or toy or "run", overwrite=overwrite) as destination:
        task: Task = EquationTask(config) if config.data is None else TableTask(config, config.data)
        budget.steps, budget.seconds = config.train.steps, config.train.seconds
        model = initial_model(config, task.columns, task.transform, task.dtype)
        trainer = _build_trainer(config, task, model, budget)
        with progress_bar("Training") as report:
            status = trainer.fit(report)
        if status != "finished" and trainer.validator.best_step == 0:
            raise _failure(status, trainer, "nothing had been learnt, so nothing was saved")
        folder = destination.publish(
            lambda staged: recording.write_run(staged, config, task, model, trainer, status),
            finished=status == "finished",
        )
    kept = f"the best weights so far are in {folder}"
    try:
        # Figures come from the very files that a user will load.
        run = Run.open(folder, config.device, base=model.own_base)
        run.metrics |= task.score(run)
        write_json(folder / METRICS, run.metrics)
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


def _build_trainer(config: Config, task: Task, model: Model, budget: Budget) -> Trainer:
    dtype = getattr(torch, config.dtype)
    flow = CNF(
        list(model.weights.blocks),
        len(task.columns.modelled),
        base=model.base(),
        t1=config.model.t1,
        solver=building.build_solver(config.solver),
        trace=building.build_trace(config.trace),
        compile=config.train.compile is True,
    ).to(config.device, dtype)
    task.prepare(flow)
    return Trainer(
        flow,
        task.objective,
        budget,
        optimizer=build_optimizer(config.train, flow),
        learning_rate=config.train.learning_rate,
        converged=building.converged_solver(dtype),
        generator=torch.Generator(config.device).manual_seed(config.seed),
        add_solver_steps=config.solver.steps == "auto",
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
    if gap > 2 * TOLERABLE_SOLVER_GAP * trainer.objective.nat(trainer.validator.best_loss):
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
