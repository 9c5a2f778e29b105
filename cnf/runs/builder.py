"""Building the untrained flow of a config."""

from importlib.metadata import PackageNotFoundError, version

import torch

from cnf.config.fields import OwnFieldConfig
from cnf.config.model import (
    GaussianBaseConfig,
    MixtureBaseConfig,
    OwnBaseConfig,
    RunBaseConfig,
    SlaterBaseConfig,
)
from cnf.config.particles import PairsConfig
from cnf.config.references import blaming, recorded
from cnf.config.root import Config
from cnf.config.types import per_coordinate, square_matrix
from cnf.data.columns import Columns
from cnf.errors import InputError
from cnf.fields.box import Box
from cnf.flow.boxed_base import BoxedBase
from cnf.flow.transforms import ColumnTransform
from cnf.runs import format as layout
from cnf.runs.format import (
    Architecture,
    GaussianBase,
    Manifest,
    MixtureBase,
    OwnBase,
    RunBase,
    SlaterBase,
)
from cnf.runs.reader import own_base, read_base_run
from cnf.runs.saved_flow import SavedFlow, Weights, new_blocks


def initial_flow(
    config: Config,
    columns: Columns,
    transform: ColumnTransform,
    dtype: str,
    start: SavedFlow | None = None,
) -> SavedFlow:
    """Return the untrained flow of a resolved config, to be saved in `dtype`.

    It has the blocks of a run to `start` from, and that run's base unless the config names one.
    """
    given, dim = config.model.base, len(columns.names)
    space = _space_of(config, columns, start)
    base: layout.Base | None = None
    below = own = None
    if isinstance(given, RunBaseConfig):
        earlier = read_base_run(config, dim)
        if earlier.manifest.model.box != space:
            raise InputError(
                f"{given.path} is in another space; give model.space as that run has it."
            )
        if config.data is None:
            earlier = earlier.without_bounds_of(columns)
        else:  # A table's flow has taken over the whole transform.
            earlier = earlier.without_transform()
        base = RunBase(manifest=earlier.manifest.model_dump())
        below, own = earlier.weights, earlier.own_base
    elif isinstance(given, OwnBaseConfig):
        base = OwnBase(**recorded(given.source, given.parameters))
        own = own_base(given.source, given.parameters, config.model.event(dim))
        with blaming("model.base is not usable"):
            if space is not None:
                BoxedBase(own, space, config.model.event(dim))
    elif isinstance(given, GaussianBaseConfig | MixtureBaseConfig):
        base = _in_numbers(given, dim)
    elif isinstance(given, SlaterBaseConfig):
        base = _slater(given, config.model.event(dim), space)
    elif start is not None and given.kind != "uniform":
        base, below = start.manifest.base, start.weights.base
    elif space is not None and given.kind == "normal":  # A box's own default is uniform.
        base = GaussianBase(mean=[0.0] * dim, scale=[1.0] * dim, correlation_root=None)
    shape = (
        Architecture.of(config.model, dim).within(space) if start is None else start.manifest.model
    )
    blocks = new_blocks(shape, columns, config.seed) if start is None else start.weights.blocks
    if isinstance(field := config.model.field, OwnFieldConfig):
        if not any(weight.requires_grad for weight in blocks.parameters()):
            raise InputError("model.field has no weights to train; give it an nn.Parameter.")
        record = recorded(field.source, field.parameters)
        shape = shape.replace(field=field.replace(**record))
    elif isinstance(field, PairsConfig) and start is not None:  # whose cusps and centres are new
        shape = shape.replace(field=field)
        blocks = new_blocks(shape, columns).double()
        blocks.load_state_dict(start.weights.blocks.state_dict())
    parts = {"dtype": dtype, "model": shape, "columns": columns, "base": base}
    manifest = Manifest.model_validate({"written_by": _our_version(), **parts})
    blocks.to(config.device, getattr(torch, config.dtype))
    return SavedFlow(manifest, Weights(blocks, transform, below and below.to(config.device)), own)


def _space_of(config: Config, columns: Columns, start: SavedFlow | None) -> Box | None:
    keys, names = config.model.space, columns.names
    space = keys.kept(start.manifest.model.box, names, "train.init") if start else keys.box(names)
    if space is None and config.model.base.kind == "uniform":
        raise InputError("A uniform model.base needs ends; give them in model.space.")
    return space


def _in_numbers(
    config: GaussianBaseConfig | MixtureBaseConfig, dim: int
) -> GaussianBase | MixtureBase:
    """Return the manifest's record of a base that numbers alone define."""
    scale = per_coordinate(config.scale, dim, "model.base.scale")
    if isinstance(config, MixtureBaseConfig):
        means = [per_coordinate(mean, dim, "Each of model.base.means") for mean in config.means]
        return MixtureBase(means=means, scale=scale, weights=config.weights or [1.0] * len(means))
    root = None
    if config.covariance is not None:
        matrix = square_matrix(config.covariance, dim, "model.base.covariance")
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed or not torch.allclose(matrix, matrix.T):
            raise InputError(
                "model.base.covariance is not symmetric and positive definite; mend it."
            )
        root = factor.tolist()
    mean = per_coordinate(config.mean, dim, "model.base.mean")
    return GaussianBase(mean=mean, scale=scale, correlation_root=root)


def _slater(config: SlaterBaseConfig, event: tuple[int, ...], space: Box | None) -> SlaterBase:
    if space is not None:
        raise InputError("A Slater model.base has the orbitals of open space; remove model.space.")
    sizes = {"up": config.up, "down": config.down, "dim": config.shape(event)[1]}
    return SlaterBase(**sizes, scale=config.scale or 1.0, atomic=bool(config.atomic))


def _our_version() -> str:
    try:
        return version("cnf-toolkit")
    except PackageNotFoundError:
        return "unknown"
