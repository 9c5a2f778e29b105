"""The task of a Fokker-Planck equation, evolving or stationary."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cnf.config.objectives import FokkerPlanckConfig
from cnf.config.references import imported
from cnf.config.root import Config
from cnf.errors import InputError
from cnf.flow.model import CNF
from cnf.objectives.diffusion import diffusion_at
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.plots import overview
from cnf.problems.catalog import DoubleWell, OrnsteinUhlenbeck
from cnf.problems.densities import Estimate, kl_divergence
from cnf.runs.builder import converged_solver
from cnf.runs.run import Run
from cnf.tasks.equation import EquationTask, TrialCall, with_error

# The exact residual costs one direction a coordinate, so it is measured on fewer samples.
_MOST_RESIDUAL_NUMBERS = 2**15
_FRACTIONS_SHOWN = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # of the time span


class FokkerPlanckTask(EquationTask[FokkerPlanck]):
    kind = "fokker_planck"

    @classmethod
    def resolve(cls, config: Config) -> Config:
        if config.objective.options["stationary"]:
            # With more momentum, a drift that circulates makes training orbit.
            config = config.with_defaults({"train": {"momentum": 0.25}})
        return super().resolve(config)

    def build(self, keys: FokkerPlanckConfig, dim: int) -> FokkerPlanck:
        diffusion = imported(keys.diffusion, "objective.diffusion")
        if isinstance(diffusion, list) and len(diffusion) != dim:
            raise InputError(f"objective.diffusion has {len(diffusion)} entries; give it {dim}.")
        functions = {"drift": keys.drift.build(dim), "diffusion": diffusion}
        return FokkerPlanck(**keys.options | functions)

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        n, dim = x.shape
        yield TrialCall("drift", self.equation.drift, [t, x], [(n, dim)])
        if callable(diffusion := self.equation.diffusion):
            shapes = [(n,), (n, 1), (n, dim), (n, dim, dim), (), (1,), (dim,), (dim, dim)]
            yield TrialCall("diffusion", diffusion, [t, x], shapes)

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        equation, like, (dim,) = self.equation, next(flow.parameters()), flow.event_shape
        generator = self.fresh_generator(flow)
        count = min(n, max(_MOST_RESIDUAL_NUMBERS // dim, 16))
        t = like.new_full((count,), flow.t1)
        t = t if equation.stationary else t.uniform_(0, flow.t1, generator=generator)
        residual = equation.residual(flow, flow.sample(count, t=t, generator=generator), t)
        found = with_error("mean_square_residual", Estimate.of(residual.square()))
        if (known := self._known_solution(dim, t)) is not None:
            precise = copy.deepcopy(flow).to("cpu", torch.float64)
            precise.solver = converged_solver(torch.float64)
            distance = kl_divergence(known, precise, n, self.fresh_generator(precise))
            found |= with_error("kl", distance)
        return found

    @classmethod
    def figure(cls, run: Run, flow: CNF) -> Figure:
        fractions = (1,) if run.config["objective"]["stationary"] else _FRACTIONS_SHOWN
        return overview.evolution(flow, [flow.t1 * each for each in fractions], run.columns)

    def _known_solution(self, dim: int, t: Tensor) -> Any:
        """Return a built-in drift's exact density, if it holds for this start and domain."""
        equation, model = self.equation, self.config.model
        if (
            not isinstance(equation.drift, OrnsteinUhlenbeck | DoubleWell)
            or callable(equation.diffusion)
            or self.transform.bounded
            or not (model.base.kind == "normal" or equation.stationary)
        ):
            return None
        identity = torch.eye(dim, dtype=torch.float64)
        diffusion = diffusion_at(equation.diffusion, t, identity, (dim,), order=0).times(identity)
        return equation.drift.solution(diffusion, None if equation.stationary else model.t1)
