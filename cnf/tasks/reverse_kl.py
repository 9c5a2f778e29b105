"""The task of an unnormalised target density, fitted by reverse KL."""

import math
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from cnf.calculus.user_functions import tolerating
from cnf.config.objectives import ReverseKLConfig
from cnf.config.root import Config
from cnf.errors import FunctionError, notify
from cnf.flow.model import CNF
from cnf.objectives.population import PopulationObjective
from cnf.objectives.reverse_kl import FEWEST_EFFECTIVE, ReverseKL, evidence_of, tail_index
from cnf.problems.catalog import GaussianMixture, built_in
from cnf.problems.densities import Estimate
from cnf.runs.builder import initial_flow
from cnf.tasks import particles
from cnf.tasks.equation import TRIAL_POINTS, EquationTask, TrialCall, finite, with_error

_SIZING_SAMPLES = 2048
_FIRST_STEPS_OF_PAIRS = 12  # On fewer, the natural gradient soon learns the solver's error.
_MOST_UNSEEN = 0.02  # Less than this much mass only widens the error bar.
_LEAST_EFFECTIVE_FRACTION = 0.5  # a chi-squared divergence of 1 between the target and the flow


class ReverseKLTask(EquationTask[ReverseKL]):
    kind = "reverse_kl"

    natural: ClassVar = {"steps": 600, "batch_size": 256, "learning_rate": 0.1}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if self.of_particles:
            self.config = self._for_particles(self.config)
            self.first_solver_steps = _FIRST_STEPS_OF_PAIRS

    def _for_particles(self, config: Config) -> Config:
        """Fill in the keys of the field and of the base that follow from the target."""
        config = particles.with_species(config, self.equation.target, self.start)
        saved = initial_flow(config, self.columns, self.transform, self.dtype, self.start)
        flow = saved.flow(fused=True)
        self.start_at_rest(flow)
        x = flow.sample(TRIAL_POINTS, generator=self.fresh_generator(flow))
        self.try_out_shapes(x)
        links, target = particles.pairs_of(config).links(x.shape[1:]), self.equation._log_target
        particles.check_energy(
            "objective.target", self.on_host(target), x.cpu().double(), links, self.transform
        )
        if self.start:
            return config
        if found := self._annealed(flow, most=_SIZING_SAMPLES):
            x = found[0]
        y = x if flow.transform is None else flow.transform.inv(x)
        return particles.sized(config, particles.rounded(particles.spread_of(y)))

    def prepare(self, flow: CNF) -> None:
        super().prepare(flow)
        if found := self._annealed(flow):
            options = self.equation, self.batch_size, self.config.seed, self.annealing
            self.objective = PopulationObjective(*options, population=found[0], log_z=found[1])

    def _annealed(self, flow: CNF, most: int = sys.maxsize) -> tuple[Tensor, float] | None:
        """Return a population and its log Z, unless none is wanted or the target prevents it."""
        if not (
            self.annealing and (n := min(self.config.objective.options["population"] or 0, most))
        ):
            return None
        generator = torch.Generator(self.config.device).manual_seed(self.config.seed + 1)
        try:
            with tolerating(1):  # A NaN far from the base counts as zero density.
                x, log_z = self.equation._tempered(flow, n, generator)
        except FunctionError as error:
            notify(f"No population could be annealed, so the flow may miss states. {error}")
            return None
        x = x[torch.randperm(n, generator=generator, device=x.device)]
        # A target without a finite integral lets the population run off.
        usable = math.isfinite(log_z) and bool(x.square().sum().isfinite())
        return (x, log_z) if usable else None

    @property
    def annealing(self) -> float:
        return self.config.objective.options["annealing"]

    def build(self, keys: ReverseKLConfig, dim: int) -> ReverseKL:
        target = self.function_of(keys.target, dim)
        if isinstance(mixture := built_in(target), GaussianMixture):
            mixture.space = self.config.model.space.box(self.columns.names)
        return ReverseKL(target)

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        yield TrialCall("target", self.equation.target, [x], [(len(x),), (len(x), 1)])

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        generator = self.fresh_generator(flow)
        log_weights = self.equation.log_weights(flow, n, generator=generator)
        evidence, unseen = evidence_of(log_weights), self._unseen_mass(flow, log_weights, generator)
        missed = unseen or 0.0
        error = math.hypot(evidence.standard_error, missed) if missed <= _MOST_UNSEEN else math.inf
        effective = evidence.effective_sample_size
        enough = effective >= max(FEWEST_EFFECTIVE, _LEAST_EFFECTIVE_FRACTION * n)
        found = with_error("log_z", Estimate(evidence.log_z, error)) | {
            "effective_sample_size": finite(effective),
            "tail_index": finite(tail_index(log_weights)),
            "unseen_share": None if unseen is None else finite(1 - 1 / (1 + unseen)),
            "samples": n,
            "converged": enough and math.isfinite(error),
        }
        target = built_in(self.equation.target)
        if isinstance(target, GaussianMixture) and not self.transform.bounded:
            samples = flow.sample(n, generator=self.fresh_generator(flow))
            found |= {
                "exact_log_z": target.log_z,
                "log_z_error": finite(evidence.log_z - target.log_z),
                "mode_shares": target.mode_fractions(samples.flatten(1)),
            }
        return found

    def advice(self, solution: dict[str, Any]) -> str:
        effective, n = solution["effective_sample_size"] or 0, solution["samples"]
        if _LEAST_EFFECTIVE_FRACTION * n <= effective < FEWEST_EFFECTIVE:
            return f"{n:,} samples are too few to tell. Raise train.evaluation_samples."
        fault = f"{n:,} samples of the flow are worth {effective:,.0f} of the target"
        if (unseen := solution["unseen_share"] or 0) > _MOST_UNSEEN / (1 + _MOST_UNSEEN):
            fault = (
                f"The flow's samples miss about {unseen:.0%} of the target's mass, in modes or in "
                "tails, so log Z is too low and has no error bar"
            )
        elif solution["log_z_standard_error"] is None:
            fault += ", and a few weigh so much that log Z has no error bar and is probably too low"
        return (
            f"{fault}. Train for longer (train.steps, train.seconds), {self.enlarging}, raise "
            "objective.annealing, or give model.base a scale that covers the target."
        )

    def _unseen_mass(
        self, flow: CNF, log_weights: Tensor, generator: torch.Generator
    ) -> float | None:
        """Search for mass that the samples left out, unless the target fails far from them."""
        count = min(max(len(log_weights) // 8, 32), 2048)
        try:
            with tolerating(1):  # A NaN there counts as zero density.
                return self.equation._unseen_mass(flow, log_weights, count, generator)
        except FunctionError as error:
            notify(f"Missed modes could not be sought far from the flow's samples. {error}")
            return None
