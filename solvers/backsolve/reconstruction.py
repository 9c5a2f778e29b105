"""Whether the backward solve can be believed: it must arrive where the forward one started."""

import torch

from solvers.errors import ReconstructionError, warn
from solvers.host import can_read
from solvers.methods import METHODS
from solvers.norm import SampleNorm, where
from solvers.options import Solver
from solvers.span import Span
from solvers.state import State, batch_size

# A healthy solve and its reverse can differ by tens of local tolerances.
_TOLERANCES_ALLOWED = 1000
_LEAST_ALLOWED, _MOST_ALLOWED = 1e-4, 0.1
# With few steps, which have had their warning, only an explosion is an error.
_EXPLOSION = 1e3
_WARNING_SHARE = 0.1


def has_few_steps(solver: Solver) -> bool:
    """Whether a smooth problem's error is likely to be 0.1% or more.

    The miss in the state cannot tell, since errors partly cancel on the way back.
    """
    steps = solver.steps
    return steps is not None and (steps < 10 or steps ** METHODS[solver.method].order < 1000)


def warn_if_few_steps(solver: Solver) -> None:
    if has_few_steps(solver):
        warn(
            f"With steps={solver.steps} of {solver.method!r}, the gradient from "
            "adjoint='backsolve' can be far from that of the steps taken: "
            "use adjoint='checkpoint', or more steps."
        )


def check_reconstruction(
    found: State, expected: State, origin: State, span: Span, forward: Solver, backward: Solver
) -> None:
    """Warn or raise if a solve from `origin` over `span` has missed the `expected` state."""
    if not can_read(found[0]):
        return
    rtol, atol = max(forward.rtol, backward.rtol), max(forward.atol, backward.atol)
    floor = max(min(_TOLERANCES_ALLOWED * atol, _MOST_ALLOWED), atol)
    relative = min(max(_TOLERANCES_ALLOWED * rtol, _LEAST_ALLOWED), _MOST_ALLOWED)
    if forward.steps is not None:
        relative = _EXPLOSION if has_few_steps(forward) else _MOST_ALLOWED

    norm = SampleNorm(batch_size(found))
    misses = []
    for part, target, start in zip(found, expected, origin, strict=True):
        size = torch.maximum(norm((target,)), norm((start,)))
        miss = (norm((part - target,)) / (floor + relative * size)).nan_to_num(nan=torch.inf)
        # A sample that was NaN on the way forward has nothing to retrace.
        misses.append(torch.where(size.isfinite(), miss, 0.0))
    miss = torch.stack(misses).amax(dim=0)

    remedy = "use adjoint='checkpoint', or " + (
        "more steps" if forward.steps else "tighter tolerances, or a 'scipy:' method if it is stiff"
    )
    if samples := where(miss > 1):
        raise ReconstructionError(
            "The backward solve of adjoint='backsolve' has strayed from the solution",
            remedy,
            span.time_of(samples[0], 1.0),
            samples,
        )
    if where(miss > _WARNING_SHARE):
        warn(
            "The backward solve of adjoint='backsolve' drifted from the solution, so its gradient "
            f"is less accurate than the settings suggest: {remedy}."
        )
