"""The config's schema. A key may be added, and a default improved; none may be taken away."""

import copy
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cnf.errors import quoted
from cnf.experiment.data_config import DataConfig
from cnf.experiment.objective_config import DATA_OBJECTIVES, BaseConfig, ObjectiveConfig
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

    kind: Annotated[str, choice(["standardize", "whiten", "warp"])] = Field(
        "standardize",
        description="`whiten` also removes correlations, and `warp` first removes skew and heavy "
        "tails. Data with the standard normal base: `warp`.",
    )
    positive: Names = Field([], description="Columns that are above 0.")
    bounded: dict[str, list[Number | None]] = Field(
        {},
        description="`{column: [lower, upper]}`, with `null` for an open end. Values must lie "
        "strictly inside.",
    )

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
    dim: Annotated[Count, Field(le=10**5)] | None = Field(
        None, description="The number of coordinates. An equation needs it."
    )
    hidden: Widths = Field(
        [96, 96],
        description="The layers' widths; add blocks before a third layer. Tables take 64 for few "
        "columns and up to 256 for many. Equations: `[32, 32]`.",
    )
    activation: Annotated[str, choice(_ACTIVATIONS)] = Field(
        "silu",
        description="The hidden layers' smooth function. Tables of up to four columns: `tanh`.",
    )
    time: Annotated[str, choice(["gate", "concat", "none"])] = Field(
        "gate", description="How time reaches the layers."
    )
    time_degree: Annotated[Count, Field(le=100)] = Field(
        1, description="The degree of the layers' polynomials in time. Equations: 4."
    )
    affine: bool = Field(False, description="Add A(t) z + b(t) to the field. Equations: `true`.")
    blocks: Annotated[Count, Field(le=1000)] = Field(
        1, description="Networks that share the time span, one after another."
    )
    t1: Positive = Field(1.0, description="The time of the data; the base is at 0.")
    base: BaseConfig = Field(
        default_factory=BaseConfig, description="The density at t = 0, before the transform."
    )
    transform: TransformConfig = Field(
        default_factory=TransformConfig,
        description="The fixed map from the flow's space to the table's units. For an equation it "
        "only imposes bounds, on `x1`, `x2` and so on.",
    )


class SolverConfig(Section):
    shorthand = "method"

    method: str = Field(
        "tsit5",
        description="`euler`, `midpoint`, `rk4`, `bosh3`, `tsit5`, `dopri5`, `torchdiffeq:NAME` or "
        "`scipy:NAME`. With fixed steps: `rk4`.",
    )
    steps: Annotated[Count | Literal["auto"] | None, or_auto("a whole number above 0")] = Field(
        None,
        description="Equal steps for each block, or `null` for adaptive ones. It is `auto`, which "
        "adds steps as needed, unless another key speaks of adaptive steps.",
    )
    rtol: Positive = Field(1e-5, description="The relative tolerance of adaptive steps.")
    atol: Positive = Field(1e-5, description="The absolute tolerance of adaptive steps.")
    max_steps: Count = Field(10_000, description="The most adaptive steps in a solve.")
    max_step_size: Positive | None = Field(None, description="The longest adaptive step.")
    adjoint: Annotated[str, choice(["direct", "checkpoint", "backsolve"])] = Field(
        "direct",
        description="`direct` is fastest, and `backsolve` takes constant memory. Adaptive steps: "
        "`checkpoint`; SciPy's methods: `backsolve`.",
    )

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

    kind: Annotated[str, choice(["exact", "hutchinson", "hutchplusplus"])] = Field(
        "exact", description="How training steps get the divergence. Figures use the exact one."
    )
    probes: Count | None = Field(
        None, description="Random vectors for each row: at least 1, or 2 for `hutchplusplus`."
    )
    noise: Annotated[str, choice(["rademacher", "gaussian"])] | None = Field(
        None, description="The probes' distribution; by default `rademacher`."
    )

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
    data: DataConfig | None = Field(None, description="The rows to fit. An equation has none.")
    model: ModelConfig = Field(default_factory=ModelConfig, description="The flow's shape.")
    solver: SolverConfig = Field(
        default_factory=SolverConfig,
        description="The solver of training. Validation and saved runs use a converged one.",
    )
    trace: TraceConfig = Field(default_factory=TraceConfig, description="The trace of training.")
    objective: ObjectiveConfig = Field(
        default_factory=ObjectiveConfig, description="What training minimises."
    )
    train: TrainConfig = Field(
        default_factory=TrainConfig, description="The optimiser and its budget."
    )
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = Field(
        0, description="Fixes the split, the first weights, the batches and the probes."
    )
    device: str = Field(
        "auto", description="`cpu`, `cuda`, `cuda:N`, or `auto`, which takes CUDA if there is any."
    )
    dtype: Annotated[str, choice(["float32", "float64"])] = Field(
        "float32",
        description="The precision of training. If float32 would blur a column, the saved flow is "
        "float64.",
    )

    @field_validator("device")
    @classmethod
    def _device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", value.casefold()):
            raise ValueError(f"{quoted(value)} is not a device; use auto, cpu, cuda or cuda:N.")
        return value.casefold()

    @model_validator(mode="after")
    def _objective_has_its_data(self) -> Self:
        kind = self.objective.kind
        if kind in DATA_OBJECTIVES:
            if self.data is None:
                raise ValueError(
                    "there is no data to fit; add a line such as data: {path: table.csv}."
                )
            if kind == "flow_matching" and self.trace.kind != "exact":
                raise ValueError("flow matching takes no trace; remove the trace section.")
            # Any other base was chosen for the standardised columns, which a warp would move.
            transform = self.model.transform
            if self.model.base.kind == "normal" and "kind" not in transform.model_fields_set:
                transform.kind = "warp"
            return self
        if self.data is not None:
            raise ValueError(f"the objective {kind} uses no data; remove the data section.")
        if self.model.dim is None:
            raise ValueError(f"the objective {kind} needs a dimension; add model: {{dim: 2}}.")
        if self.trace.kind != "exact":
            raise ValueError(
                f"the objective {kind} takes the exact trace; remove the trace section."
            )
        if self.model.transform.kind == "warp":
            raise ValueError(f"the objective {kind} has no data to warp; remove transform.kind.")
        for section, defaults in ((self.model, _EQUATION_MODEL), (self.train, _EQUATION_TRAINING)):
            for key in defaults.keys() - section.model_fields_set:
                setattr(section, key, copy.copy(defaults[key]))
        if self.objective.stationary and "momentum" not in self.train.model_fields_set:
            self.train.momentum = 0.25  # With more, a drift that circulates makes training orbit.
        return self
