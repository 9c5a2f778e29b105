"""The task of a Fokker-Planck equation, evolving or stationary."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import safetensors.numpy
import torch
from matplotlib.figure import Figure
from torch import Tensor

from cnf.calculus.user_functions import tolerating
from cnf.config.fields import NetworkConfig
from cnf.config.objectives import FokkerPlanckConfig
from cnf.config.root import Config, SolverConfig, resolve
from cnf.data.files import atomic_write
from cnf.errors import InputError, notify, quoted
from cnf.fields.box import Bounds
from cnf.flow.boxed_base import BoxedBase, gaussians_of
from cnf.flow.model import CNF
from cnf.objectives.coefficients import drift_at
from cnf.objectives.diffusion import diffusion_at
from cnf.objectives.distributed import ProcessGroup
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.plots import overview
from cnf.problems.catalog import DoubleWell, OrnsteinUhlenbeck
from cnf.problems.densities import Estimate, kl_divergence
from cnf.runs import format as layout
from cnf.runs.run import Run, saved_arrays
from cnf.runs.saved_flow import converged_solver
from cnf.tasks import convergence
from cnf.tasks.equation import EquationTask, TrialCall, with_error
from cnf.training.base import Trainer
from cnf.training.box_marching import LineMarchingTrainer, VolumeMarchingTrainer
from cnf.training.gauss_newton import GaussNewtonTrainer
from cnf.training.marching import MarchingTrainer
from cnf.training.schedule import Budget
from cnf.training.stationary import StationaryTrainer
from solvers import Solver

# The exact residual costs one direction a coordinate, so it is measured on fewer samples.
_MOST_RESIDUAL_NUMBERS = 2**15
_FEW_BLOCKS = 4  # Beyond so many, a solve is dear enough to take fewer samples.
_MOST_DIMENSIONS = 16  # Beyond, a network has too many weights for Gauss-Newton steps.
_OF_THE_OPTIMIZER = {
    *("optimizer", "learning_rate", "hold", "momentum", "weight_decay", "average_share"),
}
# The keys that tune a descent. A config that gives any of them, or a count of steps, asks for one.
_OF_DESCENT = {
    "model": set(NetworkConfig.model_fields) - {"t1", "shape"},
    "solver": set(SolverConfig.model_fields),
    "objective": {
        *("matching_weight", "residual_weight", "directions", "robust"),
        *("time_points", "grading", "emphasis"),
    },
    "train": {"batch_size", "average_steps", "validate_every", "patience", *_OF_THE_OPTIMIZER},
}


class FokkerPlanckTask(EquationTask[FokkerPlanck]):
    kind = "fokker_planck"

    @classmethod
    def resolve(cls, config: Config) -> Config:
        dim, keys = config.model.dim or 1, config.objective.options
        tuned = any(getattr(config, name).model_fields_set & of for name, of in _OF_DESCENT.items())
        shaped = len(config.model.event(dim)) > 1
        tuned = tuned or config.train.steps is not None or config.model.field.kind != "mlp"
        method = keys["method"] or (
            "descent" if tuned or shaped or dim > _MOST_DIMENSIONS else "gauss_newton"
        )
        config = config.replace(objective=config.objective.replace(method=method))
        if method == "gauss_newton":
            return _for_gauss_newton(config, dim, keys["stationary"])
        if keys["method"] is None and not tuned and dim > _MOST_DIMENSIONS:
            # In many dimensions, a sample says more.
            steps = None if config.train.seconds else round(600 * config.train.effort)
            train = {"steps": steps, "batch_size": 64}
            config = config.with_defaults({"train": train, "objective": {"time_points": 4}})
        if keys["stationary"]:  # With more momentum, a drift that circulates makes training orbit.
            config = config.with_defaults({"train": {"momentum": 0.25}})
        return super().resolve(config)

    def own_trainer(self, flow: CNF, budget: Budget, group: ProcessGroup) -> Trainer | None:
        if self.config.objective.options["method"] == "descent":
            return None
        trainer: type[GaussNewtonTrainer] = MarchingTrainer
        if self.equation.stationary:
            trainer = StationaryTrainer
        elif flow.space is not None:
            trainer = LineMarchingTrainer if flow.space.dim == 1 else VolumeMarchingTrainer
        return trainer(self.equation, flow, self.config, budget, group)

    def build(self, keys: FokkerPlanckConfig, dim: int) -> FokkerPlanck:
        diffusion = keys.build_diffusion()
        if isinstance(diffusion, list) and len(diffusion) != dim:
            raise InputError(f"objective.diffusion has {len(diffusion)} entries; give it {dim}.")
        functions = {"drift": self.function_of(keys.drift, dim), "diffusion": diffusion}
        options = {
            key: value for key, value in keys.options.items() if key not in ("tolerance", "method")
        }
        equation = FokkerPlanck(**options | functions)
        noiseless = not callable(diffusion) and not torch.as_tensor(equation.diffusion).any()
        if noiseless and keys.stationary and keys.method == "gauss_newton":
            raise InputError(
                "objective.diffusion is 0, and particles without noise settle into no stationary "
                "density; give it a positive value, or remove objective.stationary."
            )
        return equation

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        n, dim = x.flatten(1).shape
        yield TrialCall("drift", self.equation.drift, [t, x], [tuple(x.shape)])
        if callable(diffusion := self.equation.diffusion):
            shapes = [(n,), (n, 1), (n, dim), (n, dim, dim), (), (1,), (dim,), (dim, dim)]
            yield TrialCall("diffusion", diffusion, [t, x], shapes)

    def prepare(self, flow: CNF) -> None:
        kept = self.transform
        if not self.equation.stationary and (kept.warped or kept.shift.any()):
            raise InputError(
                "train.init names a run whose transform would move the density at t = 0; start "
                "from one that evolves in time, or give that run as model.base."
            )
        super().prepare(flow)
        self._require_noise_at_walls(flow)
        self._notice_folded_start(flow)
        self._notice_negative_diffusion(flow)

    def _notice_negative_diffusion(self, flow: CNF) -> None:
        """Point out a function for the diffusion that is negative where the base has mass."""
        if not callable(self.equation.diffusion):
            return
        with torch.no_grad(), tolerating(1):
            x = flow.sample(1000, t=0.0, generator=self.fresh_generator(flow))
            t = x.new_full((), flow.t1 if self.equation.stationary else 0.0)
            values = diffusion_at(
                self.equation.diffusion, t, x.flatten(1), flow.event_shape, order=0
            ).values
        values = values if values.ndim == 2 else torch.linalg.eigvalsh(values.nan_to_num(0, 0, 0))
        negative = (values.amin(1) < -1e-5 * values.amax(1).abs()).float().mean()
        if negative >= 0.005:
            notify(
                f"objective.diffusion is negative at {negative:.1%} of the base's samples, where "
                "the equation has no solution; bound those coordinates in model.transform."
            )

    def _notice_folded_start(self, flow: CNF) -> None:
        """Point out a Gaussian start that is centred beyond a wall, as the default one may be."""
        if self.equation.stationary or not isinstance(base := flow.base, BoxedBase):
            return
        if (parts := gaussians_of(base.inner, base.box.dim)) is None:
            return
        ends = Bounds(base.box, parts.means)
        for axis in (ends.walled & ends.beyond(parts.means).any(0)).nonzero()[:, 0].tolist():
            notify(
                f"The start has a mean beyond the walls of {quoted(self.columns.names[axis])}, and "
                "is reflected until it lies between them; give model.base a mean there, or make "
                "it uniform."
            )

    @torch.no_grad()
    def _require_noise_at_walls(self, flow: CNF) -> None:
        """Refuse a wall that the drift crosses in a coordinate without noise."""
        if flow.space is None:
            return
        x = flow.sample(64, t=0.0, generator=self.fresh_generator(flow)).flatten(1)
        ends, t = Bounds(flow.space, x), x.new_full((), flow.t1 if self.equation.stationary else 0)
        for axis in ends.walled.nonzero()[:, 0].tolist():
            normal = torch.eye(x.shape[1]).to(x)[axis]
            for end, outward in ((ends.lower, -1), (ends.upper, 1)):
                on_wall, event = torch.where(normal > 0, end, x), flow.event_shape
                with tolerating(1):
                    drift = drift_at(self.equation, t, on_wall, event)
                    diffusion = diffusion_at(self.equation.diffusion, t, on_wall, event, order=0)
                noise = diffusion.times(normal.expand_as(x))[:, axis]
                if ((noise == 0) & (outward * drift[:, axis] > 0)).any():
                    raise InputError(
                        f"The drift pushes {quoted(self.columns.names[axis])} into a wall, and no "
                        "noise turns it back, so mass would pile up there with no density; give "
                        "that coordinate a positive objective.diffusion, or remove its walls."
                    )

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        equation, like, dim = self.equation, next(flow.parameters()), math.prod(flow.event_shape)
        generator = self.fresh_generator(flow)
        cost = max(len(flow.blocks) // _FEW_BLOCKS, 1)
        count = min(n, max(_MOST_RESIDUAL_NUMBERS // dim // cost**2, 16 * min(cost, 8)))
        assessed = convergence.assess(equation, flow, self.config, self.fresh_generator(flow))
        self.arrays = {} if assessed.particles is None else {"particles": assessed.particles}
        t = like.new_full((count,), flow.t1)
        t = t if equation.stationary else t.uniform_(0, flow.t1, generator=generator)
        residual = equation.residual(flow, flow.sample(count, t=t, generator=generator), t)
        found = with_error("mean_square_residual", Estimate.of(residual.square()))
        if (known := self._known_solution(flow, t)) is not None:
            precise = copy.deepcopy(flow).to("cpu", torch.float64)
            precise.solver = converged_solver(torch.float64)
            n = max(n // cost, min(n, 512))
            distance = kl_divergence(known, precise, n, self.fresh_generator(precise))
            found |= with_error("kl", distance)
        return found | assessed.entries

    def report(self, run: Run) -> dict[str, Any]:
        entries = super().report(run)
        with atomic_write(run.folder / layout.DATA) as scratch:  # now with the simulated particles
            scratch.write_bytes(safetensors.numpy.save(self.arrays))
        return entries

    @classmethod
    def figure_over(cls, run: Run, flow: CNF, shown: overview.Shown) -> Figure:
        shares = (1,) if run.config["objective"]["stationary"] else convergence.FRACTIONS_SHOWN
        particles = None
        if (run.folder / layout.DATA).exists():
            particles = saved_arrays(run).get("particles")
        if len(flow.blocks) > _FEW_BLOCKS:
            _coarsen(flow)
        times = [flow.t1 * share for share in shares]
        return overview.evolution(flow, times, run.columns, particles, shown)

    def _known_solution(self, flow: CNF, t: Tensor) -> Any:
        """Return a built-in drift's exact density, if it holds for this start and domain."""
        equation, model, dim = self.equation, self.config.model, flow.event_shape[0]
        if (
            not isinstance(equation.drift, OrnsteinUhlenbeck | DoubleWell)
            or callable(equation.diffusion)
            or self.transform.bounded
            or flow.space is not None
            or not (flow.base is None or equation.stationary)
        ):
            return None
        identity = torch.eye(dim, dtype=torch.float64)
        diffusion = diffusion_at(equation.diffusion, t, identity, (dim,), order=0).times(identity)
        return equation.drift.solution(diffusion, None if equation.stationary else model.t1)


