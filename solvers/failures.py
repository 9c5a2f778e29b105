"""The errors of a solve that cannot go on, worded once for every loop and back end."""

from torch import Tensor

from solvers._torch_compat import has_values, is_forward_mode, is_transformed
from solvers.errors import (
    AdjointError,
    ConvergenceError,
    MaxStepsError,
    NonFiniteError,
    SolverError,
    StepUnderflowError,
)
from solvers.problem import Problem
from solvers.settings import Stepping
from solvers.state import State


def require_finite(problem: Problem, progress: float, *states: State) -> None:
    """Raise a `NonFiniteError` that names the samples in which any state is not finite."""
    samples = sorted({sample for state in states for sample in problem.norm.non_finite(state)})
    if samples:
        raise non_finite(problem, progress, samples)


def non_finite(problem: Problem, progress: float, samples: list[int]) -> SolverError:
    return NonFiniteError(
        "The state or its derivative is NaN or infinite",
        "check the inputs and the weights, and look for an operation that is singular there, "
        "such as the derivative of a norm or a square root at zero",
        problem.span.time_of(samples[0], progress),
        samples,
    )


def underflow(
    problem: Problem, progress: float, samples: list[int], report: str = ""
) -> SolverError:
    """The error for steps that cannot be short enough. `report` is another library's own."""
    return StepUnderflowError(
        "The step size shrank to nothing" + (f" ({report})" if report else ""),
        "if the solution blows up there, end the span earlier or bound f; if the problem is "
        "stiff, use method='kvaerno5' and an atol below its smallest values",
        problem.span.time_of(samples[0] if samples else 0, progress),
        samples,
    )


def too_many_steps(
    problem: Problem, solver: Stepping, progress: float, samples: list[int]
) -> SolverError:
    return MaxStepsError(
        f"The solve used up max_steps={solver.max_steps}",
        f"raise max_steps, loosen rtol={solver.rtol} and atol={solver.atol}, "
        "or use method='kvaerno5' if the problem is stiff",
        problem.span.time_of(samples[0] if samples else 0, progress),
        samples,
    )


def unsolved(problem: Problem, progress: float, samples: list[int]) -> SolverError:
    return ConvergenceError(
        "Newton's method found no solution for an implicit step",
        "take shorter steps there, or let them adapt",
        problem.span.time_of(samples[0], progress),
        samples,
    )


def require_values(
    tensor: Tensor,
    reader: str = "Adaptive steps read their error",
    remedy: str = "set steps on the Solver",
) -> None:
    """Raise a `ValueError` if the tensor cannot be read. `reader` begins the message."""
    if not has_values(tensor):
        raise ValueError(
            f"{reader} on the host, which cannot be done under vmap, on meta tensors or while a "
            f"graph is traced or captured: {remedy}."
        )


def require_plain_autograd(refusal: str, remedy: str) -> None:
    """Raise an `AdjointError` under a `torch.func` transform or in forward mode.

    `refusal` begins the message, as in "X does not work".
    """
    if is_transformed() or is_forward_mode():
        raise AdjointError(f"{refusal} under torch.func transforms or in forward mode: {remedy}.")
