"""The run folder's format: its files, and reading them without running anything from them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, Field, model_validator
from safetensors import SafetensorError

from cnf.config.fields import NetworkConfig
from cnf.config.model import BlocksConfig, ModelConfig
from cnf.data.columns import Columns
from cnf.data.files import atomic_write
from cnf.errors import InputError

FORMAT = 3
KIND = "cnf-toolkit run"

MANIFEST = "run.json"
CONFIG = "config.yaml"
WEIGHTS = "weights.safetensors"
DATA = "data.safetensors"
LOG = "log.csv"
METRICS = "metrics.json"
DENSITY_FIGURE = "density.png"
TRAINING_FIGURE = "training.png"
CHECKPOINTS = "checkpoints"
# The manifest is last: a folder becomes a run when it arrives.
FILES = (CONFIG, WEIGHTS, DATA, LOG, METRICS, DENSITY_FIGURE, TRAINING_FIGURE, MANIFEST)

_MOST_WHITENED_COLUMNS = 1000  # by `warp`, as the cost grows with their cube


class BlockSpan(BaseModel):
    """A block that is an `MLP` on its own span of time, from the last one's end to `t1`."""

    t1: float
    hidden: list[int]


class Architecture(BlocksConfig):
    """The shape of a saved flow: its blocks, and the stages of its transform."""

    whiten: bool
    warp: bool
    spans: list[BlockSpan] | None
    """Each block's own end and widths, if training chose them. Otherwise all are alike."""
    scale: float = Field(gt=0)
    """The least spread of a coordinate in the flow's space, if it is known to be under 1."""

    @classmethod
    def of(cls, model: ModelConfig, dim: int) -> Self:
        """Return the architecture that a resolved config asks for."""
        kind = model.transform.kind
        whiten = kind == "whiten" or (kind == "warp" and dim <= _MOST_WHITENED_COLUMNS)
        shared = {key: getattr(model, key) for key in BlocksConfig.model_fields}
        return cls(**shared, whiten=whiten, warp=kind == "warp", spans=None, scale=1.0)

    @model_validator(mode="after")
    def _takes_no_default(self) -> Self:
        """A config's defaults may move, and a saved flow must not move with them."""
        if missing := NetworkConfig.model_fields.keys() - self.model_fields_set:
            raise ValueError(f"{sorted(missing)} are missing")
        return self

    def transform_options(self, columns: Columns) -> dict[str, Any]:
        """Return the keyword arguments of the flow's `ColumnTransform`."""
        lower, upper = zip(*(column.bounds for column in columns.modelled), strict=True)
        stages = {"whiten": self.whiten, "warp": self.warp}
        return {"lower": list(lower), "upper": list(upper), **stages}


class GaussianBase(BaseModel):
    kind: Literal["gaussian"] = "gaussian"
    mean: list[float]
    scale: list[float]
    correlation_root: list[list[float]] | None


class MixtureBase(BaseModel):
    kind: Literal["mixture"] = "mixture"
    means: list[list[float]]
    scale: list[float]
    weights: list[float]


class RunBase(BaseModel):
    """An earlier run's `run.json`. Its weights are among this run's, under `base.`."""

    kind: Literal["run"] = "run"
    manifest: dict[str, Any]


class OwnBase(BaseModel):
    """The user's own base. Its name is only shown, and never imported."""

    kind: Literal["own"] = "own"
    source: str


Base = Annotated[GaussianBase | MixtureBase | RunBase | OwnBase, Field(discriminator="kind")]


class Manifest(BaseModel):
    """The content of `run.json`: with the weights, all that is needed to rebuild the density."""

    kind: str = KIND
    format: int = FORMAT
    written_by: str
    dtype: Literal["float32", "float64"]
    model: Architecture
    columns: Columns
    base: Base | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, plain: dict[str, Any]) -> dict[str, Any]:
        if plain.get("format") == 1:
            plain = {**plain, "format": 2, "model": {**plain["model"], "warp": False}}
        if plain.get("format") == 2:
            plain = {**plain, "format": 3, "model": {**plain["model"], "spans": None, "scale": 1}}
        return plain


def is_run(folder: Path) -> bool:
    try:
        return json.loads((folder / MANIFEST).read_bytes())["kind"] == KIND
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_manifest(folder: Path) -> Manifest:
    if not folder.exists():
        raise InputError(f"There is no run at {folder}; give the folder that `cnf train` wrote.")
    if not (folder / MANIFEST).is_file():
        if (folder / CHECKPOINTS).is_dir():
            raise InputError(
                f"The training in {folder} has not finished; wait for it or, if it was stopped, "
                "give the same `cnf train` command again with --resume."
            )
        raise InputError(
            f"{folder} is not a run, as it holds no {MANIFEST}; "
            "give the folder that `cnf train` wrote."
        )
    with reading(folder / MANIFEST) as path:
        plain = json.loads(path.read_bytes())
        version = plain["format"]
        newer = plain["kind"] == KIND and version > FORMAT
        manifest = None if newer else Manifest.model_validate(plain)
    if manifest is None:
        raise InputError(
            f"{folder} has run format {version}, and this release reads up to {FORMAT}; "
            "upgrade cnf-toolkit."
        )
    return manifest


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turn whatever goes wrong with one of a run's files into a sentence that names it."""
    remedy = "restore it from a copy of the run, or train again."
    if not path.is_file():
        raise InputError(f"{path} is missing; {remedy}")
    try:
        yield path
    except (
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
        SafetensorError,
        yaml.YAMLError,
    ) as error:
        raise InputError(f"{path} is damaged or belongs to another run; {remedy}") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    with atomic_write(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")