@torch.no_grad()
def _coarsen(flow: CNF) -> None:
    """Give a flow of short blocks the fewest fixed steps whose error a picture cannot show."""
    solver, generator = flow.solver, torch.Generator(next(flow.parameters()).device)
    x, log_prob = flow.rsample_and_log_prob(64, generator=generator.manual_seed(0))
    for steps in (1, 2):
        flow.solver = Solver("rk4", steps=steps)
        if (flow.log_prob(x) - log_prob).abs().max() < 0.01:
            return
    flow.solver = solver


def _for_gauss_newton(config: Config, dim: int, stationary: bool) -> Config:
    """Return the config with the first network of a method that widens it as it needs to."""
    if stationary:
        hidden = [min(16 + 2 * dim, 40), 20]
    else:  # In many dimensions, one wide layer does more with as many weights.
        hidden = [12 + 2 * dim] * 2 if dim <= 4 else [min(5 * dim, 48)]
    fixed = {"activation": "tanh", "time": "concat", "affine": True, "harmonics": 1, "blocks": 1}
    model = {"hidden": hidden, "time_degree": 1 if stationary or dim > 12 else 2, **fixed}
    defaults = {"model": model | {"transform": {"kind": "standardize"}}, "train": {"steps": None}}
    config = resolve(config, defaults)
    unusable = [f"model.{key}" for key in fixed if getattr(config.model, key) != fixed[key]]
    unusable += [
        f"train.{key}" for key in sorted(_OF_THE_OPTIMIZER & config.train.model_fields_set)
    ]
    unusable += ["model.shape"] if len(config.model.event(dim)) > 1 else []
    unusable = ["train.init"] if config.train.init is not None else unusable
    if config.model.field.kind != "mlp" or len(config.model.hidden) > 2:
        unusable.append("model.field" if config.model.field.kind != "mlp" else "model.hidden")
    if unusable:
        raise InputError(
            "The method gauss_newton fits one or two tanh layers in its own way, and cannot "
            f"follow {unusable[0]}; remove that key, or set objective.method to descent."
        )
    return config
