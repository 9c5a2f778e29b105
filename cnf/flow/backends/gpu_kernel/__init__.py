"""The back end that runs a whole solve of a perceptron's flow in one Triton kernel.

The kernels in `source/` repeat the mathematics of `cnf.fields.mlp_closed_form`,
`cnf.flow.dynamics` and `solvers`, and add their transposes. Only a solve imports Triton.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from cnf._torch_compat import is_capturing
from cnf.calculus.memory import default_budget
from cnf.flow.backends.base import Backend, Declined, Request, Result, Workload, integrate
from cnf.flow.backends.fused import (
    are_plain,
    check_tensors,
    check_workload,
    is_differentiated,
    largest_step,
    solve_fused,
    span_of,
)
from cnf.flow.backends.gpu_kernel.columns import column_fault, column_plan, series_of
from cnf.flow.backends.gpu_kernel.launch import FailedSolve, TritonKernel
from cnf.flow.backends.gpu_kernel.plan import plan_of
from cnf.flow.backends.gpu_kernel.trial import fault_of
from cnf.flow.dynamics import Density, DensityJets, Position
from cnf.flow.transforms import ColumnSeries, ColumnTransform
from solvers.methods.runge_kutta import TABLEAUS

_MOST_UNITS = 256  # in a layer or a point. A block of them must fit the registers.
_OLDEST_TRITON, _OLDEST_GPU = (3, 6), (8, 0)


class GpuKernel(Backend):
    """The back end of the Triton kernels for perceptrons.

    It takes a tile of samples through every step of a solve, and all tiles in one launch.

    Args:
        device_type: Where its tensors are. Under Triton's interpreter that can be the CPU.
    """

    description = "whole solves by the Triton kernel"
    build_seconds = 10.0

    def __init__(self, device_type: str = "cuda") -> None:
        self._device_type = device_type
        self._faults: dict[tuple, str | None] = {}

    def check(self, workload: Workload) -> None:
        self._check_machine(workload.device, workload.dtype)
        check_workload(workload)
        dynamics, matrices = workload.dynamics, workload.block.weights.matrices
        if dynamics not in (Position(), Density()) and type(dynamics) is not DensityJets:
            raise Declined("it has no estimators, regularisers or transport")
        if workload.block.weights.embedding is not None:
            raise Declined("it has no periodic coordinates or walls")
        if len(matrices) > 3:
            raise Declined("it holds at most two hidden layers")
        if max(map(len, matrices)) > _MOST_UNITS:
            raise Declined(f"it holds at most {_MOST_UNITS} units in a layer")

    def solve(self, request: Request) -> Result:
        check_tensors(request)
        if request.save_at is not None:
            raise Declined("it saves no states on the way")
        if request.solver.steps is None and is_capturing(request.device):
            raise Declined("a CUDA graph cannot tell whether adaptive steps have failed")
        kernel = plan_of(request), request.solver.steps is None, request.gradients
        self._require_trial(request.device, kernel, partial(fault_of, _solve, request))
        try:
            return _solve(request)
        except FailedSolve:  # The solver layer names the cause and the samples.
            return integrate(request, request.system)

    def column_series(self, transform: ColumnTransform, x: Tensor) -> ColumnSeries:
        tensors = x, *transform.buffers()
        self._check_machine(x.device, x.dtype)
        if not are_plain(tensors, x.device, x.dtype) or any(map(is_differentiated, tensors)):
            raise Declined("the points or the transform are not plain, or need gradients")
        if not x.shape[1] == len(transform.shift) <= _MOST_UNITS:
            raise Declined(f"it takes up to {_MOST_UNITS} columns, each with its own settings")
        kernel = column_plan(transform), x.dtype
        self._require_trial(x.device, kernel, partial(column_fault, transform))
        return series_of(transform, x)

    def _check_machine(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type != self._device_type or dtype not in (torch.float32, torch.float64):
            raise Declined("it needs a CUDA device, and float32 or float64")
        if (lack := _lack(device)) is not None:
            raise Declined(lack)

    def _require_trial(self, device: torch.device, kernel: tuple, trial: Callable) -> None:
        """Decline a kernel that has failed its trial, which it has once on each device."""
        if (device, kernel) not in self._faults:
            if is_capturing(device):
                raise Declined("its trial cannot be part of a CUDA graph")
            try:
                fault = trial()
            except Exception as error:  # Triton, its assembler and the driver each have their own.
                fault = f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"
            if fault is not None:
                warnings.warn(
                    f"A Triton kernel failed its trial on {device}, so a slower way serves in its "
                    f"place: {fault}",
                    stacklevel=2,
                )
            self._faults[device, kernel] = fault
        if (fault := self._faults[device, kernel]) is not None:
            raise Declined(fault)


def _solve(request: Request) -> Result:
    span, solver = span_of(request), request.solver
    largest = largest_step(request, span) if solver.steps is None else 1.0
    budget = request.memory_budget or default_budget(request.device)
    plan, tableau = plan_of(request), TABLEAUS[str(solver.method)]
    kernel = TritonKernel(plan, request.system.inputs, solver, tableau, span, largest, budget)
    return solve_fused(request, kernel)


@cache
def _lack(device: torch.device) -> str | None:
    """Say what this machine lacks for the kernels, if anything."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    version = import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6 or later, not {version}"
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_GPU
    ):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None
