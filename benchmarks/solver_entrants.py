"""The entrants of `solver_race`: each library's ways to do each job."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.solver_jobs import Job, NeuralJob, Robertson
from solvers import PID, Solver, solve

Run = Callable[[], tuple[Tensor, ...]]
Entrant = Callable[[Job, float], Run]
"""From a job and a tolerance, the call that is timed."""

MOST_STEPS = 100_000


def ours(
    job: Job, tolerance: float, method: str = "tsit5", compiled: bool = False, **options: Any
) -> Run:
    atol = tolerance * job.atol_by_rtol
    solver = Solver(method, rtol=tolerance, atol=atol, max_steps=MOST_STEPS, **options)

    def integrate(field: nn.Module, y0: Tensor) -> Tensor:
        return solve(field, y0, 0.0, job.end, solver).y

    return partial(job.result, torch.compile(integrate) if compiled else integrate)


def radau_in_groups(job: Job, tolerance: float, size: int) -> Run:
    """SciPy's dense Jacobian is far cheaper for a few samples at a time."""
    assert isinstance(job.field, Robertson)
    runs = []
    for y0, rates in zip(job.y0.split(size), job.field.values.split(size), strict=True):
        group = copy.copy(job)
        group.field, group.y0 = Robertson(rates), y0
        runs.append(ours(group, tolerance, "scipy:Radau"))
    return lambda: (torch.cat([run()[0] for run in runs]),)


def with_torchdiffeq(job: Job, tolerance: float) -> Run:
    from torchdiffeq import odeint

    times = job.y0.new_tensor([0.0, job.end])
    options = {"rtol": tolerance, "atol": tolerance * job.atol_by_rtol, "method": "dopri5"}
    return partial(job.result, lambda field, y0: odeint(field, y0, times, **options)[-1])


class _ColumnOfTimes(nn.Module):
    def __init__(self, field: nn.Module) -> None:
        super().__init__()
        self.field = field

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.field(t[:, None], y)


def with_torchode(
    job: Job, tolerance: float, gains: tuple[float, ...] = (), compiled: bool = False
) -> Run:
    import torchode

    term = torchode.ODETerm(_ColumnOfTimes(job.field), with_stats=False)
    tolerances = tolerance * job.atol_by_rtol, tolerance
    control = torchode.PIDController if gains else torchode.IntegralController
    solver = torchode.AutoDiffAdjoint(
        torchode.Tsit5(term),
        control(*tolerances, *gains, term=term),
        backprop_through_step_size_control=False,
    )
    # Compiling the module, as its README does, leaves `solve` as it was.
    run = torch.compile(solver.solve) if compiled else solver.solve
    start = job.y0.new_zeros(len(job.y0))

    def integrate(field: nn.Module, y0: Tensor) -> Tensor:
        return run(torchode.InitialValueProblem(y0, start, start + job.end)).ys[:, -1]

    return partial(job.result, integrate)


def with_diffrax(job: Job, tolerance: float, gains: tuple[float, ...] = (0, 1, 0)) -> Run:
    import jax

    jax.config.update("jax_enable_x64", job.y0.dtype == torch.float64)
    tensors = list(job.field.parameters()) or job.field.values
    inputs = jax.tree.map(lambda x: jax.numpy.asarray(x.detach().numpy()), (tensors, job.y0))
    neural, stiff = isinstance(job, NeuralJob), isinstance(job.field, Robertson)
    jitted = _jitted(neural, stiff, job.end, gains)
    tolerances = tolerance, tolerance * job.atol_by_rtol
    return lambda: tuple(torch.from_numpy(np.array(x)) for x in jitted(*inputs, tolerances))


@cache
def _jitted(neural: bool, stiff: bool, end: float, gains: tuple[float, ...]) -> Callable[..., Any]:
    import diffrax
    import jax
    import jax.numpy as jnp

    def network(t: Any, y: Any, weights: Any) -> Any:
        inner, inner_bias, outer, outer_bias = weights
        return jnp.tanh(y @ inner.T + inner_bias + jnp.sin(2 * t)) @ outer.T + outer_bias

    def van_der_pol(t: Any, y: Any, mu: Any) -> Any:
        return jnp.stack([y[1], mu * (1 - y[0] * y[0]) * y[1] - y[0]])

    def robertson(t: Any, y: Any, rates: Any) -> Any:
        slow, fast = rates[0] * y[0] - rates[1] * y[1] * y[2], rates[2] * y[1] * y[1]
        return jnp.stack([-slow, slow - fast, fast])

    def last(args: Any, y0: Any, tolerances: Any) -> Any:
        term = diffrax.ODETerm(network if neural else robertson if stiff else van_der_pol)
        method = diffrax.Kvaerno5() if stiff else diffrax.Tsit5()
        options = {
            "stepsize_controller": diffrax.PIDController(
                tolerances[0], tolerances[1], pcoeff=gains[0], icoeff=gains[1]
            ),
            "max_steps": 64 if neural else MOST_STEPS,
            # With a checkpoint for every step, it runs none of them a third time.
            "adjoint": diffrax.RecursiveCheckpointAdjoint(64 if neural else None),
        }
        return diffrax.diffeqsolve(term, method, 0.0, end, None, y0, args, **options).ys[-1]

    def with_gradient(weights: Any, y0: Any, tolerances: Any) -> Any:
        y1, pullback = jax.vjp(lambda weights: last(weights, y0, tolerances), weights)
        return y1, jnp.concatenate([x.ravel() for x in pullback(2 * y1 / y1.size)[0]])

    if neural:
        return jax.jit(with_gradient)
    return jax.jit(lambda *inputs: (jax.vmap(last, (0, 0, None))(*inputs),))


_PI = (0.4, 0.3, 0.0)
_TORCH_PEERS: dict[str, Entrant] = {
    "torchdiffeq": with_torchdiffeq,
    "torchode": with_torchode,
    "torchode, compiled": partial(with_torchode, compiled=True),
}
_NEURAL: dict[str, Entrant] = {
    "ours, direct": partial(ours, adjoint="direct"),
    "ours, direct, compiled": partial(ours, adjoint="direct", compiled=True),
    "ours, checkpoint": ours,
    **_TORCH_PEERS,
    "diffrax": with_diffrax,
}
# Neither of the PyTorch libraries has an implicit method, which Robertson's problem needs.
ENTRANTS: dict[str, dict[str, Entrant]] = {
    "neural_small": _NEURAL,
    "neural": _NEURAL,
    "van_der_pol": {
        "ours, per sample": partial(ours, per_sample=True),
        "ours, per sample, PI": partial(ours, per_sample=True, control=PID(*_PI)),
        "ours, per sample, compiled": partial(ours, per_sample=True, compiled=True),
        "ours, per sample, compiled, PI": partial(
            ours, per_sample=True, compiled=True, control=PID(*_PI)
        ),
        "ours, shared steps": ours,
        **_TORCH_PEERS,
        "torchode, PI": partial(with_torchode, gains=_PI),
        "torchode, compiled, PI": partial(with_torchode, gains=_PI, compiled=True),
        "diffrax": with_diffrax,
        "diffrax, PI": partial(with_diffrax, gains=_PI),
    },
    "robertson": {
        "ours, per sample": partial(ours, method="kvaerno5", per_sample=True),
        "ours, shared steps": partial(ours, method="kvaerno5"),
        "diffrax": with_diffrax,
        "scipy:Radau, in groups": partial(radau_in_groups, size=50),
    },
}
