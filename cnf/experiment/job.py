"""Setting up a training from a config: new, or as a checkpoint left it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cnf.calculus.tape import outside_inference_mode
from cnf.calculus.user_functions import naming_failures
from cnf.config.fields import MLP_KEYS
from cnf.config.limits import require_usable_numbers
from cnf.config.root import Config, find_device
from cnf.errors import InputError, Notice, as_clause, notify
from cnf.experiment import resume
from cnf.experiment.auto_compile import compiling_pays
from cnf.flow.backends import builds_quickly
from cnf.flow.model import CNF
from cnf.objectives.distributed import ProcessGroup
from cnf.runs.builder import initial_flow
from cnf.runs.checkpoints import State
from cnf.runs.reader import own_field
from cnf.runs.run import Run
from cnf.runs.saved_flow import SavedFlow, converged_solver
from cnf.tasks import task_class
from cnf.tasks.base import Task
from cnf.training.base import Trainer
from cnf.training.distributed import from_leader
from cnf.training.natural_gradient import NaturalDescent, NaturalGradient
from cnf.training.optimizers import OPTIMIZERS
from cnf.training.schedule import Budget
from cnf.training.trainer import Descent, DescentTrainer
from cnf.training.validation import Validator


@dataclass(frozen=True)
class TrainingJob:
    """A task with its trainer. A descent trains the very blocks that `saved` holds."""

    task: Task
    saved: SavedFlow
    trainer: Trainer
    fingerprint: resume.Fingerprint
    first_weights: State | None
    """Those of the user's own modules, which need not come out the same when built again."""
    device: str
    """The device as the user hears of it: `auto` for a GPU that was not asked for by name."""
    initial_loss: float | None
    """The untrained flow's loss on this device, if the training was resumed."""

    @property
    def config(self) -> Config:
        """The config to save, which names no GPU that the user did not."""
        return self.task.config.replace(device=self.device)

    def result(self) -> SavedFlow:
        """Return the flow as it is to be saved now."""
        fitted = self.trainer.fitted()
        return self.saved if fitted is None else self.saved.reshaped(*fitted)

    def open_run(self, folder: Path) -> Run:
        field: Any = own_field(self.task.config)
        return Run.open(folder, self.device, base=self.result().own_base, field=field)


@contextmanager
def training_scope() -> Iterator[None]:
    """Record gradients whatever the caller's mode, and name the user's functions that fail."""
    with outside_inference_mode(), torch.enable_grad(), naming_failures():
        yield


def prepare(
    config: Config,
    budget: Budget,
    group: ProcessGroup,
    folder: Path,
    checkpoint: State | None,
    device: torch.device | None = None,
) -> TrainingJob:
    """Return the job that a config asks for, and refuse a checkpoint made with another.

    `device` is this process's own, among those that the config allows.
    """
    require_usable_numbers(config)
    if checkpoint is not None:
        config = resume.as_begun(config, checkpoint["recipe"])
    if own_field(config) and (idle := sorted(config.model.model_fields_set & {*MLP_KEYS})):
        notify(f"model.{idle[0]} has no effect on your own field, which takes its `parameters`.")
    asked, device = config.device, device or find_device(config.device)
    kind = task_class(config.objective.kind, data=config.data is not None)
    task = kind(config.replace(device=str(device)))
    fingerprint = _checked_fingerprint(task, group, folder, checkpoint)
    try:
        saved, flow = _first_flow(task)
    except InputError as error:
        if asked != "auto" or device.type == "cpu":
            raise
        # The user's code may hold CPU tensors. If the device is not at fault, this raises again.
        with warnings.catch_warnings(action="ignore", category=Notice):  # which were given above
            task = kind(config.replace(device="cpu"))
        fingerprint = _checked_fingerprint(task, group, folder, checkpoint)
        saved, flow = _first_flow(task)
        notify(f"Training on the CPU, because on the GPU {as_clause(error)}.")
    config = task.config
    budget.steps, budget.seconds = config.train.steps, config.train.seconds
    now_on = resume.device_of(fingerprint)
    was_on = now_on if checkpoint is None else resume.device_of(checkpoint["recipe"])
    saved.manifest.columns, first = task.columns, None  # as preparing the flow has left them
    if own_field(config) or hasattr(flow, "loss"):
        first = _agreed_first_weights(flow, group, folder, checkpoint)
    trainer = task.own_trainer(flow, budget, group)

    def compiles() -> bool:
        if config.train.compile != "auto":
            return config.train.compile
        if checkpoint is not None and was_on == now_on:
            return checkpoint["compile"]
        return compiling_pays(config.train, flow, None if trainer else task.objective)

    task.config = config.replace(train=config.train.replace(compile=from_leader(group, compiles)))
    trainer = trainer or _descent_trainer(task, flow, budget, group)
    trainer.compiled = task.config.train.compile is True
    loss = None if checkpoint is None else _resume(trainer, folder, checkpoint, was_on != now_on)
    if was_on != now_on and not trainer.finished:
        notify(f"The training moves from {was_on} to {now_on}, whose random numbers differ.")
    shown = "cpu" if now_on == "cpu" else asked
    return TrainingJob(task, saved, trainer, fingerprint, first, shown, loss)


