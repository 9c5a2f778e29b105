"""The errors of an equation's solution, on fresh samples and with a converged solver.

This is the only place that consults a built-in problem's answer. `solvable` says that the start
and the domain are those for which the answer holds.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from cnf.experiment.building import converged_solver
from cnf.experiment.progress import progress_bar
from cnf.flow.model import CNF
from cnf.objectives.diffusion import diffusion_at
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.objectives.reverse_kl import ReverseKL
from cnf.objectives.schrodinger import Schrodinger
from cnf.problems.catalog import (
    DoubleWell,
    GaussianMixture,
    Harmonic,
    Hooke,
    OrnsteinUhlenbeck,
    Quartic,
)
from cnf.problems.densities import Estimate, kl_divergence

_SAMPLES_AT_ONCE, _FEWEST_GROUPS = 2048, 16
# The exact residual costs one direction a coordinate, so it is measured on fewer samples.
_MOST_RESIDUAL_NUMBERS = 2**15
_LINES = {
    "mean_square_residual": ("Mean square residual", ".2e"),
    "kl": ("KL(exact || flow)", ".2e"),
    "energy": ("Energy", ".6f"),
    "exact_energy": ("Exact energy", ".6f"),
    "energy_variance": ("Variance of the local energy", ".2e"),
    "log_z": ("log Z", ".4f"),
    "exact_log_z": ("Exact log Z", ".4f"),
    "effective_sample_size": ("Effective sample size", ",.0f"),
    "samples": ("Samples", ","),
    "mode_shares": ("Samples by mode", ".1%"),
}


def of_fokker_planck(
    equation: FokkerPlanck, solvable: bool, flow: CNF, n: int, seed: int
) -> dict[str, Any]:
    like, (dim,) = next(flow.parameters()), flow.event_shape
    generator, count = _generator(flow, seed), min(n, max(_MOST_RESIDUAL_NUMBERS // dim, 16))
    t = like.new_full((count,), flow.t1)
    t = t if equation.stationary else t.uniform_(0, flow.t1, generator=generator)
    residual = equation.residual(flow, flow.sample(count, t=t, generator=generator), t)
    found = _entries("mean_square_residual", Estimate.of(residual.square()))
    drift = equation.drift
    if (
        solvable
        and isinstance(drift, OrnsteinUhlenbeck | DoubleWell)
        and not callable(equation.diffusion)
    ):
        identity = torch.eye(dim, dtype=torch.float64)
        diffusion = diffusion_at(equation.diffusion, t, identity, (dim,), order=0).times(identity)
        known = drift.solution(diffusion, None if equation.stationary else flow.t1)
        if known is not None:
            precise = copy.deepcopy(flow).to("cpu", torch.float64)
            precise.solver = converged_solver(torch.float64)
            found |= _entries("kl", kl_divergence(known, precise, n, _generator(precise, seed)))
    return found


def of_ground_state(
    atom: Schrodinger, solvable: bool, flow: CNF, n: int, seed: int
) -> dict[str, Any]:
    generator, size = _generator(flow, seed), min(_SAMPLES_AT_ONCE, n // _FEWEST_GROUPS)
    groups = []
    with progress_bar("Evaluating") as report:
        for index in range(n // size):
            report(index * size / n, "")
            groups.append(atom.local_energy(flow, _even_samples(flow, size, generator)))
    energies = torch.stack(groups).cpu().double()
    found = _entries("energy", Estimate.of(energies.mean(1)))
    found |= {"energy_variance": _finite(energies.var()), "samples": energies.numel()}
    if solvable and isinstance(atom.potential, Harmonic | Quartic | Hooke):
        exact = atom.potential.ground_energy(atom.masses.expand(flow.event_shape))
        if exact is not None:
            found |= {"exact_energy": exact, "energy_error": _finite(energies.mean() - exact)}
    return found


def of_reverse_kl(fit: ReverseKL, solvable: bool, flow: CNF, n: int, seed: int) -> dict[str, Any]:
    evidence = fit.evidence(flow, n, generator=_generator(flow, seed))
    found = _entries("log_z", Estimate(evidence.log_z, evidence.standard_error))
    found |= {"effective_sample_size": _finite(evidence.effective_sample_size), "samples": n}
    if solvable and isinstance(target := fit.target, GaussianMixture):
        found |= {
            "exact_log_z": target.log_z,
            "log_z_error": _finite(evidence.log_z - target.log_z),
            "mode_shares": target.shares(flow.sample(n, generator=_generator(flow, seed))),
        }
    return found


def describe_solution(figures: dict[str, Any]) -> str:
    lines = []
    for key, (label, form) in _LINES.items():
        if key in figures:
            values = figures[key] if isinstance(figures[key], list) else [figures[key]]
            shown = ", ".join("not finite" if u is None else format(u, form) for u in values)
            error = figures.get(f"{key}_standard_error")
            lines.append(f"{label}: {shown}" + ("" if error is None else f" +/- {error:.1e}"))
    return "\n".join(lines)


def _even_samples(flow: CNF, n: int, generator: torch.Generator) -> Tensor:
    """Draw a scrambled Sobol set. Its mean is unbiased, and far steadier in few dimensions."""
    (dim,), like = flow.event_shape, next(flow.parameters())
    if flow.base is not None or dim > SobolEngine.MAXDIM:
        return flow.sample(n, generator=generator)
    seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
    shares = SobolEngine(dim, scramble=True, seed=seed).draw(n, dtype=torch.float64)
    return flow.from_base(torch.special.ndtri(shares.clamp(2**-31, 1 - 2**-31)).to(like))


def _entries(name: str, estimate: Estimate) -> dict[str, Any]:
    return {
        name: _finite(estimate.mean),
        f"{name}_standard_error": _finite(estimate.standard_error),
    }


def _finite(value: float | Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


def _generator(flow: CNF, seed: int) -> torch.Generator:
    """Return a stream unlike the one that training drew from the same seed."""
    return torch.Generator(next(flow.parameters()).device).manual_seed(seed ^ 0x9E3779B9)
