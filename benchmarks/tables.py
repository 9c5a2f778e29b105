"""The three UCI tables of the density benchmarks, and what those benchmarks share."""

import argparse
import multiprocessing
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch

import cnf
from cnf.errors import Notice


class Source(NamedTuple):
    title: str
    file: str
    separator: str
    drop: tuple[str, ...]


_NOT_MODELLED = ("subject#", "age", "sex", "Jitter(%)", "Jitter:DDP", "Shimmer", "Shimmer:DDA")
TABLES = {
    "red": Source("Red wine", "winequality-red.csv", ";", ("quality",)),
    "white": Source("White wine", "winequality-white.csv", ";", ("quality",)),
    "parkinsons": Source("Parkinsons", "parkinsons_updrs.data", ",", _NOT_MODELLED),
}


def read(folder: Path, name: str) -> pd.DataFrame:
    source = TABLES[name]
    return pd.read_csv(folder / source.file, sep=source.separator).drop(columns=list(source.drop))


def folds(table: pd.DataFrame) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
    """Return the seen and the test rows of each of ten folds."""
    parts = np.array_split(np.random.default_rng(0).permutation(len(table)), 10)
    return [(table.drop(index=table.index[part]), table.iloc[part]) for part in parts]


@contextmanager
def trained(seen: pd.DataFrame, data: dict[str, Any], **sections: Any) -> Iterator[cnf.Run]:
    """Train on all these rows, but for those that the run keeps for validation.

    The run's figures, which take seconds and which nobody would see, are not drawn.
    """
    undrawn = mock.patch("cnf.experiment.train.draw_figures")
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(), undrawn:
        warnings.simplefilter("ignore", Notice)
        config = {"data": {"path": seen, "test": 0, **data}, "device": "cpu", **sections}
        yield cnf.train(config, Path(scratch) / "run")


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=_data_folder, help="the folder of the UCI files")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--quick", action="store_true", help="a trial, whose figures mean nothing")
    return parser


def workers(jobs: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    )


def _data_folder(text: str) -> Path:
    files = [source.file for source in TABLES.values()]
    if not any((Path(text) / file).is_file() for file in files):
        raise argparse.ArgumentTypeError(f"{text} holds none of {', '.join(files)}")
    return Path(text)
