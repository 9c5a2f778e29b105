"""What the tasks without data share: coordinates, defaults, and trying the user's functions."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.user_functions import guarded, tolerating
from cnf.config.functions import FunctionConfig
from cnf.config.limits import require_room_to_train
from cnf.config.particles import PairsConfig
from cnf.config.references import blaming
from cnf.config.root import Config, resolve
from cnf.data.cells import numbered_names
from cnf.data.columns import Columns, ModelledColumn
from cnf.data.ends import ends_in
from cnf.errors import FunctionError, InputError, notify, quoted, suggestion
from cnf.fields.box import Box
from cnf.flow.model import CNF
from cnf.objectives.base import Equation, EquationObjective
from cnf.plots import overview
from cnf.plots import particles as particle_plots
from cnf.problems.densities import Estimate
from cnf.runs.format import Architecture
from cnf.runs.run import Run, saved_flow
from cnf.runs.saved_flow import SavedFlow
from cnf.tasks.base import Task, bounding_transform
from cnf.tasks.fine_tuning import read_start
from cnf.tasks.particles import pair_defaults, species_of
from cnf.training.sample_gradients import require_equal_steps
from solvers import SolverError

_Equation = TypeVar("_Equation", bound=Equation)

TRIAL_POINTS = 67  # Unlike any dimension of interest, so that swapped axes show.


class TrialCall(NamedTuple):
    """A call of one of the objective's functions, with the shapes that its result may have."""

    key: str
    function: Callable
    arguments: list[Tensor]
    shapes: list[tuple[int, ...]]


