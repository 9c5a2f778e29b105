"""The config's keys for what is learnt: the objective with its physics, and the base."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, model_validator

from cnf.errors import quoted
from cnf.experiment.sections import Kinded
from cnf.experiment.values import Count, Number, Positive, Share, Weight, choice

DATA_OBJECTIVES = ("likelihood", "flow_matching")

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

    means: Matrix | None = Field(None, description="The centres of the mixture's Gaussians.")
    weights: list[Positive] | None = Field(
        None, description="A weight for each mean; without them, each weighs 1."
    )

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

    kind: Annotated[str, choice(keys)] = Field(
        "normal", description="The standard normal, a Gaussian, a mixture, a run or your own."
    )
    mean: Numbers = Field(0.0, description="The Gaussian's mean: a number or a list.")
    scale: Sizes = Field(1.0, description="The standard deviations: a number or a list.")
    covariance: Matrix | None = Field(
        None, description="A covariance matrix, which `scale` multiplies on both sides."
    )
    path: str | None = Field(
        None, description="An earlier run, whose final density is copied into the new one."
    )
    source: Source = Field(
        None,
        description="`file.py:name` of a torch distribution, or of a function that returns one. "
        "With `run`, that run's own base.",
    )


class DriftConfig(Kinded):
    keys: ClassVar = {
        "ornstein_uhlenbeck": ("rate", "last_rate", "rotation", "matrix", "centre"),
        "double_well": ("depth",),
        "own": ("source",),
    }

    kind: Annotated[str, choice(keys)] = Field(
        description="b = A (centre - x), b = (depth (x1 - x1^3), -x2, ...), or your own."
    )
    rate: Finite = Field(1.0, description="The first entry of A's diagonal.")
    last_rate: Finite | None = Field(
        None, description="The last entry, to which the diagonal runs evenly; by default `rate`."
    )
    rotation: Finite = Field(
        0.0, description="A's entries just above the diagonal, and their negative just below."
    )
    matrix: Matrix | None = Field(None, description="A itself, in place of rates and rotation.")
    centre: Numbers = Field(0.0, description="Where the drift vanishes: a number or a list.")
    depth: Positive = Field(1.0, description="The strength of the double well.")
    source: Source = Field(None, description="`file.py:name` or `module:name` of drift(t, x).")


class PotentialConfig(Kinded):
    keys: ClassVar = {
        "harmonic": ("stiffness",),
        "quartic": ("coefficient",),
        "hooke": ("stiffness",),
        "own": ("source",),
    }

    kind: Annotated[str, choice(keys)] = Field(
        description="V = stiffness x^2 / 2 or coefficient x^4, summed; the first plus 1 / r12 for "
        "two particles in 3-D; or your own."
    )
    stiffness: Positive | None = Field(
        None, description="The spring constant: by default 1, and 0.25 for `hooke`."
    )
    coefficient: Positive = Field(1.0, description="The factor of x^4.")
    source: Source = Field(None, description="`file.py:name` or `module:name` of potential(x).")

    @model_validator(mode="after")
    def _usual_stiffness(self) -> Self:
        if self.stiffness is None and "stiffness" in self.keys[self.kind]:
            self.stiffness = 0.25 if self.kind == "hooke" else 1.0
        return self


class TargetConfig(_WithMixture):
    keys: ClassVar = {"mixture": ("means", "scale", "weights"), "own": ("source",)}

    kind: Annotated[str, choice(keys)] = Field(description="A sum of Gaussian bumps, or your own.")
    scale: Positive = Field(1.0, description="The standard deviation of each bump.")
    source: Source = Field(
        None, description="`file.py:name` or `module:name` of the unnormalised log-density."
    )


class ObjectiveConfig(Kinded):
    keys: ClassVar = {
        "likelihood": ("kinetic", "jacobian_norm", "noise", "warm_start", "pairing"),
        "flow_matching": ("pairing",),
        "fokker_planck": (
            *("drift", "diffusion", "stationary", "matching_weight", "residual_weight"),
            *("directions", "robust", "time_points", "grading", "emphasis"),
        ),
        "ground_state": ("potential", "masses"),
        "reverse_kl": ("target", "annealing"),
    }
    required = ("drift", "diffusion", "potential", "target")

    kind: Annotated[str, choice(keys)] = Field(
        "likelihood", description="The first two fit data, and the others solve an equation."
    )
    kinetic: Weight = Field(0.0, description="The weight of the integral of the squared velocity.")
    jacobian_norm: Weight = Field(
        0.0, description="The weight of the integral of the Jacobian's squared Frobenius norm."
    )
    noise: Share = Field(
        0.0,
        description="The standard deviation of noise on the transformed rows, which fades to none. "
        "Tables choose by their size.",
    )
    warm_start: Share = Field(
        0.0, description="The share of the budget that goes to flow matching first."
    )
    pairing: Annotated[str, choice(["independent", "optimal_transport"])] = Field(
        "independent", description="How flow matching pairs a batch's rows with base samples."
    )
    drift: DriftConfig | None = Field(
        None, description="The drift b: a section, its kind, or `file.py:name`."
    )
    diffusion: Annotated[Any, _DIFFUSION] = Field(
        None, description="D: a number, a list, a list of rows, or `file.py:name`."
    )
    stationary: bool = Field(False, description="Solve for the density that does not change.")
    matching_weight: Weight = Field(1.0, description="The weight of the velocity's squared error.")
    residual_weight: Weight = Field(0.0, description="The weight of log p's squared residual.")
    directions: Count | None = Field(
        None, description="Estimate the residual's curvature from this many random directions."
    )
    robust: bool = Field(True, description="Errors above the batch's mean count linearly.")
    time_points: Annotated[Count, Field(le=1000)] = Field(
        8, description="Random times for each block."
    )
    grading: Annotated[Positive, Field(ge=1)] = Field(
        1.0, description="Above 1, the times crowd towards the start."
    )
    emphasis: Weight = Field(0.0, description="Times count in proportion to t to this power.")
    potential: PotentialConfig | None = Field(
        None, description="The potential V: a section, its kind, or `file.py:name`."
    )
    masses: Sizes = Field(1.0, description="A mass, or one for each coordinate.")
    target: TargetConfig | None = Field(
        None, description="The unnormalised density: a section, or `file.py:name`."
    )
    annealing: Share = Field(
        0.5, description="The share of training over which the aim moves from base to target."
    )

    @model_validator(mode="after")
    def _pairing_has_a_use(self) -> Self:
        if self.kind == "likelihood" and self.pairing != "independent" and not self.warm_start:
            raise ValueError("only flow matching pairs rows; set warm_start, or remove pairing.")
        return self
