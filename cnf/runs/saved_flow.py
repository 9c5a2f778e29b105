"""A flow in the form that a run folder holds, and the `CNF` that it gives."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import distributions, nn
from torch.distributions import Distribution

from cnf.data.columns import Columns, ModelledColumn
from cnf.errors import InputError
from cnf.fields.mlp import MLP
from cnf.flow.backends import Job, builds_quickly
from cnf.flow.model import CNF
from cnf.flow.slater import Slater
from cnf.flow.transforms import ColumnTransform
from cnf.runs.format import (
    Architecture,
    BlockSpan,
    GaussianBase,
    Manifest,
    MixtureBase,
    RunBase,
    SlaterBase,
)
from cnf.runs.shapes import Flattened, shaped_base, shaped_transform
from cnf.seeds import seeded
from solvers import Solver

_MOST_WEIGHTS = 500_000_000
_CLOSING_FRACTION = 1 / 16  # of the span of time. It is part of the run format.


class Weights(nn.Module):
    """The learnt parts of a run. Their names in `state_dict()` are part of the run format."""

    def __init__(
        self, blocks: nn.ModuleList, transform: ColumnTransform, base: "Weights | None"
    ) -> None:
        super().__init__()
        self.blocks, self.transform, self.base = blocks, transform, base

    def as_bytes(self) -> bytes:
        """Return the content of the weights' file."""
        state = {  # Copies, since the user's own layers may share a weight.
            key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for key, value in self.state_dict().items()
        }
        return safetensors.torch.save(state)


@dataclass(frozen=True)
class SavedFlow:
    """A flow in the form that a run folder holds: a manifest and weights."""

    manifest: Manifest
    weights: Weights
    own_base: Distribution | None = None
    """The user's own distribution, if this run or one that it starts from has one."""

    @property
    def event(self) -> tuple[int, ...]:
        """The shape of a point."""
        return self.manifest.model.event(len(self.manifest.columns.names))

    @property
    def device(self) -> torch.device:
        return next(self.weights.parameters()).device

    def on(self, device: torch.device) -> "SavedFlow":
        """Return this flow with a copy of its weights on a device."""
        return SavedFlow(self.manifest, copy.deepcopy(self.weights).to(device), self.own_base)

    def earlier(self) -> "SavedFlow | None":
        """Return the run that is this one's base, if one is."""
        if not isinstance(self.manifest.base, RunBase):
            return None
        assert self.weights.base is not None
        return SavedFlow(manifest_of(self.manifest.base), self.weights.base, self.own_base)

    def base(self, dtype: str | None = None, *, fused: bool = False) -> Distribution | None:
        """Return the base distribution, or `None` for the standard normal."""
        base = self.manifest.base
        if isinstance(base, GaussianBase | MixtureBase):
            return shaped_base(_distribution(base), self.event)
        if isinstance(base, SlaterBase):
            return Slater(**base.model_dump(exclude={"kind"}))
        if (earlier := self.earlier()) is None:
            return None if base is None else self.own_base
        flow = earlier.flow(dtype or self.manifest.dtype, fused=fused)
        return shaped_base(flow.requires_grad_(False).distribution(), self.event)

    def flow(self, dtype: str | None = None, *, fused: bool = False) -> CNF:
        """Return the flow, on a copy: a cast to float32 would round the transform for good.

        With `fused`, it is compiled if that takes seconds, once on a machine. What a cache holds
        does not decide, so a result's digits repeat.
        """
        dtype = dtype or self.manifest.dtype
        own = copy.deepcopy(self.weights)
        flow = self.assembled(
            own.blocks,
            base=self.base(dtype, fused=fused),
            transform=shaped_transform(own.transform, self.event),
            solver=converged_solver(getattr(torch, dtype), self.manifest.model.scale),
        )
        flow.to(self.device, getattr(torch, dtype))
        flow.compiled = fused and builds_quickly(flow, [Job("map"), Job("log_prob"), Job("jets")])
        flow._builds_quickly = flow.compiled
        return flow

    def assembled(self, blocks: nn.ModuleList, **options: Any) -> CNF:
        """Return a flow of these very blocks. The user's own, if it is alone, is `flow.field`."""
        shape, fields = self.manifest.model, list(blocks)
        if not shape.field.takes_events and len(self.event) > 1:
            fields = [Flattened(field, self.manifest.columns.context_dim) for field in fields]
        alone = shape.field.kind == "own" and len(fields) == 1
        knots = [span.t1 for span in shape.spans[:-1]] if shape.spans else None
        learnt = (1 - _CLOSING_FRACTION) * shape.t1
        if (closing := shape.field.closing_block(self.event, shape.t1 - learnt)) is not None:
            knots = [learnt * (index + 1) / len(fields) for index in range(len(fields))]
            fields.append(closing)
        options |= {"t1": shape.t1, "knots": knots, "space": shape.box}
        return CNF(fields[0] if alone else fields, self.event, **options)

    @torch.no_grad()
    def field_check(self) -> list[float] | None:
        """Return a few numbers that tell the user's own field from one that computes otherwise."""
        if self.manifest.model.field.kind != "own":
            return None
        flow = self.assembled(copy.deepcopy(self.weights.blocks)).to("cpu", torch.float64)

        def pattern(*shape: int) -> torch.Tensor:
            return torch.arange(1, 1 + math.prod(shape), dtype=torch.float64).sin().reshape(shape)

        z, width = pattern(2, *self.event), self.manifest.columns.context_dim
        context = pattern(2, width) if width else None
        velocities = [flow.velocity(z, t=share * flow.t1, context=context) for share in (0.3, 0.9)]
        return torch.cat(velocities).flatten(1).norm(dim=1).nan_to_num().tolist()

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
        self,
        blocks: Sequence[MLP],
        scale: float,
        transform: ColumnTransform | None,
        base: tuple[list[float], list[float]] | None,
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
        gaussian = base and GaussianBase(mean=base[0], scale=base[1], correlation_root=None)
        changes = {"model": shape.replace(whiten=True), "base": gaussian}
        weights = Weights(nn.ModuleList(blocks), transform, None)
        return SavedFlow(self.manifest.model_copy(update=changes), weights)


def converged_solver(dtype: torch.dtype, scale: float = 1.0) -> Solver:
    """Return the solver behind every reported number. In float32, a tighter one gains nothing."""
    tolerance = 1e-6 if dtype == torch.float64 else 1e-5
    return Solver("tsit5", rtol=tolerance, atol=tolerance * min(10 * scale, 1))


def new_blocks(shape: Architecture, columns: Columns, seed: int = 0) -> nn.ModuleList:
    """Return freshly initialised fields, leaving the global random state as it was."""
    sizes = len(columns.modelled), columns.context_dim
    if (count := shape.count_weights(*sizes)) > _MOST_WEIGHTS:
        raise InputError(f"The model would have {count:,} weights; lower model.hidden.")
    with seeded(seed):
        if shape.spans is None:
            return nn.ModuleList(shape.field.build(shape, *sizes) for _ in range(shape.blocks))
        options = shape.model_dump(
            include={"activation", "time", "time_degree", "affine", "harmonics"}
        )
        starts = [0.0, *(span.t1 for span in shape.spans[:-1])]
        return nn.ModuleList(
            MLP(sizes[0], t0=t0, space=shape.box, **span.model_dump(), **options)
            for t0, span in zip(starts, shape.spans, strict=True)
        )


def manifest_of(base: RunBase) -> Manifest:
    return Manifest.model_validate(base.manifest)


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
