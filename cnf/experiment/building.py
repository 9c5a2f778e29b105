"""Fields, transforms, solvers, estimators and optimisers from their descriptions."""

from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import nn

from cnf.data.columns import Columns
from cnf.errors import InputError
from cnf.experiment.config import ModelConfig, SolverConfig, TraceConfig
from cnf.fields.mlp import MLP
from cnf.flow.estimators import Hutchinson, HutchPlusPlus
from cnf.flow.transforms import ColumnTransform
from solvers import Solver

FIRST_AUTOMATIC_STEPS = 4
_MOST_WEIGHTS = 500_000_000
_MOST_WHITENED_COLUMNS = 1000  # by `warp`, as the cost grows with their cube


class Architecture(BaseModel):
    """All that a flow's shape depends on. It has no defaults, since those of configs may move."""

    hidden: list[int]
    activation: str
    time: str
    time_degree: int
    affine: bool
    blocks: int
    t1: float
    whiten: bool
    warp: bool

    @classmethod
    def of(cls, model: ModelConfig, dim: int = 1) -> "Architecture":
        shared = model.model_dump(include=set(cls.model_fields))
        kind = model.transform.kind
        whiten = kind == "whiten" or (kind == "warp" and dim <= _MOST_WHITENED_COLUMNS)
        return cls(**shared, whiten=whiten, warp=kind == "warp")


class Weights(nn.Module):
    """The learnt parts of a run. Their names in `state_dict()` are part of the run format."""

    def __init__(
        self, blocks: nn.ModuleList, transform: ColumnTransform, base: "Weights | None"
    ) -> None:
        super().__init__()
        self.blocks, self.transform, self.base = blocks, transform, base


def build_blocks(shape: Architecture, columns: Columns, seed: int = 0) -> nn.ModuleList:
    """Return freshly initialised fields, leaving the global random state as it was."""
    dim = len(columns.modelled)
    widths = [dim + columns.context_dim, *shape.hidden, dim]
    count = shape.blocks * sum(a * b for a, b in pairwise(widths))
    if count > _MOST_WEIGHTS:
        raise InputError(f"The model would have {count:,} weights; lower model.hidden.")
    options: dict[str, Any] = shape.model_dump(exclude={"hidden", "blocks", "whiten", "warp"})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.ModuleList(
            MLP(dim, tuple(shape.hidden), context_dim=columns.context_dim, **options)
            for _ in range(shape.blocks)
        )


def transform_options(shape: Architecture, columns: Columns) -> dict[str, Any]:
    lower, upper = zip(*(column.bounds for column in columns.modelled), strict=True)
    return {"lower": list(lower), "upper": list(upper), "whiten": shape.whiten, "warp": shape.warp}


def build_solver(config: SolverConfig) -> Solver:
    options = config.model_dump()
    if config.steps == "auto":
        options["steps"] = FIRST_AUTOMATIC_STEPS
    try:
        return Solver(**options)
    except ValueError as error:
        raise InputError(f"In the config's solver section: {error}") from None


def converged_solver(dtype: torch.dtype) -> Solver:
    """The solver behind every reported figure. Tighter tolerances gain nothing in float32."""
    tolerance = 1e-6 if dtype == torch.float64 else 1e-5
    return Solver("tsit5", rtol=tolerance, atol=tolerance)


def build_trace(config: TraceConfig) -> Literal["exact"] | Hutchinson | HutchPlusPlus:
    options = config.model_dump(exclude={"kind"}, exclude_none=True)
    if config.kind == "exact":
        return "exact"
    return Hutchinson(**options) if config.kind == "hutchinson" else HutchPlusPlus(**options)


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name} on this machine; set device to cpu or auto.")
    return device
