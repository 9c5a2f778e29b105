"""The whole config, its sections for the solver, the trace and training, and `resolve`."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, field_validator, model_validator

from cnf.config.data import DEFAULT_TOY_ROWS, DataConfig
from cnf.config.model import ModelConfig, UniformBaseConfig
from cnf.config.objectives import LikelihoodConfig, ObjectiveConfig
from cnf.config.sections import OneOf, Section, chosen
from cnf.config.types import (
    Count,
    Finite,
    Fraction,
    Matrix,
    Positive,
    Repeats,
    Weight,
    Whole,
    choice,
    or_auto,
)
from cnf.errors import InputError, listing, quoted
from cnf.flow.estimators import NOISES, Estimator, Hutchinson, HutchPlusPlus
from solvers import PID, Grid, Solver, Tableau
from solvers.methods import OWN_METHODS
from solvers.options import ADJOINTS

Defaults = Mapping[str, Any]
"""Values for keys that the user may have left out, nested as the config's sections are."""

_ESTIMATORS: dict[str, type[Estimator]] = {"hutchinson": Hutchinson, "hutchplusplus": HutchPlusPlus}
_NO_MPS = "mps has no float64, in which a run is kept and evaluated; use cpu."
FIRST_AUTOMATIC_STEPS = 4


def _as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


class SolverConfig(Section):
    shorthand = "method"

    method: str = chosen(
        f"{listing(f'`{name}`' for name in OWN_METHODS)}, `torchdiffeq:NAME` or `scipy:NAME`. "
        "With adaptive steps, the default is `tsit5`."
    )
    tableau: Matrix | None = Field(
        None,
        description="Your own method, in place of a name: the rows of its Butcher matrix, then its "
        "weights, and for adaptive steps those of an embedded method.",
    )
    steps: Annotated[
        Repeats | Literal["auto"] | None, or_auto("a whole number from 1 to 100,000")
    ] = chosen(
        "Equal steps for each block; `auto` adds steps as needed. `null` takes adaptive ones, and "
        "is the default if another key speaks of those."
    )
    grid: list[Finite] | None = Field(
        None, description="In place of `steps`: the times to step between, from 0 to `model.t1`."
    )
    rtol: Positive = Field(1e-5, description="The relative tolerance of adaptive steps.")
    atol: Positive = Field(1e-5, description="The absolute tolerance of adaptive steps.")
    density_rtol: Positive | None = Field(
        None, description="In place of `rtol` for log p and the other integrals along a path."
    )
    density_atol: Positive | None = Field(None, description="Likewise, in place of `atol`.")
    per_sample: bool = Field(False, description="Let each sample adapt its own steps.")
    pid: Annotated[list[Weight], Field(min_length=2, max_length=3)] | None = Field(
        None,
        description="The step controller's proportional, integral and any derivative gain; by "
        "default `[0, 1]`.",
    )
    max_steps: Count = Field(10_000, description="The most adaptive steps in a solve.")
    max_step_size: Positive | None = Field(None, description="The longest adaptive step.")
    adjoint: Annotated[str, choice(ADJOINTS)] = chosen(
        "`direct` is fastest, and `backsolve` takes constant memory. The default is `checkpoint` "
        "with adaptive steps, and `backsolve` with SciPy's methods."
    )

    @field_validator("method")
    @classmethod
    def _in_its_own_case(cls, method: str) -> str:
        library, colon, name = method.strip().partition(":")
        library = library.casefold()
        return library + colon + (name if library == "scipy" else name.casefold())

    def resolved(self) -> Self:
        """Return the section with its method, steps and adjoint filled in.

        Fixed steps are fastest, and are chosen unless a key that is set concerns adaptive ones.
        """
        given, steps = self.model_fields_set, self.steps
        keys = (self.density_rtol, self.density_atol, self.per_sample, self.pid)
        adaptive = given & {"steps", "rtol", "atol", "max_step_size"} or any(keys)
        adaptive = (adaptive or self.adjoint == "backsolve") and not (steps or self.grid)
        method = "tableau" if self.tableau else "tsit5" if adaptive else "rk4"
        method = self.method if "method" in given else method
        if self.tableau:
            adapts = len(self.tableau) > len(self.tableau[0]) + 1
        else:
            adapts = method not in OWN_METHODS or bool(OWN_METHODS[method].error)
        if steps is None and not (adapts or self.grid or any(keys)):
            steps = "auto"
        # An adaptive solve's graph has no bound on its size, and SciPy's has no graph at all.
        adjoint = "backsolve" if "scipy:" in method else "checkpoint"
        adjoint = "direct" if steps or self.grid else adjoint
        return self.replace(method=method, steps=steps, adjoint=self.adjoint or adjoint)

    def build(self, first_steps: int = FIRST_AUTOMATIC_STEPS) -> Solver:
        try:
            return Solver(
                self._method(),
                steps=first_steps if self.steps == "auto" else self.steps,
                rtol=_by_part(self.rtol, self.density_rtol),
                atol=_by_part(self.atol, self.density_atol),
                control=self._control(),
                **self.model_dump(include={"max_steps", "max_step_size", "per_sample", "adjoint"}),
            )
        except ValueError as error:
            raise InputError(f"In the config's solver section: {error}") from None

    def _method(self) -> str | Tableau:
        if self.tableau is None:
            return self.method
        if self.method != "tableau":
            raise ValueError("method and tableau both name the method: remove one.")
        stages = len(self.tableau[0])
        if len(self.tableau) - stages not in (1, 2):
            raise ValueError(f"tableau needs {stages} rows, and then one or two of weights.")
        return Tableau.from_butcher(self.tableau[:stages], *self.tableau[stages:])

    def _control(self) -> PID | Grid | None:
        if self.grid is None:
            return PID(*self.pid) if self.pid else None
        for key in ("steps", "pid"):
            if getattr(self, key):
                raise ValueError(f"grid and {key} both set the step size: remove one.")
        return Grid(self.grid)


