"""A trainer from a config: new, or as a checkpoint left it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cnf.errors import InputError
from cnf.experiment import building, processes, recipe
from cnf.experiment.budget import Budget
from cnf.experiment.checkpoints import State
from cnf.experiment.compiling import compiling_pays, validation_is_fused
from cnf.experiment.config import Config
from cnf.experiment.descent import Descent
from cnf.experiment.equation_task import EquationTask
from cnf.experiment.footprint import require_room_for_table
from cnf.experiment.loop import Trainer
from cnf.experiment.model import Model, initial_model
from cnf.experiment.optimizers import Adam, Optimizer
from cnf.experiment.run import Run
from cnf.experiment.soap import Soap
from cnf.experiment.table_task import TableTask
from cnf.experiment.task import Task
from cnf.experiment.validation import Validator
from cnf.flow.model import CNF
from cnf.objectives.distributed import ProcessGroup

_OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "soap": Soap}


@dataclass(frozen=True)
class Job:
    config: Config
    task: Task
    model: Model
    trainer: Trainer
    recipe: recipe.Recipe

    def open_run(self, folder: Path) -> Run:
        return Run.open(folder, self.config.device, base=self.model.own_base)


def prepare(
    config: Config, budget: Budget, team: ProcessGroup, folder: Path, saved: State | None
) -> Job:
    """Fill in what `config` leaves open, and refuse a checkpoint that was made with another."""
    task: Task = EquationTask(config) if config.data is None else TableTask(config, config.data)
    if isinstance(task, TableTask):
        require_room_for_table(config, task.columns, task.facts["training_rows"])
    budget.steps, budget.seconds = config.train.steps, config.train.seconds
    given = recipe.recipe_of(config, task)
    if change := recipe.difference(processes.from_leader(team, lambda: given), given):
        raise InputError(f"Between process 0 and process {team.rank}, {change}; make them alike.")
    if saved is not None:
        recipe.refuse_to_resume(folder, recipe.difference(saved["recipe"], given))
    if config.train.compile == "auto":
        config.train.compile = processes.from_leader(
            team,
            lambda: (
                saved["compile"] if saved else compiling_pays(config, solves=task.objective.solves)
            ),
        )
    model = initial_model(config, task.columns, task.transform, task.dtype)
    trainer = _build_trainer(config, task, model, budget, team)
    if saved is not None:
        before, now = saved["trainer"]["log"][0]["validation_loss"], trainer.judge(gap=False).loss
        recipe.refuse_to_resume(folder, recipe.difference_in_loss(before, now))
        trainer.load_state_dict(saved["trainer"])
    return Job(config, task, model, trainer, given)


def _build_trainer(
    config: Config, task: Task, model: Model, budget: Budget, team: ProcessGroup
) -> Trainer:
    dtype, objective = getattr(torch, config.dtype), task.objective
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
    generator = torch.Generator(config.device).manual_seed(config.seed)
    optimizer = _OPTIMIZERS[config.train.optimizer](
        flow.parameters(), momentum=config.train.momentum, weight_decay=config.train.weight_decay
    )
    validator = Validator(
        flow,
        objective,
        building.converged_solver(dtype),
        share=config.train.average_share,
        span=config.train.average_steps,
        # Validation makes too few calls to repay torch.compile.
        compile=flow.compiled and validation_is_fused(config),
    )
    anneals = config.objective.kind == "reverse_kl"
    return Trainer(
        Descent(flow, objective, optimizer, generator, team),
        validator,
        budget,
        config.train,
        add_solver_steps=config.solver.steps == "auto",
        stalls_count_from=config.objective.annealing if anneals else 0.0,
    )
