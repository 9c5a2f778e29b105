"""Building a run's flow: anew from a config, or from a folder without running any code."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import distributions, nn
from torch.distributions import Distribution

from cnf.config.model import GaussianBaseConfig, MixtureBaseConfig, OwnBaseConfig, RunBaseConfig
from cnf.config.references import blaming, imported
from cnf.config.root import Config, find_device
from cnf.config.types import per_coordinate, square_matrix
from cnf.data.columns import Columns, ModelledColumn
from cnf.errors import InputError
from cnf.fields.mlp import MLP
from cnf.flow.backends import Job, builds_quickly
from cnf.flow.bases import check_base
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.runs import format as layout
from cnf.runs.format import (
    Architecture,
    BlockSpan,
    GaussianBase,
    Manifest,
    MixtureBase,
    OwnBase,
    RunBase,
)
from solvers import Solver

_MOST_WEIGHTS = 500_000_000


class Weights(nn.Module):
    """The learnt parts of a run. Their names in `state_dict()` are part of the run format."""

    def __init__(
        self, blocks: nn.ModuleList, transform: ColumnTransform, base: "Weights | None"
    ) -> None:
        super().__init__()
        self.blocks, self.transform, self.base = blocks, transform, base

    def as_bytes(self) -> bytes:
        """Return the content of the weights' file."""
        state = {key: value.cpu().contiguous() for key, value in self.state_dict().items()}
        return safetensors.torch.save(state)


@dataclass(frozen=True)
class SavedFlow:
    """A flow in the form that a run folder holds: a manifest and weights."""

    manifest: Manifest
    weights: Weights
    own_base: Distribution | None = None
    """The user's own distribution, if this run or one that it starts from has one."""

    def base(self, dtype: str | None = None, *, fused: bool = False) -> Distribution | None:
        """Return the base distribution, or `None` for the standard normal."""
        base = self.manifest.base
        if isinstance(base, OwnBase):
            return self.own_base
        if not isinstance(base, RunBase):
            return None if base is None else _distribution(base)
        assert self.weights.base is not None
        earlier = SavedFlow(_manifest_of(base), self.weights.base, self.own_base)
        return (
            earlier.flow(dtype or self.manifest.dtype, fused=fused)
            .requires_grad_(False)
            .distribution()
        )

    def flow(self, dtype: str | None = None, *, fused: bool = False) -> CNF:
        """Return the flow, on a copy: a cast to float32 would round the transform for good.

        With `fused`, it is compiled if that takes seconds, once on a machine. What a cache holds
        does not decide, so a result's digits repeat.
        """
        dtype = dtype or self.manifest.dtype
        own, shape = copy.deepcopy(self.weights), self.manifest.model
        flow = CNF(
            list(own.blocks),
            len(self.manifest.columns.names),
            base=self.base(dtype, fused=fused),
            transform=own.transform,
            t1=shape.t1,
            knots=[span.t1 for span in shape.spans[:-1]] if shape.spans else None,
            solver=converged_solver(getattr(torch, dtype), shape.scale),
        )
        flow.to(next(own.parameters()).device, getattr(torch, dtype))
        flow.compiled = fused and builds_quickly(flow, [Job("map"), Job("log_prob"), Job("jets")])
        flow._builds_quickly = flow.compiled
        return flow

    def without_transform(self) -> "SavedFlow":
        """Return the flow's density in its own space."""
        columns = self.manifest.columns
        shape = self.manifest.model.replace(whiten=False, warp=False)
        identity = ColumnTransform(len(columns.names)).to(self.weights.transform.scale)
        return self._with_transform(identity, shape, [True] * len(columns.names))

    def without_bounds_of(self, later: Columns) -> "SavedFlow":
        """Return the density before those of its bounds that a later flow will impose itself."""
        pairs = zip(self.manifest.columns.modelled, later.modelled, strict=True)
        shared = [own.bounds == other.bounds for own, other in pairs]
        transform = copy.deepcopy(self.weights.transform)
        transform.lower[shared], transform.upper[shared] = -math.inf, math.inf
        return self._with_transform(transform, self.manifest.model, shared)

    def _with_transform(
        self, transform: ColumnTransform, shape: Architecture, unbounded: list[bool]
    ) -> "SavedFlow":
        columns = self.manifest.columns
        modelled = [
            ModelledColumn(name=column.name) if is_open else column
            for column, is_open in zip(columns.modelled, unbounded, strict=True)
        ]
        changes = {"model": shape, "columns": columns.model_copy(update={"modelled": modelled})}
        weights = Weights(self.weights.blocks, transform, self.weights.base)
        return SavedFlow(self.manifest.model_copy(update=changes), weights, self.own_base)

    def reshaped(
        self, blocks: Sequence[MLP], scale: float, transform: ColumnTransform | None
    ) -> "SavedFlow":
        """Return this flow with blocks that training chose. A new transform displaces the base."""
        shape = self.manifest.model.replace(
            spans=[BlockSpan(t1=block.t1, hidden=list(block.hidden)) for block in blocks],
            blocks=len(blocks),
            hidden=list(blocks[-1].hidden),
            time_degree=blocks[0].time_degree,
            scale=min(scale, 1.0),
        )
        if transform is None:
            weights = Weights(nn.ModuleList(blocks), self.weights.transform, self.weights.base)
            manifest = self.manifest.model_copy(update={"model": shape})
            return SavedFlow(manifest, weights, self.own_base)
        changes = {"model": shape.replace(whiten=True), "base": None}
        weights = Weights(nn.ModuleList(blocks), transform, None)
        return SavedFlow(self.manifest.model_copy(update=changes), weights)


