"""The error bound of a Fokker-Planck run, at a cost that suits its size, and the verdict on it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from cnf.config.root import Config
from cnf.errors import as_clause
from cnf.flow.model import CNF
from cnf.objectives import error_bound as bounding
from cnf.objectives.diffusion import diffusion_at
from cnf.objectives.equilibrium import Equilibrium
from cnf.objectives.error_bound import FAILURES, ErrorBound
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.objectives.sde import Paths
from cnf.tasks.equation import finite

FRACTIONS_SHOWN = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # of the time span, in the figure

# Multiplications for each of `train.evaluation_samples`. The usual number takes some seconds.
_WORK_A_SAMPLE = 4e6
_MOST_PARTICLES_SHOWN = 4000
_MOST_NUMBERS_KEPT = 40_000  # for each time, so that many dimensions keep fewer particles


class Assessment(NamedTuple):
    """A run's entries for `metrics["solution"]`, and the particles for its figure."""

    entries: dict[str, Any]
    particles: np.ndarray | None
    """Simulated particles, `(times, particles, coordinates)`."""


def assess(pde: FokkerPlanck, flow: CNF, config: Config, generator: torch.Generator) -> Assessment:
    """Bound a flow's error, with an effort in proportion to `train.evaluation_samples`."""
    samples, tolerance = config.train.evaluation_samples, config.objective.options["tolerance"]
    mixing = particles = None
    try:
        if pde.stationary:
            mixing = bounding.equilibrium_of(pde, flow, min(max(samples, 500), 20_000), generator)
        particles = _particles(pde, flow, min(samples, _MOST_PARTICLES_SHOWN), mixing, generator)
        bound = _affordable_bound(pde, flow, config, mixing, generator)
    except FAILURES as error:
        bound = bounding.no_bound(flow.t1, as_clause(error))
    entries: dict[str, Any] = {
        "kl_bound": finite(bound.kl),
        "kl_bound_standard_error": finite(bound.kl_standard_error) if finite(bound.kl) else None,
        "total_variation_bound": bound.total_variation,
        "total_variation_bound_standard_error": bound.total_variation_standard_error,
        "converged": _at_most(bound) <= tolerance,
    }
    if mixing is not None:
        entries |= {"mixing_span": mixing.span, "mixed": mixing.mixed}
    if not entries["converged"]:
        entries["advice"] = _advice(entries, bound.problem, config)
    return Assessment(entries, particles)


def _advice(solution: dict[str, Any], problem: str, config: Config) -> str:
    """Say why a solution has not converged, and what to change."""
    if solution.get("mixed") is False:
        return (
            f"Simulated particles had not mixed over a span of {solution['mixing_span']:.3g}: "
            f"{problem}. The shares of separate modes may be wrong; check that the drift confines "
            "the particles, raise the diffusion, or solve in time from a start that you know."
        )
    bound, tolerance = solution["total_variation_bound"], config.objective.options["tolerance"]
    if "support" in problem:
        return (
            f"Its error has no useful bound, as {problem}. Use a base that is positive everywhere, "
            "and bound in model.transform only coordinates that the process cannot take there."
        )
    if "rough" in problem:
        keys = config.objective.options
        if keys["method"] == "gauss_newton" and not keys["stationary"]:
            return (
                f"Its error has no bound, as {problem}. More train.effort helps little once the "
                "paths have mixed; shorten model.t1, and set objective.stationary for the long run."
            )
        return f"Its error has no bound, as {problem}. {_remedy(config)}."
    if problem:
        return f"Its error has no bound, as {problem}."
    size = (
        f"A probability may be wrong by {bound:.3f} "
        f"+/- {solution['total_variation_bound_standard_error']:.3f}, "
        f"and objective.tolerance is {tolerance:g}."
    )
    if bound <= tolerance:
        return f"{size} That is too close to call; raise train.evaluation_samples."
    return f"{size} {_remedy(config)}."


def _remedy(config: Config) -> str:
    train, keys = config.train, config.objective.options
    if keys["method"] == "descent":
        model = "widen model.hidden" + ("" if keys["stationary"] else " or shorten model.t1")
        return f"Allow more train.steps or train.seconds, or else {model}"
    effort = f"train.effort from {train.effort:g} to {3 * train.effort:g}"
    if limits := [f"train.{key}" for key in ("seconds", "steps") if getattr(train, key)]:
        return f"Allow more {' and '.join(limits)}, or else raise {effort}"
    return f"Raise {effort}" + ("" if keys["stationary"] else ", or shorten model.t1")


def _affordable_bound(
    pde: FokkerPlanck,
    flow: CNF,
    config: Config,
    mixing: Equilibrium | None,
    generator: torch.Generator,
) -> ErrorBound:
    samples, dim = config.train.evaluation_samples, math.prod(flow.event_shape)
    blocks = len(flow.blocks) if pde.stationary else (len(flow.blocks) + 1) / 2
    evaluation = blocks * _work_of_evaluation(pde, flow)
    times, most_paths = bounding.usual_times(pde, flow), max(samples // 16, 16)
    work = samples * _WORK_A_SAMPLE * min(max(dim / 3, 1), 3 if blocks > 1 else 1.5)
    flow = bounding.with_fewest_steps(pde, flow, generator)
    points = work / (evaluation * 4 * (flow.solver.steps or 8))

    def bound_from(points: float, most_times: int) -> ErrorBound:
        # Fewer times loosen the bound and fewer paths blur it, so both give way.
        seen = int(min(max(math.sqrt(points / 3), 16), most_times))
        paths = int(min(max(points / seen, min(most_paths, 48)), most_paths))
        return bounding.bound_from_paths(pde, flow, paths, seen, generator, mixing)

    bound, tolerance = bound_from(points, times), config.objective.options["tolerance"]
    least = bound.total_variation - 2 * bound.total_variation_standard_error
    if not bound.problem and _at_most(bound) > tolerance > least / 1.5:
        most_paths *= 2
        bound = bound_from(2 * points, 2 * times)
    return bound


def _work_of_evaluation(pde: FokkerPlanck, flow: CNF) -> float:
    """Count the multiplications that one block's jets take at one point, roughly."""
    dim = math.prod(flow.event_shape)
    x = flow.sample(dim + 1, t=0.0, generator=torch.Generator(next(flow.parameters()).device))
    x = x.flatten(1)
    curvature = diffusion_at(pde.diffusion, x[:, :1] * 0, x, flow.event_shape, order=0).curvature
    rows = 1 + dim + {"sum": 1, "each": dim, "pairs": dim * (dim + 1) // 2}[curvature]
    weights = sum(weight.numel() for weight in flow.blocks[-1].parameters())
    # Small layers are slow for their size, and wide ones quick.
    return rows * (500 + min(weights, 70 * math.sqrt(weights)))


def _at_most(bound: ErrorBound) -> float:
    return bound.total_variation + 2 * bound.total_variation_standard_error


def _particles(
    pde: FokkerPlanck, flow: CNF, n: int, mixing: Equilibrium | None, generator: torch.Generator
) -> np.ndarray:
    if mixing is not None:
        points = mixing.particles[None, -n:]
    else:
        x = flow.sample(n, t=0.0, generator=generator)
        paths = Paths(
            pde, x, generator, resolution=0.15, bounds=bounding.bounds_of(flow), space=flow.space
        )
        points = paths.follow(flow.t1 * x.new_tensor(FRACTIONS_SHOWN, dtype=torch.float64))
    points = points.flatten(2)
    return points[:, : math.ceil(_MOST_NUMBERS_KEPT / points.shape[2])].cpu().contiguous().numpy()
