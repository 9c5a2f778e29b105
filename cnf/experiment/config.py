"""The config's schema. A key may be added, and a default improved; none may be taken away."""

import copy
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cnf.errors import quoted
from cnf.experiment.data_config import DataConfig
from cnf.experiment.objective_config import BaseConfig, ObjectiveConfig
from cnf.experiment.sections import Section
from cnf.experiment.train_config import TrainConfig
from cnf.experiment.values import (
    Count,
    Names,
    Number,
    Positive,
    Whole,
    Widths,
    choice,
    or_auto,
)

_ACTIVATIONS = ("silu", "tanh", "softplus", "gelu", "sigmoid", "sine")
_FIXED_STEP_METHODS = ("euler", "midpoint", "rk4")
# The defaults that differ when an equation takes the place of data.
_EQUATION_MODEL: dict[str, Any] = {"hidden": [32, 32], "time_degree": 4, "affine": True}
_EQUATION_TRAINING: dict[str, Any] = {"optimizer": "soap", "learning_rate": 2e-2}


class TransformConfig(Section):
    shorthand = "kind"

    kind: Annotated[str, choice(["standardize", "whiten"])] = "standardize"
    positive: Names = []
    bounded: dict[str, list[Number | None]] = {}

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        for name, pair in self.bounded.items():
            ends = [-math.inf, math.inf]
            limits = [end if v is None else v for v, end in zip(pair, ends, strict=False)]
            if len(pair) != 2 or not limits[0] < limits[1]:
                raise ValueError(f"{quoted(name)} has bounds {pair}; write [lower, upper].")
            if name in self.positive:
                raise ValueError(f"{quoted(name)} is both positive and bounded; keep one.")
            pair[:] = [limit if math.isfinite(limit) else None for limit in limits]
        return self

    @property
    def bounds(self) -> dict[str, tuple[float | None, float | None]]:
        positive = dict.fromkeys(self.positive, (0.0, None))
        return {**positive, **{name: (low, high) for name, (low, high) in self.bounded.items()}}


class ModelConfig(Section):
    dim: Annotated[Count, Field(le=10**5)] | None = None
    hidden: Widths = [128, 128]
    activation: Annotated[str, choice(_ACTIVATIONS)] = "silu"
    time: Annotated[str, choice(["gate", "concat", "none"])] = "gate"
    time_degree: Annotated[Count, Field(le=100)] = 1
    affine: bool = False
    blocks: Annotated[Count, Field(le=1000)] = 1
    t1: Positive = 1.0
    base: BaseConfig = Field(default_factory=BaseConfig)
    transform: TransformConfig = Field(default_factory=TransformConfig)


class SolverConfig(Section):
    shorthand = "method"

    method: str = "tsit5"
    steps: Annotated[Count | Literal["auto"] | None, or_auto("a whole number above 0")] = None
    rtol: Positive = 1e-5
    atol: Positive = 1e-5
    max_steps: Count = 10_000
    max_step_size: Positive | None = None
    adjoint: Annotated[str, choice(["direct", "checkpoint", "backsolve"])] = "direct"

    @model_validator(mode="after")
    def _fixed_unless_asked(self) -> Self:
        """Take the fastest way, fixed steps, unless a key speaks of adaptive ones."""
        given = set(self.model_fields_set)
        adaptive = given & {"rtol", "atol", "max_step_size"} or self.adjoint == "backsolve"
        if "method" not in given and (self.steps or not (adaptive or "steps" in given)):
            self.method = "rk4"
        library, colon, name = self.method.strip().partition(":")
        library = library.casefold()
        self.method = library + colon + (name if library == "scipy" else name.casefold())
        if self.method in _FIXED_STEP_METHODS and self.steps is None:
            self.steps = "auto"
        if "adjoint" not in given and self.steps is None:
            # An adaptive solve's graph has no bound on its size, and SciPy's has no graph at all.
            self.adjoint = "backsolve" if self.method.startswith("scipy:") else "checkpoint"
        return self


class TraceConfig(Section):
    shorthand = "kind"

    kind: Annotated[str, choice(["exact", "hutchinson", "hutchplusplus"])] = "exact"
    probes: Count | None = None
    noise: Annotated[str, choice(["rademacher", "gaussian"])] | None = None

    @model_validator(mode="after")
    def _keys_of_the_kind(self) -> Self:
        if self.kind == "exact":
            if self.probes or self.noise:
                raise ValueError("the exact trace has no probes; set trace.kind, or remove them.")
            return self
        fewest = 2 if self.kind == "hutchplusplus" else 1
        self.probes, self.noise = self.probes or fewest, self.noise or "rademacher"
        if self.probes < fewest:
            raise ValueError(f"{self.kind} needs at least {fewest} probes; raise trace.probes.")
        return self


class Config(Section):
    data: DataConfig | None = None
    model: ModelConfig = Field(default_factory=ModelConfig)
    solver: SolverConfig = Field(default_factory=SolverConfig)
    trace: TraceConfig = Field(default_factory=TraceConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    device: str = "auto"
    dtype: Annotated[str, choice(["float32", "float64"])] = "float32"

    @field_validator("device")
    @classmethod
    def _device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", value.casefold()):
            raise ValueError(f"{quoted(value)} is not a device; use auto, cpu, cuda or cuda:N.")
        return value.casefold()

    @model_validator(mode="after")
    def _objective_has_its_data(self) -> Self:
        kind = self.objective.kind
        if kind == "likelihood":
            if self.data is None:
                raise ValueError(
                    "there is no data to fit; add a line such as data: {path: table.csv}."
                )
            return self
        if self.data is not None:
            raise ValueError(f"the objective {kind} uses no data; remove the data section.")
        if self.model.dim is None:
            raise ValueError(f"the objective {kind} needs a dimension; add model: {{dim: 2}}.")
        if self.trace.kind != "exact":
            raise ValueError(
                f"the objective {kind} takes the exact trace; remove the trace section."
            )
        for section, defaults in ((self.model, _EQUATION_MODEL), (self.train, _EQUATION_TRAINING)):
            for key in defaults.keys() - section.model_fields_set:
                setattr(section, key, copy.copy(defaults[key]))
        if self.objective.stationary and "momentum" not in self.train.model_fields_set:
            self.train.momentum = 0.25  # With more, a drift that circulates makes training orbit.
        return self
