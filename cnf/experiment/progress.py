"""A progress bar that only a person at a terminal or in a notebook ever sees."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

Report = Callable[[float, str], None]


@contextmanager
def progress_bar(title: str) -> Iterator[Report]:
    """Yield `report(share_done, status)`."""
    console = Console(stderr=True)
    if not (console.is_jupyter or (sys.stderr is not None and sys.stderr.isatty())):
        yield lambda share, status: None
        return
    columns = [TextColumn(title), BarColumn(20), TaskProgressColumn(), TimeElapsedColumn()]
    with Progress(
        *columns,
        TextColumn("{task.description}"),
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda share, status: bar.update(task, completed=share, description=status)
