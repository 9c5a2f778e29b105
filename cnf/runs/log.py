"""The log of a training: a CSV file, and TensorBoard's events if they are wanted."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cnf.errors import import_extra

LogRow = Mapping[str, float | None]

EVENTS = "tensorboard"
_OURS = ".cnf"


def as_csv(rows: Sequence[LogRow]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def require_tensorboard() -> None:
    import_extra("tensorboard", "tensorboard", "train.tensorboard")


def clear_events(run: Path) -> None:
    for path in _event_files(run):
        path.unlink()
    with suppress(OSError):
        (run / EVENTS).rmdir()


def move_events(source: Path, run: Path) -> None:
    """Put the events of `source`, if it has any, in the place of the run's."""
    if files := _event_files(source):
        clear_events(run)
        (run / EVENTS).mkdir(exist_ok=True)
        for path in files:
            path.replace(run / EVENTS / path.name)
        clear_events(source)


def _event_files(run: Path) -> list[Path]:
    return list((run / EVENTS).glob(f"events.out.tfevents.*{_OURS}"))


class Events:
    """Writes the log as TensorBoard events. It starts anew, to drop steps that a crash undid."""

    def __init__(self, run: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        clear_events(run)
        self._writer: Any = SummaryWriter(run / EVENTS, filename_suffix=_OURS)
        self._written = 0

    def update(self, rows: Sequence[LogRow]) -> None:
        for row in rows[self._written :]:
            for name, value in row.items():
                if name != "step" and value is not None and math.isfinite(value):
                    self._writer.add_scalar(name, value, row["step"])
        self._written = len(rows)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