class EquationTask(Task, Generic[_Equation]):
    """Trains a flow on an `Equation`. A subclass builds that, and measures its solution."""

    natural: ClassVar[dict[str, Any]] = {}
    """The defaults of `train` for the natural gradient, if the equation has that."""

    def __init__(self, config: Config) -> None:
        config, self.start = read_start(config)
        dim = config.model.dim
        assert dim is not None
        self.config = config = self.resolve(config)
        require_room_to_train(config)
        if config.train.optimizer == "natural":
            require_equal_steps(config.solver.build())
        self.dtype, self.facts, self.arrays = config.dtype, {"solution": None}, {}
        self.columns = _coordinates(config, dim, self.start)
        self.transform = (
            bounding_transform(self.columns, Architecture.of(config.model, dim).whiten)
            if self.start is None
            else self.start.weights.transform
        )
        try:
            self.equation = self.build(config.objective, dim)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"In the config's objective section: {error}") from None
        self.batch_size = size = max(config.train.batch_size or TRIAL_POINTS, 2)
        self.objective = EquationObjective(self.equation, size, config.seed, self.annealing)

    @classmethod
    def resolve(cls, config: Config) -> Config:
        """Return the config with an equation's defaults."""
        model = {"hidden": [32, 32], "activation": "silu", "time_degree": 4, "affine": True}
        train = {
            "steps": round(2000 * config.train.effort),
            "batch_size": 256,
            "optimizer": "soap",
            "learning_rate": 0.02,
            "hold": 0.0,
            "momentum": 0.9,
            "weight_decay": 0.0,
            "average_share": 0.05,
            "patience": None,
        }
        transform = {"kind": "standardize"}
        pairs = isinstance(config.model.field, PairsConfig)
        if pairs:
            model |= pair_defaults(laplacians=config.objective.kind != "reverse_kl")
        if cls.natural and (config.train.optimizer or (pairs and "natural")) == "natural":
            train |= cls.natural | {"optimizer": "natural", "average_share": 0.1}
            train |= {"steps": round(cls.natural["steps"] * config.train.effort)}
        return resolve(config, {"model": model | {"transform": transform}, "train": train})

    @abstractmethod
    def build(self, keys: Any, dim: int) -> _Equation:
        """Return the equation that `keys`, the config's objective section, describes."""

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        """Yield a call of each function that the user may have written, at times and points."""
        yield from ()

    @abstractmethod
    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        """Return the solution's errors on about n fresh samples, for `metrics.json`.

        Only this may consult a built-in problem's answer. An entry `converged`, true or false,
        must not rest on one. An entry `advice` takes the place of that method's.
        """

    def advice(self, solution: dict[str, Any]) -> str:
        """Say what is wrong with a measured solution that has not converged, and what to change.

        These are whole sentences, which follow "The run has not converged."
        """
        return f"Raise train.steps, or {self.enlarging}."

    @property
    def of_particles(self) -> bool:
        """Whether the field is one of pairs, whose keys are measured from the equation."""
        return isinstance(self.config.model.field, PairsConfig)

    @property
    def enlarging(self) -> str:
        """The advice on how to give the field more freedom."""
        if not self.of_particles:
            return "widen model.hidden"
        return (
            "raise model.field.channels or model.field.basis (or add model.field.centres, if the "
            "system is not round)"
        )

    def prepare(self, flow: CNF) -> None:
        """Start from the identity, and try the user's functions out on its samples."""
        self.start_at_rest(flow)
        self.try_out_field(flow, None)
        self.attach_transform(flow)
        like = next(flow.parameters())
        generator = torch.Generator(like.device).manual_seed(self.config.seed)
        n = TRIAL_POINTS + (flow.event_shape == (TRIAL_POINTS,))
        with blaming("model.base could not be sampled"):
            x = flow.sample(n, t=0.0, generator=generator)
        t = like.new_empty(n, 1).uniform_(0, flow.t1, generator=generator)
        for call in self.trial_calls(t, x):
            _notice_mixing(call, _checked_result(call, x))
            _notice_seams(call, self.columns, flow.space)
        # Uncompiled, a whole batch of particles takes long.
        few = EquationObjective(self.equation, 4, self.config.seed)
        self.try_out_objective(few if self.of_particles else self.objective, flow, generator)

    def try_out_shapes(self, x: Tensor) -> None:
        """Name what is wrong with the functions' results, before a flow is sized by them."""
        x = x[:TRIAL_POINTS].to(self.config.device, getattr(torch, self.dtype))
        for call in self.trial_calls(x.new_zeros(len(x), 1), x):
            _checked_result(call, x)

    @torch.no_grad()
    def report(self, run: Run) -> dict[str, Any]:
        flow = saved_flow(run).flow(fused=True)
        try:
            solution = self.measure(flow, self.config.train.evaluation_samples)
        except (DerivativeError, SolverError) as error:  # which training may not have met
            advice = f"Its error cannot be measured. {error}"
            return {"solution": {"converged": False, "advice": advice}}
        if not solution.get("converged", True) and "advice" not in solution:
            solution["advice"] = self.advice(solution)
        return {"solution": solution}

    @classmethod
    def figure(cls, run: Run, flow: CNF) -> Figure:
        if (species := species_of(saved_flow(run).manifest)) is None:
            return cls.figure_of_coordinates(run, flow)
        return particle_plots.overview(flow, species)

    @classmethod
    def figure_of_coordinates(cls, run: Run, flow: CNF) -> Figure:
        """Return `figure` for a flow that knows nothing of particles."""
        return cls.figure_over(run, flow, None)

    @classmethod
    def figure_over(cls, run: Run, flow: CNF, shown: overview.Shown) -> Figure:
        return overview.evolution(flow, [flow.t1], run.columns, shown=shown)

    def function_of(self, keys: FunctionConfig, dim: int) -> Callable:
        """Return one of the equation's functions."""
        return keys.build_for(self.config.model.event(dim))

    def on_host(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Return a function of the equation for trial points, in float64 on the CPU.

        Those may lie far from where it matters, so it may be NaN there.
        """

        @torch.no_grad()
        def call(x: Tensor) -> Tensor:
            with tolerating(1):
                return function(x.to(self.config.device, getattr(torch, self.dtype))).cpu().double()

        return call

    def fresh_generator(self, flow: CNF) -> torch.Generator:
        """Return a seeded stream unlike the one that training drew from."""
        device = next(flow.parameters()).device
        return torch.Generator(device).manual_seed(self.config.seed ^ 0x9E3779B9)


def with_error(name: str, estimate: Estimate) -> dict[str, Any]:
    """Return an estimate and its standard error as entries of `metrics.json`."""
    return {name: finite(estimate.mean), f"{name}_standard_error": finite(estimate.standard_error)}


def finite(value: float | Tensor) -> float | None:
    """Return a number as JSON can hold it."""
    return float(value) if math.isfinite(value) else None


def _checked_result(call: TrialCall, x: Tensor) -> Tensor:
    """Call a function at the points x before training does, and name what is wrong with it."""
    key, shapes = f"objective.{call.key}", call.shapes
    result = guarded(key, call.function, *call.arguments)
    if not isinstance(result, Tensor) or tuple(result.shape) not in shapes:
        got = (
            f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        )
        raise InputError(
            f"{key} returned {got} for points of shape {tuple(x.shape)}; "
            f"make it return a tensor of shape {shapes[0]}."
        )
    if result.dtype != x.dtype:
        raise InputError(f"{key} returned {result.dtype} for {x.dtype} points; end it with .to(x).")
    return result


def _notice_mixing(call: TrialCall, result: Tensor) -> None:
    if result.shape[:1] == call.arguments[-1].shape[:1] and _mixes_points(call, result):
        notify(
            f"objective.{call.key} gives a point another value in another batch, so it mixes the "
            "points or their times, and the equation is not the one meant; reduce over the last "
            "axis only."
        )


@torch.no_grad()
def _notice_seams(call: TrialCall, columns: Columns, space: Box | None) -> None:
    """Point out a function that jumps where a periodic coordinate's ends meet."""
    (*times, x), key = call.arguments, f"objective.{call.key}"
    times = [t.repeat(3, 1) for t in times]
    for axis, ends in enumerate(ends_in(space, len(columns.names))):
        if ends is None or not ends.periodic:
            continue
        points = x.flatten(1).repeat(3, 1, 1)
        points[0, :, axis] = torch.linspace(ends.lower, ends.upper, len(x) + 2)[1:-1].to(x)
        points[1, :, axis], points[2, :, axis] = ends.lower, ends.upper
        points = points.view(-1, *x.shape[1:])
        with suppress(FunctionError):  # It need have no value on the seam itself.
            values = guarded(key, call.function, *times, points, zeros=math.inf)
            if values.shape[:1] != points.shape[:1]:  # One diffusion serves all points.
                return
            inside, lower, upper = values.reshape(3, len(x), -1)
            allowed = 1e-2 * inside.std(0) + 1e-4 * lower.abs()
            if ((upper - lower).abs() > allowed).any(1).float().mean() > 0.5:
                notify(
                    f"{key} differs at the two ends of {quoted(columns.names[axis])}, which are "
                    "one point; give model.space.periodic a whole period, in the function's units."
                )


@torch.no_grad()
def _mixes_points(call: TrialCall, result: Tensor) -> bool:
    """Say whether the later rows change when the earlier ones are replaced, and not by chance."""
    half = len(result) // 2

    def changes(arguments: list[Tensor]) -> bool:
        again = guarded(f"objective.{call.key}", call.function, *arguments)
        return bool((again - result)[half:].abs().max() > 1e-4 * result.abs().max())

    others = [torch.cat([part[-half:], part[half:]]) for part in call.arguments]
    return changes(others) and not changes(call.arguments)


def _coordinates(config: Config, dim: int, start: SavedFlow | None) -> Columns:
    names = config.model.names or numbered_names(dim)
    bounds = config.model.transform.bounds
    for name in bounds.keys() - names:
        raise InputError(
            f"model.transform names {quoted(name)}, no coordinate; {suggestion(name, names)}"
        )
    ends = [bounds.get(name, (None, None)) for name in names]
    if start is not None:
        ends = [(column.lower, column.upper) for column in start.manifest.columns.modelled]
        if any(bounds.get(name, had) != had for name, had in zip(names, ends, strict=True)):
            raise InputError(
                "model.transform gives other bounds than the run of train.init has, whose "
                "transform is kept; remove them."
            )
    modelled = [
        ModelledColumn(name=name, lower=lower, upper=upper)
        for name, (lower, upper) in zip(names, ends, strict=True)
    ]
    return Columns(source=names, modelled=modelled)