def _checked_fingerprint(
    task: Task, group: ProcessGroup, folder: Path, checkpoint: State | None
) -> resume.Fingerprint:
    own = resume.fingerprint_of(task)
    if change := resume.difference(from_leader(group, lambda: own), own):
        raise InputError(f"Between process 0 and process {group.rank}, {change}; make them alike.")
    if checkpoint is not None:
        resume.refuse_to_resume(folder, resume.difference_on_resuming(checkpoint["recipe"], own))
    return own


def _resume(trainer: Trainer, folder: Path, checkpoint: State, moved: bool) -> float:
    """Load a checkpoint into an untrained trainer, and return the loss that it had before."""
    now = trainer.initial_loss()
    if not moved:  # or else the loss is of other samples
        before = checkpoint.get("initial_loss") or trainer.initial_loss(checkpoint["trainer"])
        resume.refuse_to_resume(folder, resume.difference_in_loss(before, now))
    trainer.load_state_dict(checkpoint["trainer"])
    if moved and not trainer.finished:
        trainer.revalidate()
    return now


def _first_flow(task: Task) -> tuple[SavedFlow, CNF]:
    """Return the untrained flow as it is saved and as it is trained, with its code tried out."""
    config = task.config
    saved = initial_flow(config, task.columns, task.transform, task.dtype, task.start)
    flow = saved.assembled(
        saved.weights.blocks,
        base=saved.base(),
        solver=config.solver.build(task.first_solver_steps),
        trace=config.trace.build(),
    ).to(config.device, getattr(torch, config.dtype))
    task.prepare(flow)
    return saved, flow


def _agreed_first_weights(
    flow: CNF, group: ProcessGroup, folder: Path, checkpoint: State | None
) -> State:
    """Give a flow the first weights of the training that it resumes, or of the first process."""
    own = {name: value.to("cpu", copy=True) for name, value in flow.state_dict().items()}
    first = from_leader(group, lambda: own) if checkpoint is None else checkpoint["first"] or {}
    try:
        flow.load_state_dict(first)
    except RuntimeError:
        resume.refuse_to_resume(folder, "its weights no longer fit model.field or objective.loss")
    return first


def _descent_trainer(task: Task, flow: CNF, budget: Budget, group: ProcessGroup) -> Trainer:
    config, train, objective = task.config, task.config.train, task.objective
    flow.compiled = train.compile is True
    generator = torch.Generator(config.device).manual_seed(config.seed)
    weights = [weight for weight in flow.parameters() if weight.requires_grad]
    natural = train.optimizer == "natural"
    kind = NaturalGradient if natural else OPTIMIZERS[train.optimizer]
    optimizer = kind(weights, momentum=train.momentum, weight_decay=train.weight_decay)
    validator = Validator(
        flow,
        objective,
        converged_solver(getattr(torch, config.dtype)),
        fraction=train.average_share,
        span=train.average_steps,
        # Validation makes too few calls to repay a slow build.
        compile=flow.compiled and builds_quickly(flow, objective.validation_jobs),
    )
    return DescentTrainer(
        (NaturalDescent if natural else Descent)(flow, objective, optimizer, generator, group),
        validator,
        budget,
        train,
        add_solver_steps=config.solver.steps == "auto",
        stalls_count_from=task.annealing,
    )