def initial_flow(
    config: Config, columns: Columns, transform: ColumnTransform, dtype: str
) -> SavedFlow:
    """Return the untrained flow of a resolved config, to be saved in `dtype`."""
    given, dim = config.model.base, len(columns.names)
    base: layout.Base | None = None
    earlier = own = None
    if isinstance(given, RunBaseConfig):
        earlier = read_base_run(given, config.device, dim)
        if config.data is None:
            earlier = earlier.without_bounds_of(columns)
        else:  # A table's flow has taken over the whole transform.
            earlier = earlier.without_transform()
        base, own = RunBase(manifest=earlier.manifest.model_dump()), earlier.own_base
    elif isinstance(given, OwnBaseConfig):
        named = isinstance(given.source, str)
        base = OwnBase(source=Path(given.source).name if named else type(given.source).__name__)
        own = _own_base(given, dim)
    elif isinstance(given, GaussianBaseConfig | MixtureBaseConfig):
        base = _in_numbers(given, dim)
    shape = Architecture.of(config.model, dim)
    parts = {"dtype": dtype, "model": shape, "columns": columns, "base": base}
    manifest = Manifest.model_validate({"written_by": _our_version(), **parts})
    blocks = _blocks(shape, columns, config.seed).to(config.device, getattr(torch, config.dtype))
    weights = Weights(blocks, transform, earlier.weights if earlier else None)
    return SavedFlow(manifest, weights, own)


def read_flow(
    folder: str | os.PathLike[str], device: str | torch.device, own_base: Distribution | None
) -> SavedFlow:
    """Read a run's manifest and weights. `own_base` is for a run that starts from the user's."""
    folder = Path(folder).expanduser()
    manifest, device = layout.read_manifest(folder), find_device(device)
    with layout.reading(folder / layout.MANIFEST):
        weights, first = _empty_weights(manifest).double(), manifest.base
        while isinstance(first, RunBase):
            first = _manifest_of(first).base
    if isinstance(first, OwnBase) and own_base is None:
        raise InputError(
            f"{folder} starts from your own base, {first.source}, and opening a run imports no "
            "code; pass that distribution, as in cnf.load(folder, base=...)."
        )
    if own_base is not None and not isinstance(first, OwnBase):
        raise InputError(f"{folder} holds its base itself; do not pass one.")
    with layout.reading(folder / layout.WEIGHTS) as path:
        weights.load_state_dict(safetensors.torch.load(layout.verified_bytes(path, manifest)))
        if not all(weight.isfinite().all() for weight in weights.parameters()):
            raise ValueError("a weight is not finite")  # all that shows without a checksum
    return SavedFlow(manifest, weights.to(device), own_base)


