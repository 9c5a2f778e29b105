"""The config's drifts, potentials and targets: one class for each kind."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import PydanticUseDefault

from cnf.config.references import Parameters, imported
from cnf.config.sections import Variant
from cnf.config.types import (
    Finite,
    Matrix,
    Numbers,
    Positive,
    Source,
    per_coordinate,
    square_matrix,
)
from cnf.errors import InputError
from cnf.problems import catalog


def _null_is_the_default(value: Any) -> Any:
    if value is None:
        raise PydanticUseDefault
    return value


_Stiffness = Annotated[
    Positive | None,
    BeforeValidator(_null_is_the_default),
    Field(description="The spring constant."),
]


class FunctionConfig(Variant):
    """A function of an equation: a built-in one, or the user's own."""

    @abstractmethod
    def build(self, dim: int) -> Callable:
        """Return the function, for points of `dim` coordinates."""

    def build_for(self, event: tuple[int, ...]) -> Callable:
        """Return the function, for points of this shape. A built-in one sees their axes as one."""
        function = self.build(math.prod(event))
        return function if self.kind == "own" or len(event) == 1 else catalog.OnFlatPoints(function)


class DriftConfig(FunctionConfig):
    kind: str = Field(
        description="b = A (centre - x), b = (depth (x1 - x1^3), -x2, ...), or your own."
    )


class OrnsteinUhlenbeckConfig(DriftConfig):
    kind: Literal["ornstein_uhlenbeck"]
    rate: Finite = Field(1.0, description="The first entry of A's diagonal.")
    last_rate: Finite | None = Field(
        None, description="The last entry, to which the diagonal runs evenly; by default `rate`."
    )
    rotation: Finite = Field(
        0.0, description="A's entries just above the diagonal, and their negative just below."
    )
    matrix: Matrix | None = Field(None, description="A itself, in place of rates and rotation.")
    centre: Numbers = Field(0.0, description="Where the drift vanishes: a number or a list.")

    def build(self, dim: int) -> Callable:
        centre = per_coordinate(self.centre, dim, "objective.drift.centre")
        if self.matrix is not None:
            matrix = square_matrix(self.matrix, dim, "objective.drift.matrix")
        else:
            last = self.rate if self.last_rate is None else self.last_rate
            turn = torch.full((dim - 1,), self.rotation, dtype=torch.float64).diag(1)
            matrix = torch.linspace(self.rate, last, dim, dtype=turn.dtype).diag() + turn - turn.T
        return catalog.OrnsteinUhlenbeck(matrix, centre)


class DoubleWellConfig(DriftConfig):
    kind: Literal["double_well"]
    depth: Positive = Field(1.0, description="The strength of the double well.")

    def build(self, dim: int) -> Callable:
        return catalog.DoubleWell(self.depth)


class OwnDriftConfig(DriftConfig):
    kind: Literal["own"]
    source: Source = Field(description="`file.py:name` or `module:name` of drift(t, x).")
    parameters: Parameters = {}

    def build(self, dim: int) -> Callable:
        return imported(self.source, self.parameters, "objective.drift", arguments=2)


class PotentialConfig(FunctionConfig):
    kind: str = Field(
        description="V = stiffness x^2 / 2 or coefficient x^4, summed; the first plus 1 / r12 for "
        "two particles in 3-D; your own; or the energy of any particles."
    )


class HarmonicConfig(PotentialConfig):
    kind: Literal["harmonic"]
    stiffness: _Stiffness = 1.0

    def build(self, dim: int) -> Callable:
        return catalog.Harmonic(**self.options)


class QuarticConfig(PotentialConfig):
    kind: Literal["quartic"]
    coefficient: Positive = Field(1.0, description="The factor of x^4.")

    def build(self, dim: int) -> Callable:
        return catalog.Quartic(**self.options)


class HookeConfig(PotentialConfig):
    kind: Literal["hooke"]
    stiffness: _Stiffness = 0.25

    def build(self, dim: int) -> Callable:
        if dim != 6:
            raise InputError(
                f"Two electrons in three dimensions have 6 coordinates, not {dim}; "
                "set model.dim to 6."
            )
        return catalog.Hooke(**self.options)


class OwnPotentialConfig(PotentialConfig):
    kind: Literal["own"]
    source: Source = Field(description="`file.py:name` or `module:name` of potential(x).")
    parameters: Parameters = {}

    def build(self, dim: int) -> Callable:
        return self.imported_as("objective.potential")

    def imported_as(self, key: str) -> Callable:
        """Return the function. An error calls it by the `key` that it stands under."""
        return imported(self.source, self.parameters, key, arguments=1)


class MixtureKeys(BaseModel):
    """The keys that a mixture has, as a target and as a base."""

    means: Matrix = Field(description="The centres of the mixture's Gaussians.")
    weights: list[Positive] | None = Field(
        None, description="A weight for each mean; without them, each weighs 1."
    )

    @model_validator(mode="after")
    def _one_weight_a_mean(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.means):
            raise ValueError(f"there are {len(self.means)} means; give as many weights.")
        return self


class TargetConfig(FunctionConfig):
    kind: str = Field(
        description="A sum of Gaussian bumps, your own, or Boltzmann's density of an energy."
    )


class MixtureTargetConfig(MixtureKeys, TargetConfig):
    kind: Literal["mixture"]
    scale: Positive = Field(1.0, description="The standard deviation of each bump.")

    def build(self, dim: int) -> Callable:
        per_coordinate(self.means[0], dim, "Each of objective.target.means")
        return catalog.GaussianMixture(**self.options)


class OwnTargetConfig(TargetConfig):
    kind: Literal["own"]
    source: Source = Field(
        description="`file.py:name` or `module:name` of the unnormalised log-density."
    )
    parameters: Parameters = {}

    def build(self, dim: int) -> Callable:
        return imported(self.source, self.parameters, "objective.target", arguments=1)
