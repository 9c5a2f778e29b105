"""The config's keys for what is learnt: the objective with its physics, and the base."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, model_validator

from cnf.errors import quoted
from cnf.experiment.sections import Kinded
from cnf.experiment.values import Count, Number, Positive, Share, Weight, choice

Finite = Annotated[Number, Field(allow_inf_nan=False)]


def _rectangular(rows: list[list[float]]) -> list[list[float]]:
    if not rows or not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("the rows must all have the same length; write [[1, 0], [0, 1]].")
    return rows


Matrix = Annotated[list[list[Finite]], AfterValidator(_rectangular)]


def _either(expected: str, *types: Any) -> AfterValidator:
    """Accept the first of these types that fits, with one message if none does."""
    adapters = [TypeAdapter(kind) for kind in types]

    def validate(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        for adapter in adapters:
            try:
                return adapter.validate_python(value)
            except ValidationError:
                continue
        raise ValueError(f"{quoted(value)} is not valid; write {expected}.")

    return AfterValidator(validate)


def _reference(value: Any) -> Any:
    if isinstance(value, str) and not all(value.rpartition(":")):
        raise ValueError(f"{quoted(value)} names no code; write file.py:name or module:name.")
    if isinstance(value, int | float | list | dict):
        raise ValueError(f"{quoted(value)} is not valid; write a kind, or file.py:name.")
    return value


Source = Annotated[Any, AfterValidator(_reference)]
Numbers = Annotated[Any, _either("a number or a list of numbers", Finite, list[Finite])]
Sizes = Annotated[Any, _either("a number above 0, or a list of them", Positive, list[Positive])]
_DIFFUSION = _either(
    "a number, a list, a list of rows or file.py:name", Finite, list[Finite], Matrix, None, Source
)


class _WithMixture(Kinded):
    required = ("means", "path")

    means: Matrix | None = None
    weights: list[Positive] | None = None

    @model_validator(mode="after")
    def _one_weight_a_mean(self) -> Self:
        if self.means and self.weights is not None and len(self.weights) != len(self.means):
            raise ValueError(f"there are {len(self.means)} means; give as many weights.")
        return self


class BaseConfig(_WithMixture):
    keys: ClassVar = {
        "normal": (),
        "gaussian": ("mean", "scale", "covariance"),
        "mixture": ("means", "scale", "weights"),
        "run": ("path", "source"),
        "own": ("source",),
    }

    kind: Annotated[str, choice(keys)] = "normal"
    mean: Numbers = 0.0
    scale: Sizes = 1.0
    covariance: Matrix | None = None
    path: str | None = None
    source: Source = None


class DriftConfig(Kinded):
    keys: ClassVar = {
        "ornstein_uhlenbeck": ("rate", "last_rate", "rotation", "matrix", "centre"),
        "double_well": ("depth",),
        "own": ("source",),
    }

    kind: Annotated[str, choice(keys)]
    rate: Finite = 1.0
    last_rate: Finite | None = None
    rotation: Finite = 0.0
    matrix: Matrix | None = None
    centre: Numbers = 0.0
    depth: Positive = 1.0
    source: Source = None


class PotentialConfig(Kinded):
    keys: ClassVar = {
        "harmonic": ("stiffness",),
        "quartic": ("coefficient",),
        "hooke": ("stiffness",),
        "own": ("source",),
    }

    kind: Annotated[str, choice(keys)]
    stiffness: Positive | None = None
    coefficient: Positive = 1.0
    source: Source = None

    @model_validator(mode="after")
    def _usual_stiffness(self) -> Self:
        if self.stiffness is None and "stiffness" in self.keys[self.kind]:
            self.stiffness = 0.25 if self.kind == "hooke" else 1.0
        return self


class TargetConfig(_WithMixture):
    keys: ClassVar = {"mixture": ("means", "scale", "weights"), "own": ("source",)}

    kind: Annotated[str, choice(keys)]
    scale: Positive = 1.0
    source: Source = None


class ObjectiveConfig(Kinded):
    keys: ClassVar = {
        "likelihood": ("kinetic", "jacobian_norm"),
        "fokker_planck": (
            *("drift", "diffusion", "stationary", "matching_weight", "residual_weight"),
            *("directions", "robust", "time_points", "grading", "emphasis"),
        ),
        "ground_state": ("potential", "masses"),
        "reverse_kl": ("target", "annealing"),
    }
    required = ("drift", "diffusion", "potential", "target")

    kind: Annotated[str, choice(keys)] = "likelihood"
    kinetic: Weight = 0.0
    jacobian_norm: Weight = 0.0
    drift: DriftConfig | None = None
    diffusion: Annotated[Any, _DIFFUSION] = None
    stationary: bool = False
    matching_weight: Weight = 1.0
    residual_weight: Weight = 0.0
    directions: Count | None = None
    robust: bool = True
    time_points: Annotated[Count, Field(le=1000)] = 8
    grading: Annotated[Positive, Field(ge=1)] = 1.0
    emphasis: Weight = 0.0
    potential: PotentialConfig | None = None
    masses: Sizes = 1.0
    target: TargetConfig | None = None
    annealing: Share = 0.5