def read_base_run(given: RunBaseConfig, device: str, dim: int | None = None) -> SavedFlow:
    """Read the run that a config names as its base, which must have `dim` coordinates if given."""
    columns = layout.read_manifest(Path(given.path).expanduser()).columns
    if columns.context or dim not in (None, len(columns.names)):
        raise InputError(
            f"model.base.path names {given.path}, which cannot be the base; "
            f"choose a run of {dim or 'the same'} coordinates without context."
        )
    return read_flow(given.path, device, _own_base(given, len(columns.names)))


def converged_solver(dtype: torch.dtype, scale: float = 1.0) -> Solver:
    """Return the solver behind every reported number. In float32, a tighter one gains nothing."""
    tolerance = 1e-6 if dtype == torch.float64 else 1e-5
    return Solver("tsit5", rtol=tolerance, atol=tolerance * min(10 * scale, 1))


def _blocks(shape: Architecture, columns: Columns, seed: int = 0) -> nn.ModuleList:
    """Return freshly initialised fields, leaving the global random state as it was."""
    sizes = len(columns.modelled), columns.context_dim
    if (count := shape.count_weights(*sizes)) > _MOST_WEIGHTS:
        raise InputError(f"The model would have {count:,} weights; lower model.hidden.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if shape.spans is None:
            return nn.ModuleList(shape.field.build(shape, *sizes) for _ in range(shape.blocks))
        options = shape.model_dump(include={"activation", "time", "time_degree", "affine"})
        starts = [0.0, *(span.t1 for span in shape.spans[:-1])]
        return nn.ModuleList(
            MLP(sizes[0], t0=t0, **span.model_dump(), **options)
            for t0, span in zip(starts, shape.spans, strict=True)
        )


def _empty_weights(manifest: Manifest) -> Weights:
    shape, columns, base = manifest.model, manifest.columns, manifest.base
    transform = ColumnTransform(len(columns.names), **shape.transform_options(columns))
    earlier = _empty_weights(_manifest_of(base)) if isinstance(base, RunBase) else None
    return Weights(_blocks(shape, columns), transform, earlier)


def _manifest_of(base: RunBase) -> Manifest:
    return Manifest.model_validate(base.manifest)


def _own_base(given: OwnBaseConfig | RunBaseConfig, dim: int) -> Distribution | None:
    """Return the distribution that a config names, or that the function it names returns."""
    found = imported(given.source, given.parameters, "model.base", arguments=0)
    with blaming("model.base is not usable"):
        base = found() if callable(found) and not isinstance(found, Distribution) else found
        check_base(base, (dim,))
    return base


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


def _distribution(base: GaussianBase | MixtureBase) -> Distribution:
    def tensor(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64)

    scale = tensor(base.scale)
    quiet: dict[str, Any] = {"validate_args": False}  # Validating would read on the host.
    if isinstance(base, MixtureBase):
        parts = distributions.Normal(tensor(base.means), scale, **quiet)
        weights = distributions.Categorical(tensor(base.weights) / math.fsum(base.weights), **quiet)
        return distributions.MixtureSameFamily(
            weights, distributions.Independent(parts, 1, **quiet), **quiet
        )
    if base.correlation_root is None:
        return distributions.Normal(tensor(base.mean), scale, **quiet)
    root = scale[:, None] * tensor(base.correlation_root)
    return distributions.MultivariateNormal(tensor(base.mean), scale_tril=root, **quiet)


def _our_version() -> str:
    try:
        return version("cnf-toolkit")
    except PackageNotFoundError:
        return "unknown"
