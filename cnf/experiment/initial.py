"""A run's base distribution: from a config, and from a folder without running any code."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import distributions
from torch.distributions import Distribution

from cnf.errors import InputError
from cnf.experiment.objective_config import BaseConfig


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
    kind: Literal["own"] = "own"
    source: str


Base = Annotated[GaussianBase | MixtureBase | RunBase | OwnBase, Field(discriminator="kind")]


def describe_base(config: BaseConfig, dim: int) -> GaussianBase | MixtureBase | None:
    """Spell out a base that numbers alone define. `None` is the standard normal."""
    if config.kind == "normal":
        return None
    scale = per_coordinate(config.scale, dim, "model.base.scale")
    if config.means is not None:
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


def build_base(base: GaussianBase | MixtureBase) -> Distribution:
    def tensor(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64)

    scale = tensor(base.scale)
    quiet: dict[str, Any] = {"validate_args": False}  # Validating would read on the host.
    if isinstance(base, MixtureBase):
        parts = distributions.Normal(tensor(base.means), scale, **quiet)
        shares = distributions.Categorical(tensor(base.weights) / math.fsum(base.weights), **quiet)
        return distributions.MixtureSameFamily(
            shares, distributions.Independent(parts, 1, **quiet), **quiet
        )
    if base.correlation_root is None:
        return distributions.Normal(tensor(base.mean), scale, **quiet)
    root = scale[:, None] * tensor(base.correlation_root)
    return distributions.MultivariateNormal(tensor(base.mean), scale_tril=root, **quiet)


def per_coordinate(value: float | list[float], dim: int, key: str) -> list[float]:
    if not isinstance(value, list):
        return [value] * dim
    if len(value) != dim:
        raise InputError(f"{key} has {len(value)} numbers for {dim} coordinates; give {dim}.")
    return value


def square_matrix(rows: list[list[float]], dim: int, key: str) -> torch.Tensor:
    if (len(rows), len(rows[0])) != (dim, dim):
        raise InputError(f"{key} is {len(rows)} by {len(rows[0])}; make it {dim} by {dim}.")
    return torch.tensor(rows, dtype=torch.float64)
