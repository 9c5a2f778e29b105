"""The command line's arguments. Heavy imports wait inside the commands, to keep help quick."""

import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from cnf.errors import InputError, Notice, TrainingError, on_command_line
from cnf.scopes import holding

if TYPE_CHECKING:
    from cnf.data.options import TableFormat
    from cnf.runs.run import Run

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

# The options that make a `TableFormat`, each with its type, its declaration and its default.
_TABLE_OPTIONS: dict[str, tuple[Any, Any, Any]] = {
    "separator": (
        str | None,
        Option(help="The table's separator: comma, semicolon, tab, space or a character."),
        None,
    ),
    "decimal": (str | None, Option(help="The table's decimal mark: point or comma."), None),
    "header": (bool | None, Option(help="Whether the table has a line of column names."), None),
    "skip_lines": (int, Option(min=0, max=10**9, help="Lines to ignore at the table's top."), 0),
    "encoding": (str | None, Option(help="The table's text encoding, such as cp1251."), None),
    "sheet": (str | None, Option(help="A workbook's sheet, by name or counted from 1."), None),
    "missing": (
        MissingRows,
        Option(case_sensitive=False, help="What becomes of rows with missing values."),
        MissingRows.refuse,
    ),
}


# The options that say how to open a run, beside its folder.
_RUN_OPTIONS: dict[str, tuple[Any, Any, Any]] = {
    name: (
        str | None,
        Option(metavar="FILE.py:NAME", help=f"The run's {name}, if it is yours."),
        None,
    )
    for name in ("field", "base")
} | {"device": (str, Option(help="Where to solve: cpu, cuda, cuda:N or auto."), "cpu")}


def _command(
    name: str | None = None, summary: str | None = None, *, without: Sequence[str] = ()
) -> Callable[[Callable[..., str]], None]:
    """Add a command that prints what it returns.

    One that takes a `form` gets the table options as that, and one that takes a `run` gets it open.
    """

    def add(command: Callable[..., str]) -> None:
        own = dict(signature(command).parameters)
        of_run = _RUN_OPTIONS if "run" in own else {}
        of_table = _TABLE_OPTIONS if own.pop("form", None) else {}
        of_table = {key: option for key, option in of_table.items() if key not in without}
        if of_run:
            own["run"] = own["run"].replace(annotation=RunFolder)

        def call(**arguments: Any) -> None:
            with _plain_failures():
                from cnf.data.options import TableFormat, format_set_by

                if of_table:
                    arguments["form"] = TableFormat(**{key: arguments.pop(key) for key in of_table})
                if of_run:
                    from cnf.runs.run import Run

                    options = {key: arguments.pop(key) for key in of_run}
                    arguments["run"] = Run.open(arguments["run"], **options)
                with format_set_by("flags"):
                    print(command(**arguments))

        options = [
            Parameter(key, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, how])
            for key, (kind, how, default) in (of_run | of_table).items()
        ]
        call.__signature__ = Signature([*own.values(), *options])  # type: ignore[attr-defined]
        app.command(name or command.__name__, help=summary or command.__doc__)(call)

    return add


@_command(without=["missing"])
def init(
    source: Annotated[
        str | None, Argument(metavar="[EXAMPLE|TABLE]", help="Without one, list the examples.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="CONFIG", help="The file to write; by default NAME.yaml.")
    ] = None,
    *,
    form: "TableFormat",
) -> str:
    """Write an example config, or one for your table."""
    from cnf.cli.init import list_examples, write_starter

    return list_examples() if source is None else write_starter(source, form, out)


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
    device: Annotated[
        str | None,
        Option(help="Where to train: cpu, cuda, cuda:N or auto; by default as in CONFIG."),
    ] = None,
) -> None:
    """Train a flow, and save it as a run."""
    speaks = os.environ.get("RANK", "0") == "0"  # torchrun starts the command in every process
    with _plain_failures(notes=speaks):
        from cnf.calculus.memory import keep_freed_memory
        from cnf.cli.commands import report_training
        from cnf.config.loading import load_config
        from cnf.experiment.train import run_training

        keep_freed_memory()
        settings = load_config(
            config, [*(overrides or ()), *([f"device={device}"] if device else [])]
        )
        run = run_training(settings, out, name=config.stem, overwrite=overwrite, resume=resume)
        if speaks:
            print(report_training(run))


@_command()
def evaluate(
    run: "Run",
    table: Annotated[
        Path | None, Argument(metavar="[TABLE]", help="By default, the run's held-out rows.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    *,
    form: "TableFormat",
) -> str:
    """Print the mean log-density, or the errors of an equation's solution."""
    from cnf.cli import commands

    return commands.evaluate(run, table, form, as_json=as_json)


def _add_annotating_command(name: str, summary: str, *, derivatives: bool) -> None:
    @_command(name, summary)
    def annotate(
        run: "Run",
        table: InputTable,
        out: OutputTable,
        time: Time = None,
        overwrite: Overwrite = False,
        *,
        form: "TableFormat",
    ) -> str:
        from cnf.cli import commands

        return commands.annotate(
            run, table, form, out, t=time, derivatives=derivatives, overwrite=overwrite
        )


_add_annotating_command("log-prob", "Add each row's log-density to a table.", derivatives=False)
_add_annotating_command(
    "derivatives", "Add each row's log-density, score and Laplacians.", derivatives=True
)


@_command()
def sample(
    run: "Run",
    n: Annotated[int, Option("-n", min=1, max=10**9, help="How many, for each row of --context.")],
    out: OutputTable,
    context: Annotated[
        Path | None, Option(metavar="TABLE", help="Rows with a conditional run's context columns.")
    ] = None,
    time: Time = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Draw the same rows every time.")
    ] = None,
    quantize: Annotated[
        bool, Option("--quantize", help="Put dequantised columns back on their grid.")
    ] = False,
    overwrite: Overwrite = False,
    *,
    form: "TableFormat",
) -> str:
    """Draw new rows from a run."""
    from cnf.cli import commands

    return commands.sample(
        run, n, context, form, out, t=time, seed=seed, quantize=quantize, overwrite=overwrite
    )


@_command()
def plot(
    run: "Run",
    column: Annotated[
        list[str] | None,
        Option("--column", "-c", metavar="NAME", help="A column to show; repeat it for each axis."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FIGURE", help="A .png, .pdf or .svg file to draw the fit into instead."),
    ] = None,
    overwrite: Overwrite = False,
) -> str:
    """Draw a run's figures again, in its folder."""
    from cnf.cli import commands

    return commands.plot(run, column or [], out, overwrite=overwrite)


@app.command()
def schema() -> None:
    """Print the JSON Schema of configs, for editors."""
    from cnf.config.json_schema import config_schema

    print(json.dumps(config_schema(), indent=2))


@contextmanager
def _plain_failures(*, notes: bool = True) -> Iterator[None]:
    """Print warnings, and failures that are not our bugs, as one line each on standard error."""
    with warnings.catch_warnings(), holding(on_command_line, True):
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
