"""`cnf.train`: from a config to a run folder."""

import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from cnf.config.loading import ConfigSource, load_config
from cnf.config.root import Config
from cnf.errors import FunctionError, InputError, Notice, TrainingError, as_clause, notify, option
from cnf.experiment.callback import Callback, Watcher, check_callback
from cnf.experiment.job import TrainingJob, prepare, training_scope
from cnf.experiment.resume import request_of
from cnf.experiment.saving import Checkpointer, is_saved_whole, write_report, write_run
from cnf.objectives.distributed import ProcessGroup
from cnf.progress import progress_bar
from cnf.runs import checkpoints, log
from cnf.runs import format as layout
from cnf.runs.run import Run
from cnf.runs.writer import Destination
from cnf.tasks.figures import draw_figures
from cnf.training import distributed
from cnf.training.base import Status, Trainer
from cnf.training.schedule import Budget
from cnf.training.signals import StopRequest

_NEEDED_TO_OPEN = (layout.MANIFEST, layout.WEIGHTS, layout.CONFIG, layout.METRICS, layout.LOG)


class _SentRun(NamedTuple):
    """A run as the first process sends it to the others."""

    folder: Path
    config: dict[str, Any]
    files: dict[str, bytes]


def train(
    config: ConfigSource,
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    callback: Callback | None = None,
) -> Run:
    """Train the flow that a config describes, save it in `out`, and return the run.

    After Ctrl-C, a checkpoint and the best weights so far are saved before the KeyboardInterrupt
    goes on. Under `torchrun`, the processes share the training if all of them make the same call.

    Args:
        config: A YAML file, or a dict. A dict's `data.path` may be a data frame, an array or a
            tensor, and it may hold functions, modules and a base in place of their names.
        out: The run's folder; by default a fresh one under `runs/`.
        overwrite: Replace the run in `out`, once the new one has finished.
        resume: Continue from the last checkpoint, if there is one.
        callback: Called as `callback(row, flow)` at each validation, with that row of the log and a
            copy of the validated flow. If it returns True, training ends there.

    Raises:
        InputError: If the config, its table or `out` cannot be used.
        TrainingError: If training diverges, or a function of the config's raises or turns NaN in
            it. The best weights so far are saved.
    """
    name = None if isinstance(config, Mapping) else Path(str(config)).stem
    check_callback(callback)
    options: dict[str, Any] = {"overwrite": overwrite, "resume": resume, "callback": callback}
    return run_training(load_config(config), out, name=name, may_go_alone=True, **options)


def run_training(
    config: Config,
    out: str | os.PathLike[str] | None,
    *,
    name: str | None,
    overwrite: bool,
    resume: bool = False,
    may_go_alone: bool = False,
    callback: Callback | None = None,
) -> Run:
    """Train on a config that has been read. `name` is that of the folder if `out` gives none.

    With `may_go_alone`, a process under `torchrun` shares the training only with those that ask
    for the same one.
    """
    group, device = distributed.join(
        config.device, request_of(config, out) if may_go_alone else None
    )
    budget, stop = Budget(config.train.steps, config.train.seconds), StopRequest()
    name = name or (config.data and config.data.toy) or "run"
    destination: Destination | None = None

    def claim() -> tuple[Path, bytes | None]:
        nonlocal destination
        if config.train.tensorboard:
            log.require_tensorboard()
        destination = scope.enter_context(
            Destination(out, name, overwrite=overwrite, resume=resume)
        )
        return destination.folder, destination.last_checkpoint() if resume else None

    with training_scope(), ExitStack() as scope:
        folder, saved = distributed.from_leader(group, claim)
        checkpoint = checkpoints.decode(saved) if saved else None
        job = prepare(config, budget, group, folder, checkpoint, device)
        if destination is None:
            return _follow(job, group, stop)
        if resume:
            print(f"resuming from step {job.trainer.step}", flush=True)
        try:
            return _lead(job, group, stop, destination, callback)
        except KeyboardInterrupt as interrupt:
            stop.honour(interrupt)


def _lead(
    job: TrainingJob,
    group: ProcessGroup,
    stop: StopRequest,
    destination: Destination,
    callback: Callback | None,
) -> Run:
    """Train as the only process, or as the first, which does all the writing."""
    trainer = job.trainer
    checkpointer = Checkpointer(destination, job)
    trainer.watcher = watcher = Watcher(callback, job)
    with stop:
        with checkpointer, progress_bar("Training") as report:
            try:
                status = trainer.fit(report, checkpointer, lambda: stop.poll() or watcher.stops)
            except FunctionError as error:
                if group.size > 1:
                    raise  # The others are in the middle of an exchange.
                status, trainer.failure = "failed", error
        if status == "interrupted" and watcher.stops and not (stop or watcher.error):
            status = "finished"

        def conclude() -> Run:
            if watcher.error is not None:
                with suppress(KeyboardInterrupt, TrainingError):
                    _conclude(job, status, stop, destination, checkpointer.saved_step)
                raise watcher.error
            earlier = _already_saved(job, destination) if status == "finished" else None
            if earlier is None:
                return _conclude(job, status, stop, destination, checkpointer.saved_step)
            notify(
                f"The run in {destination.folder} had finished already; "
                f"to train on, raise train.{trainer.limit_reached()}."
            )
            if (
                job.task.config.train.figures
                and not (earlier.folder / layout.DENSITY_FIGURE).exists()
            ):
                draw_figures(earlier)
            return earlier

        return _send_run(group, conclude)


