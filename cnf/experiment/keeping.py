"""What a training writes while it runs: its checkpoints and its log."""

from contextlib import suppress
from typing import Self

from cnf.errors import notify
from cnf.experiment import logbook
from cnf.experiment.destination import Destination
from cnf.experiment.loop import Trainer
from cnf.experiment.recipe import Recipe
from cnf.experiment.train_config import TrainConfig


class Records:
    """A failure to write is announced, and never ends a training: there may be room later."""

    def __init__(
        self, destination: Destination, config: TrainConfig, recipe: Recipe, saved_step: int = 0
    ) -> None:
        self._destination, self._config, self._recipe = destination, config, recipe
        self.saved_step = saved_step
        self._due, self._logged, self._failing = 0.0, 0, False
        self._events: logbook.Events | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._events is not None:
            with suppress(OSError):
                self._events.close()

    def __call__(self, trainer: Trainer, *, now: bool) -> None:
        if trainer.step == trainer.skipped_steps:
            return  # Nothing has been learnt.
        try:
            if now or trainer.budget.elapsed >= self._due:
                self._save(trainer)
            # Until it has a checkpoint, a folder with a log in it would not be known as ours.
            if self.saved_step and len(trainer.log) > self._logged:
                self._log(trainer)
        except OSError as error:
            if not self._failing:
                notify(
                    f"Could not write to {self._destination.folder} ({error.strerror or error}); "
                    f"until it can, --resume goes back to step {self.saved_step:,}."
                )
            self._failing = True

    def _save(self, trainer: Trainer) -> None:
        state = {"recipe": self._recipe, "compile": self._config.compile}
        try:
            self._destination.checkpoints.save(state | {"trainer": trainer.state_dict()})
        finally:
            self._due = trainer.budget.elapsed + self._config.checkpoint_seconds
        self.saved_step, self._failing = trainer.step, False

    def _log(self, trainer: Trainer) -> None:
        self._logged = len(trainer.log)
        self._destination.show_log(logbook.as_csv(trainer.log))
        if self._config.tensorboard:
            self._events = self._events or logbook.Events(self._destination.logs)
            self._events.update(trainer.log)
