"""Whether compiling will pay for itself within a training's budget.

The answer depends on the config and the machine, and not on what a cache holds, so that a seed
gives the same run twice.
"""

import torch

from cnf.experiment.config import Config
from cnf.flow.backends.cpu_kernel import library as fused
from solvers.methods.runge_kutta import TABLEAUS

# The steps and the seconds of the shortest runs that gain.
_FUSED, _TORCH_COMPILE = (100, 5), (1500, 40)


def compiling_pays(config: Config, *, solves: bool) -> bool:
    if validation_is_fused(config) and (not solves or _training_is_fused(config)):
        least_steps, least_seconds = _FUSED
    elif solves:
        least_steps, least_seconds = _TORCH_COMPILE
    else:
        return False
    steps, seconds = config.train.steps, config.train.seconds
    return (steps is None or steps >= least_steps) and (seconds is None or seconds >= least_seconds)


def validation_is_fused(config: Config) -> bool:
    """Say whether the fused kernel, which builds in seconds, would take validation's solves."""
    return (
        config.objective.kind != "fokker_planck"  # which transports scores
        and config.solver.method in TABLEAUS
        and fused.usable(config.device, getattr(torch, config.dtype))
    )


def _training_is_fused(config: Config) -> bool:
    regularized = config.objective.kinetic or config.objective.jacobian_norm
    return config.trace.kind == "exact" and config.solver.adjoint != "backsolve" and not regularized
