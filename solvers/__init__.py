"""ODE solvers for PyTorch whose derivatives are right or refused."""

from solvers.errors import (
    AdjointError,
    MaxStepsError,
    NonFiniteError,
    ReconstructionError,
    SolverError,
    SolverWarning,
    StepUnderflowError,
)
from solvers.options import Backsolve, Solver
from solvers.problem import Stats
from solvers.scan import scan
from solvers.solve import Solution, solve

__all__ = [
    "AdjointError",
    "Backsolve",
    "MaxStepsError",
    "NonFiniteError",
    "ReconstructionError",
    "Solution",
    "Solver",
    "SolverError",
    "SolverWarning",
    "Stats",
    "StepUnderflowError",
    "scan",
    "solve",
]