def _by_part(position: float, density: float | None) -> float | dict[str, float]:
    return position if density is None else {"position": position, "density": density}


class TraceConfig(Section):
    shorthand = "kind"

    kind: Annotated[str, choice(["exact", *_ESTIMATORS])] = Field(
        "exact", description="How training steps get the divergence. Figures use the exact one."
    )
    probes: Repeats | None = chosen(
        "Random vectors for each row: at least and by default 1, or 2 for `hutchplusplus`."
    )
    noise: Annotated[str, choice(NOISES)] | None = chosen(
        "The probes' distribution; by default `rademacher`."
    )

    @model_validator(mode="after")
    def _keys_of_the_kind(self) -> Self:
        if self.kind == "exact":
            if self.probes or self.noise:
                raise ValueError("the exact trace has no probes; set trace.kind, or remove them.")
        elif self.probes and self.probes < (fewest := _ESTIMATORS[self.kind].fewest_probes):
            raise ValueError(f"{self.kind} needs at least {fewest} probes; raise trace.probes.")
        return self

    def resolved(self) -> Self:
        if self.kind == "exact":
            return self
        probes = self.probes or _ESTIMATORS[self.kind].fewest_probes
        return self.replace(probes=probes, noise=self.noise or "rademacher")

    def build(self) -> Literal["exact"] | Estimator:
        if self.kind == "exact":
            return "exact"
        return _ESTIMATORS[self.kind](**self.model_dump(exclude={"kind"}))


class TrainConfig(Section):
    init: Annotated[str | None, BeforeValidator(_as_text)] = Field(
        None, description="An earlier run, from whose weights and transform to start."
    )
    steps: Count | None = chosen("Stop after this many steps. With `seconds`, it has no default.")
    seconds: Positive | None = Field(
        None, description="Stop after this much wall-clock time, compiling and validation included."
    )
    effort: Annotated[Positive, Field(ge=0.001, le=100)] = Field(
        1.0,
        description="For an equation: multiplies the default `steps`, or the work and the accuracy "
        "that `gauss_newton` chooses.",
    )
    batch_size: Count = chosen("Rows or samples in a step, over all processes.")
    optimizer: Annotated[str, choice(["adam", "soap", "natural"])] = chosen(
        "Adam; SOAP, which is Adam in each weight matrix's eigenbases; or for a ground state or "
        "reverse KL the natural gradient, which is the default with a field of pairs."
    )
    learning_rate: Positive = chosen("The peak of a short rise and a cosine fall to zero.")
    hold: Fraction = chosen("The fraction of the budget before the rate begins to fall.")
    momentum: Fraction = chosen("The decay of the gradient's running mean.")
    weight_decay: Weight = chosen(
        "Each step shrinks the weight matrices by this times the learning rate."
    )
    average_share: Annotated[Positive, Field(le=1)] = chosen(
        "The fraction of the steps so far that the moving average of the weights spans."
    )
    average_steps: Count = Field(
        200, description="The most steps that the moving average of the weights spans."
    )
    validate_every: Count = Field(250, description="The most steps between two validations.")
    patience: Count | None = chosen(
        "After this many validations without a gain, anneal briefly and stop. "
        "`null` uses the whole budget."
    )
    evaluation_samples: Annotated[Count, Field(ge=16, le=10**8)] = Field(
        8192, description="Samples behind the errors that an equation's run reports."
    )
    compile: Annotated[bool | Literal["auto"], or_auto("true or false")] = Field(
        "auto", description="Compile the field. `auto` does where the run is long enough to gain."
    )
    checkpoint_seconds: Positive = Field(10.0, description="Seconds between two checkpoints.")
    figures: bool = Field(True, description="Draw the run's figures. `cnf plot` can do so later.")
    tensorboard: bool = Field(
        False, description="Also write the log as TensorBoard events, which needs that extra."
    )


