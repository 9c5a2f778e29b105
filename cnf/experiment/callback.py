"""The user's callback(row, flow), which hears of each validation and may stop the training."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from cnf.errors import InputError
from cnf.experiment.job import TrainingJob
from cnf.flow.model import CNF
from cnf.training.base import LogRow

Callback = Callable[[LogRow, CNF], Any]


class Watcher:
    """Calls the callback with copies. What it raises is kept, so that training can save first."""

    def __init__(self, callback: Callback | None, job: TrainingJob) -> None:
        self._callback, self._job = callback, job
        self.stops = False
        self.error: Exception | None = None

    def __call__(self, row: LogRow) -> None:
        if self._callback is None or self.stops:
            return
        flow, validated = self._job.result().flow(), self._job.trainer.validated()
        if validated is not None:
            flow.field.load_state_dict(validated.field.state_dict())
            if hasattr(validated, "loss"):
                flow.loss = copy.deepcopy(validated.loss)
        if self._job.device == "auto":
            flow.cpu()
        try:
            answer = self._callback(dict(row), flow)
            # Not any value that is true: the last call in a lambda often returns something.
            self.stops = (answer.tolist() if hasattr(answer, "tolist") else answer) is True
        except Exception as error:
            self.stops, self.error = True, error


def check_callback(callback: Callback | None) -> None:
    try:
        if callback is not None:
            inspect.signature(callback).bind(None, None)
    except ValueError:  # a built-in that does not say
        pass
    except TypeError:
        raise InputError("callback cannot be called as callback(row, flow); make it so.") from None
