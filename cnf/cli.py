"""The `cnf` command. Heavy imports wait inside the commands, so that help comes at once."""

import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from cnf.errors import InputError, Notice, TrainingError

if TYPE_CHECKING:
    from cnf.data.table import TableFormat

app = typer.Typer(
    help="Train continuous normalizing flows, and get exact derivatives of their densities.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class MissingRows(StrEnum):
    refuse = "refuse"
    drop = "drop"


RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder written by `cnf train`.")]
InputTable = Annotated[Path, Argument(metavar="TABLE", help="Rows with the run's columns.")]
OutputTable = Annotated[
    Path, Option(metavar="TABLE", help="The .csv, .tsv, .parquet or .xlsx file to write.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out names.")]
Time = Annotated[float | None, Option("--time", help="The flow's time; by default its end.")]
Separator = Annotated[
    str | None, Option(help="The table's separator: comma, semicolon, tab, space or a character.")
]
Decimal = Annotated[str | None, Option(help="The table's decimal mark: point or comma.")]
Header = Annotated[bool | None, Option(help="Whether the table has a line of column names.")]
SkipLines = Annotated[int, Option(min=0, max=10**9, help="Lines to ignore at the table's top.")]
Encoding = Annotated[str | None, Option(help="The table's text encoding, such as cp1251.")]
Sheet = Annotated[str | None, Option(help="A workbook's sheet, by name or counted from 1.")]
Missing = Annotated[
    MissingRows, Option(case_sensitive=False, help="What becomes of rows with missing values.")
]


@app.command()
def init(
    source: Annotated[
        str | None, Argument(metavar="[EXAMPLE|TABLE]", help="Without one, list the examples.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="CONFIG", help="The file to write; by default NAME.yaml.")
    ] = None,
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_lines: SkipLines = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
) -> None:
    """Write an example config, or one for your table."""
    with _plain_failures():
        from cnf.experiment.starters import list_examples, write_starter

        form = _format(separator, decimal, header, skip_lines, encoding, sheet)
        print(list_examples() if source is None else write_starter(source, form, out))


@app.command()
def train(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=500.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run's folder; by default a new one in runs/.")
    ] = None,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last checkpoint in the run's folder.")
    ] = False,
) -> None:
    """Train a flow, and save it as a run."""
    speaks = os.environ.get("RANK", "0") == "0"  # torchrun starts the command in every process
    with _plain_failures(notes=speaks):
        from cnf.experiment.config_file import load_config

        settings = load_config(config, overrides or ())

        from cnf.experiment.commands import report_training
        from cnf.experiment.training import run_training

        run = run_training(settings, out, name=config.stem, overwrite=overwrite, resume=resume)
        if speaks:
            print(report_training(run))


@app.command()
def evaluate(
    run: RunFolder,
    table: Annotated[
        Path | None, Argument(metavar="[TABLE]", help="By default, the run's held-out rows.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_lines: SkipLines = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    missing: Missing = MissingRows.refuse,
) -> None:
    """Print the mean log-density, or the errors of an equation's solution."""
    with _plain_failures():
        from cnf.experiment import commands

        form = _format(separator, decimal, header, skip_lines, encoding, sheet, missing)
        print(commands.evaluate(run, table, form, as_json=as_json))


def _add_annotating_command(name: str, summary: str, *, derivatives: bool) -> None:
    @app.command(name, help=summary)
    def annotate(
        run: RunFolder,
        table: InputTable,
        out: OutputTable,
        time: Time = None,
        overwrite: Overwrite = False,
        separator: Separator = None,
        decimal: Decimal = None,
        header: Header = None,
        skip_lines: SkipLines = 0,
        encoding: Encoding = None,
        sheet: Sheet = None,
        missing: Missing = MissingRows.refuse,
    ) -> None:
        with _plain_failures():
            from cnf.experiment import commands

            form = _format(separator, decimal, header, skip_lines, encoding, sheet, missing)
            print(
                commands.annotate(
                    run, table, form, out, t=time, derivatives=derivatives, overwrite=overwrite
                )
            )


_add_annotating_command("log-prob", "Add each row's log-density to a table.", derivatives=False)
_add_annotating_command(
    "derivatives", "Add each row's log-density, score and Laplacians.", derivatives=True
)


@app.command()
def sample(
    run: RunFolder,
    n: Annotated[int, Option("-n", min=1, max=10**9, help="How many, for each row of --context.")],
    out: OutputTable,
    context: Annotated[
        Path | None, Option(metavar="TABLE", help="Rows with a conditional run's context columns.")
    ] = None,
    time: Time = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Draw the same rows every time.")
    ] = None,
    overwrite: Overwrite = False,
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_lines: SkipLines = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    missing: Missing = MissingRows.refuse,
) -> None:
    """Draw new rows from a run."""
    with _plain_failures():
        from cnf.experiment import commands

        form = _format(separator, decimal, header, skip_lines, encoding, sheet, missing)
        print(commands.sample(run, n, context, form, out, t=time, seed=seed, overwrite=overwrite))


@app.command()
def plot(run: RunFolder) -> None:
    """Draw a run's figures again, in its folder."""
    with _plain_failures():
        from cnf.experiment.figures import draw_figures
        from cnf.experiment.run import Run

        for path in draw_figures(Run.open(run)):
            print(f"Figure: {path}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of configs, for editors."""
    from cnf.experiment.schema import config_schema

    print(json.dumps(config_schema(), indent=2))


def _format(*options: Any) -> "TableFormat":
    from cnf.data.table import TableFormat

    return TableFormat(*options)


@contextmanager
def _plain_failures(*, notes: bool = True) -> Iterator[None]:
    """Print warnings, and failures that are not our bugs, as one line each on standard error."""
    with warnings.catch_warnings():
        warnings.simplefilter("always" if notes else "ignore", Notice)
        warnings.showwarning = lambda message, *_, **__: print(f"Note: {message}", file=sys.stderr)
        try:
            yield
        except KeyboardInterrupt as interrupt:
            _fail(str(interrupt) or "Interrupted.", 130)
        except (InputError, TrainingError) as error:
            _fail(f"Error: {error}")
        except BrokenPipeError:
            raise  # the reader has seen enough, and typer leaves quietly
        except OSError as error:
            place = f" on {error.filename}" if error.filename else ""
            _fail(f"Error: {error.strerror or error}{place}; check free space and permissions.")
        except (MemoryError, RuntimeError) as error:
            if _is_out_of_memory(error):
                _fail("Error: out of memory; lower train.batch_size, model.hidden or the rows.")
            from solvers import SolverError

            if isinstance(error, SolverError):
                _fail(f"Error: {error}")
            raise


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "out of memory")  # torch's words on the CPU and on CUDA
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for paths under an ASCII locale
    # A scheduler's request to stop is then handled like Ctrl-C, so no partial file stays.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="cnf")
    finally:
        signal.signal(signal.SIGTERM, previous)