class Config(Section):
    """What a training is asked to do. The keys declared `chosen` get their values in `resolve`."""

    data: DataConfig | None = Field(None, description="The rows to fit. An equation has none.")
    model: ModelConfig = Field(ModelConfig(), description="The flow's shape.")
    solver: SolverConfig = Field(
        SolverConfig(),
        description="The solver of training. Validation and saved runs use a converged one.",
    )
    trace: TraceConfig = Field(TraceConfig(), description="The trace of training.")
    objective: OneOf[ObjectiveConfig] = Field(
        LikelihoodConfig(), description="What training minimises."
    )
    train: TrainConfig = Field(TrainConfig(), description="The optimiser and its budget.")
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = Field(
        0, description="Fixes the split, the first weights, the batches and the probes."
    )
    device: str = Field(
        "auto",
        description="`cpu`, `cuda`, `cuda:N`, or `auto`, which solves on CUDA if there is any and "
        "returns its results on the CPU.",
    )
    dtype: Annotated[str, choice(["float32", "float64"])] = Field(
        "float32",
        description="The precision of training. If float32 would blur a column, the saved flow is "
        "float64.",
    )

    @field_validator("device")
    @classmethod
    def _device(cls, value: str) -> str:
        if value.casefold().startswith("mps"):
            raise ValueError(_NO_MPS)
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", value.casefold()):
            raise ValueError(f"{quoted(value)} is not a device; use auto, cpu, cuda or cuda:N.")
        return value.casefold()

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        objective = f"the objective {self.objective.kind}"
        uses_data = self.objective.uses_data
        if uses_data or (uses_data is None and self.data is not None):
            if self.data is None:
                raise ValueError(
                    "there is no data to fit; add a line such as data: {path: table.csv}."
                )
            if self.model.names:
                raise ValueError("a table's columns have their own names; remove model.names.")
            if uses_data and self.data.time is not None:
                raise ValueError(f"{objective} has one time; move data.time to data.context.")
        elif self.data is not None:
            raise ValueError(f"{objective} uses no data; remove the data section.")
        elif self.model.dim is None and self.train.init is None:
            raise ValueError(f"{objective} needs a dimension; add model: {{dim: 2}}.")
        elif self.model.transform.kind == "warp":
            raise ValueError(f"{objective} has no data to warp; remove transform.kind.")
        if self.train.optimizer == "natural" and not self.objective.has_costs:
            raise ValueError(f"{objective} has no natural gradient; remove train.optimizer.")
        if self.trace.kind != "exact" and not self.objective.uses_trace:
            raise ValueError(f"{objective} takes no trace estimator; remove the trace section.")
        return self


def resolve(config: Config, defaults: Defaults) -> Config:
    """Return a config with every key that was left out filled in. The argument stays as it is.

    `defaults` are those of the task. The rules that hold for every task are here.
    """
    resolved = config.with_defaults(defaults)
    evolves = (
        config.objective.kind == "fokker_planck" and not config.objective.options["stationary"]
    )
    has_base = "base" in config.model.model_fields_set or config.train.init is not None
    if config.model.space.ends and not (has_base or evolves):
        resolved = resolved.replace(
            model=resolved.model.replace(base=UniformBaseConfig(kind="uniform"))
        )
    train, data = resolved.train, resolved.data
    if config.train.steps is None:  # A budget in seconds displaces the task's in steps.
        train = train.replace(steps=None if train.seconds else defaults["train"]["steps"])
    if data is not None and data.toy is not None:
        data = data.replace(rows=data.rows or DEFAULT_TOY_ROWS)
    solver, trace = resolved.solver.resolved(), resolved.trace.resolved()
    return resolved.replace(data=data, solver=solver, trace=trace, train=train)


def find_device(name: str | torch.device) -> torch.device:
    """Return the device that the key `device` names, if this machine has it."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N.") from None
    if device.type == "mps":
        raise InputError(f'{_NO_MPS} A loaded flow can go there, by cnf.load(folder).to("mps").')
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name} on this machine; choose cpu or auto.")
    return device