def _follow(job: TrainingJob, group: ProcessGroup, stop: StopRequest) -> Run:
    """Train as one of the other processes, and get the run from the first."""
    try:
        with stop:
            job.trainer.fit(lambda *_: None, lambda trainer, now: None, stop.poll)
            return _receive_run(group, job.open_run)
    except KeyboardInterrupt as interrupt:
        stop.honour(interrupt)


def _send_run(group: ProcessGroup, conclude: Callable[[], Run]) -> Run:
    """Make the run, and give the other processes its files, since they may not see the folder."""
    made: list[Run] = []

    def pack() -> _SentRun | None:
        made.append(run := conclude())
        if group.size == 1:
            return None
        files = {name: (run.folder / name).read_bytes() for name in _NEEDED_TO_OPEN}
        return _SentRun(run.folder, run.config, files)

    distributed.from_leader(group, pack)
    return made[0]


def _receive_run(group: ProcessGroup, open_run: Callable[[Path], Run]) -> Run:
    """Open the run whose files `_send_run` gives."""
    sent = distributed.from_leader(group, lambda: _SentRun(Path(), {}, {}))
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in sent.files.items():
            Path(scratch, name).write_bytes(content)
        run = open_run(Path(scratch))
    run.folder, run.config = sent.folder, sent.config
    return run


def _already_saved(job: TrainingJob, destination: Destination) -> Run | None:
    """Return the folder's run, if it is whole and this finished training has added no step."""
    if destination.holds_own_run:
        with suppress(InputError), warnings.catch_warnings():  # A damaged run is written again.
            warnings.simplefilter("ignore", Notice)
            if is_saved_whole(run := job.open_run(destination.folder), job):
                return run
    return None


def _conclude(
    job: TrainingJob, status: Status, stop: StopRequest, destination: Destination, saved_step: int
) -> Run:
    """Publish the run with its report and figures, and raise unless the training finished."""
    trainer = job.trainer
    again = f"; {option('resume', True)} goes on from step {saved_step:,}" if saved_step else ""
    doomed = status in ("diverged", "failed") and saved_step
    if status != "finished" and trainer.best_step == 0:
        if doomed and not destination.holds_own_run:
            destination.discard()
        raise _failure(status, trainer, "nothing had been learnt, so no run was saved", again)
    try:
        folder = destination.publish(
            lambda staged: write_run(staged, job, status), finished=status == "finished"
        )
    except OSError:
        if saved_step:
            notify(f"The run could not be saved{again}.")
        raise
    if doomed and not destination.holds_own_run:
        destination.discard()  # so that --resume goes on with the run that stays
    kept = f"the best weights so far are in {folder}"
    if status == "finished" and stop:
        raise _failure("interrupted", trainer, kept, again)
    stop.release()
    if status == "failed":
        raise _failure(status, trainer, kept, again)
    try:
        run = write_report(folder, job)
        if status == "finished":
            if not job.task.config.train.tensorboard:
                log.clear_events(folder)
            for doubt in trainer.doubts():
                notify(doubt)
            solution = run.metrics.get("solution") or {}
            if trainer.finished and not solution.get("converged") and (gain := trainer.late_gain()):
                notify(
                    "The flow was still improving when its budget ended: the validation loss fell "
                    f"by {gain:.2g} in the second half; raise train.{trainer.limit_reached()}."
                )
            if job.task.config.train.figures:
                draw_figures(run)
            if advice := solution.get("advice"):
                notify(f"The run has not converged. {advice}")
            return run
    except KeyboardInterrupt:
        raise _failure("interrupted", trainer, kept, again) from None
    except FunctionError as error:
        raise TrainingError(f"The run could not be evaluated ({kept}). {error}") from error
    raise _failure(status, trainer, kept, again)


def _failure(status: Status, trainer: Trainer, outcome: str, again: str) -> BaseException:
    if status == "interrupted":
        return KeyboardInterrupt(f"Interrupted at step {trainer.step:,}; {outcome}{again}.")
    if trainer.failure is not None:
        stopped = f"Training stopped at step {trainer.step:,} ({outcome})"
        error = TrainingError(f"{stopped}, because {as_clause(trainer.failure)}.")
        error.__cause__ = trainer.failure.__cause__
        return error
    return TrainingError(
        f"Training stopped at step {trainer.step:,} because {trainer.diagnosis} ({outcome}); "
        "lower train.learning_rate, or allow more solver.steps or solver.max_steps."
    )
