"""The rule behind `train.compile: auto`: whether compiling pays within a training's budget.

The answer depends on the config and the machine, and not on what a cache holds, so that a seed
gives the same run twice.
"""

from cnf.config.root import TrainConfig
from cnf.fields.pairs import PairField
from cnf.flow.backends import Job, backend_for, builds_quickly
from cnf.flow.model import CNF
from cnf.objectives.base import Objective

# The steps and the seconds of the shortest runs that gain.
_AFTER_A_QUICK_BUILD, _AFTER_A_SLOW_BUILD = (100, 5), (1500, 40)
_OF_PARTICLES = 10, 5  # Their steps are long.
_LEAST_EFFORT = 0.3


def compiling_pays(train: TrainConfig, flow: CNF, objective: Objective | None) -> bool:
    """Say whether the budget is long enough to repay the build.

    Without an objective, answer for Gauss-Newton steps, which only the fused kernel serves.
    """
    if objective is None:
        if train.effort < _LEAST_EFFORT or not builds_quickly(flow, [Job("transport")]):
            return False
        least_steps, least_seconds = _AFTER_A_QUICK_BUILD[0], 4 * _AFTER_A_QUICK_BUILD[1]
    elif builds_quickly(flow, [*objective.loss_jobs, *objective.validation_jobs]):
        pairs = isinstance(flow.blocks[0], PairField)
        least_steps, least_seconds = _OF_PARTICLES if pairs else _AFTER_A_QUICK_BUILD
    elif any(backend_for(flow, job).build_seconds for job in objective.loss_jobs):
        least_steps, least_seconds = _AFTER_A_SLOW_BUILD
    else:
        return False
    steps, seconds = train.steps, train.seconds
    return (steps is None or steps >= least_steps) and (seconds is None or seconds >= least_seconds)
