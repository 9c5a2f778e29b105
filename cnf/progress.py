"""A progress bar that only a person at a terminal or in a notebook ever sees."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

Report = Callable[[float, str], None]

_REFRESHES_A_SECOND = 4


def progress_bar(title: str) -> AbstractContextManager[Report]:
    """A progress bar, as a scope that gives `report(fraction_done, status)`. It then vanishes."""
    console = Console(stderr=True)
    if console.is_jupyter:
        return _in_notebook(title)
    if sys.stderr is not None and sys.stderr.isatty():
        return _in_terminal(title, console)
    return nullcontext(lambda fraction, status: None)


@contextmanager
def _in_terminal(title: str, console: Console) -> Iterator[Report]:
    columns = [TextColumn(title), BarColumn(20), TaskProgressColumn(), TimeElapsedColumn()]
    with Progress(
        *columns,
        TextColumn("{task.description}"),
        console=console,
        refresh_per_second=_REFRESHES_A_SECOND,
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda fraction, status: bar.update(task, completed=fraction, description=status)


@contextmanager
def _in_notebook(title: str) -> Iterator[Report]:
    """Update one output in place, since rich's own bar shows nothing without ipywidgets."""
    blank = {"text/html": "", "text/plain": ""}
    output = import_module("IPython.display").display(blank, raw=True, display_id=True)
    began = due = time.monotonic()

    def report(fraction: float, status: str) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + 1 / _REFRESHES_A_SECOND
            text = f"{fraction:.0%} {timedelta(seconds=int(now - began))} {status}"
            bar = f'{html.escape(title)} <progress value="{fraction:.3f}"></progress> '
            shown = {"text/html": bar + html.escape(text), "text/plain": f"{title} {text}"}
            output.update(shown, raw=True)

    try:
        yield report
    finally:
        output.update(blank, raw=True)
