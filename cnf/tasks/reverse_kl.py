"""The task of an unnormalised target density, fitted by reverse KL."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from cnf.config.objectives import ReverseKLConfig
from cnf.flow.model import CNF
from cnf.objectives.reverse_kl import ReverseKL
from cnf.problems.catalog import GaussianMixture
from cnf.problems.densities import Estimate
from cnf.tasks.equation import EquationTask, TrialCall, finite, with_error


class ReverseKLTask(EquationTask[ReverseKL]):
    kind = "reverse_kl"

    @property
    def annealing(self) -> float:
        return self.config.objective.options["annealing"]

    def build(self, keys: ReverseKLConfig, dim: int) -> ReverseKL:
        return ReverseKL(keys.target.build(dim))

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        yield TrialCall("target", self.equation.target, [x], [(len(x),), (len(x), 1)])

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        evidence = self.equation.evidence(flow, n, generator=self.fresh_generator(flow))
        found = with_error("log_z", Estimate(evidence.log_z, evidence.standard_error))
        found |= {"effective_sample_size": finite(evidence.effective_sample_size), "samples": n}
        target = self.equation.target
        if isinstance(target, GaussianMixture) and not self.transform.bounded:
            samples = flow.sample(n, generator=self.fresh_generator(flow))
            found |= {
                "exact_log_z": target.log_z,
                "log_z_error": finite(evidence.log_z - target.log_z),
                "mode_shares": target.mode_fractions(samples),
            }
        return found
