"""A run's density as a manifest and weights: made anew from a config, or read from a folder."""

import copy
import os
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import safetensors.torch
import torch
from torch.distributions import Distribution

from cnf.data.columns import Columns
from cnf.errors import InputError
from cnf.experiment import building
from cnf.experiment import folder as layout
from cnf.experiment.building import Architecture, Weights
from cnf.experiment.config import Config
from cnf.experiment.initial import Base, OwnBase, RunBase, build_base, describe_base
from cnf.experiment.user_code import blaming, resolve
from cnf.flow.bases import check_base
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform


@dataclass(frozen=True)
class Model:
    manifest: layout.Manifest
    weights: Weights
    own_base: Distribution | None = None
    """The user's own distribution, if this run or one that it starts from has one."""

    def base(self, dtype: str | None = None) -> Distribution | None:
        base = self.manifest.base
        if isinstance(base, OwnBase):
            return self.own_base
        if not isinstance(base, RunBase):
            return None if base is None else build_base(base)
        assert self.weights.base is not None
        earlier = Model(_manifest_of(base), self.weights.base, self.own_base)
        return earlier.flow(dtype or self.manifest.dtype).requires_grad_(False).distribution()

    def flow(self, dtype: str | None = None) -> CNF:
        """Build on a copy, since casting to float32 would round the transform for good."""
        dtype = dtype or self.manifest.dtype
        own = copy.deepcopy(self.weights)
        flow = CNF(
            list(own.blocks),
            len(self.manifest.columns.names),
            base=self.base(dtype),
            transform=own.transform,
            t1=self.manifest.model.t1,
            solver=building.converged_solver(getattr(torch, dtype)),
        )
        return flow.to(next(own.parameters()).device, getattr(torch, dtype))


def initial_model(
    config: Config, columns: Columns, transform: ColumnTransform, dtype: str
) -> Model:
    given, dim = config.model.base, len(columns.names)
    base: Base | None
    earlier = own = None
    if given.path is not None:
        earlier = read_model(given.path, config.device, _own_base(given.source, dim))
        if earlier.manifest.columns.context or len(earlier.manifest.columns.names) != dim:
            raise InputError(
                f"model.base.path names {given.path}, which cannot be the base; "
                f"choose a run of {dim} coordinates without context."
            )
        base, own = RunBase(manifest=earlier.manifest.model_dump()), earlier.own_base
    elif given.kind == "own":
        named = isinstance(given.source, str)
        base = OwnBase(source=Path(given.source).name if named else type(given.source).__name__)
        own = _own_base(given.source, dim)
    else:
        base = describe_base(given, dim)
    shape = Architecture.of(config.model, dim)
    manifest = layout.Manifest.model_validate(
        {
            "written_by": _our_version(),
            "dtype": dtype,
            "model": shape,
            "columns": columns,
            "base": base,
        }
    )
    blocks = building.build_blocks(shape, columns, config.seed)
    blocks.to(config.device, getattr(torch, config.dtype))
    return Model(manifest, Weights(blocks, transform, earlier.weights if earlier else None), own)


def read_model(
    folder: str | os.PathLike[str], device: str | torch.device, own_base: Distribution | None
) -> Model:
    folder = Path(folder).expanduser()
    manifest, device = layout.read_manifest(folder), building.find_device(device)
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
        weights.load_state_dict(safetensors.torch.load(path.read_bytes()))
    return Model(manifest, weights.to(device), own_base)


def _empty_weights(manifest: layout.Manifest) -> Weights:
    shape, columns, base = manifest.model, manifest.columns, manifest.base
    transform = ColumnTransform(len(columns.names), **building.transform_options(shape, columns))
    earlier = _empty_weights(_manifest_of(base)) if isinstance(base, RunBase) else None
    return Weights(building.build_blocks(shape, columns), transform, earlier)


def _manifest_of(base: RunBase) -> layout.Manifest:
    return layout.Manifest.model_validate(base.manifest)


def _own_base(source: object, dim: int) -> Distribution | None:
    """Return the distribution that a config names, or that the function it names returns."""
    found = resolve(source, "model.base")
    with blaming("model.base is not usable"):
        base = found() if callable(found) and not isinstance(found, Distribution) else found
        check_base(base, (dim,))
    return base


def _our_version() -> str:
    try:
        return version("cnf-toolkit")
    except PackageNotFoundError:
        return "unknown"
