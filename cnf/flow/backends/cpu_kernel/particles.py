"""The back end that evaluates the fields of particles in a fused CPU kernel.

Its source is `source/particles.cpp`. The solver layer takes the steps, and the kernel gives each
evaluation, with or without a Laplacian's jets. It also transposes whole solves of equal steps.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.jet import Jet, Value
from cnf.fields import cusps
from cnf.fields.cusps import CuspRoute
from cnf.fields.mlp_closed_form import chebyshev
from cnf.fields.pairs import PairRoute
from cnf.flow.backends.base import Backend, Declined, Request, Result, Workload, integrate
from cnf.flow.backends.cpu_kernel import library
from cnf.flow.backends.cpu_kernel.steps import doubles, method_of
from cnf.flow.backends.cpu_kernel.structures import LinkField, Stages
from cnf.flow.backends.fused import Record, check_plain, has_discrete_adjoint, solve_fused
from cnf.flow.dynamics import Density, DensityJets, Parts, Position
from solvers.methods.runge_kutta import TABLEAUS

_MOST_DIRECTIONS = 256  # A few dozen jets stand on each thread's stack.
_GRADIENTS_AT_ONCE = 2**22


class ParticleKernel(Backend):
    """The back end of the fused C++ kernel for particles.

    It takes a vector of samples through all links of a `PairField` or of its cusps.
    """

    description = "the links by the fused kernel"
    build_seconds = 5.0

    def check(self, workload: Workload) -> None:
        dynamics, solver = workload.dynamics, workload.solver
        jets = isinstance(dynamics, DensityJets) and dynamics.frame.curvature == "sum"
        if type(workload.block.route) not in (PairRoute, CuspRoute):
            raise Declined("the field does not act along links")
        if not (jets or dynamics in (Position(), Density())):
            raise Declined("it has only positions, log p and a Laplacian's jets")
        if solver.per_sample or solver.method not in TABLEAUS:
            raise Declined("it needs an explicit method, and one time for all samples")
        if workload.gradients and (jets or not (solver.steps and has_discrete_adjoint(solver))):
            raise Declined("it differentiates no jets, and only equal steps")
        library.check_usable(workload)

    def solve(self, request: Request) -> Result:
        kernel = LinkKernel.of(request)
        return solve_fused(request, kernel) if request.gradients else kernel.integrate(request)


@dataclass(frozen=True)
class LinkKernel:
    """A built kernel for one request. It stands in for that request's route."""

    request: Request
    built: ctypes.CDLL
    field: LinkField

    @classmethod
    def of(cls, request: Request) -> "LinkKernel":
        """Return the kernel of a request that passed `check`, or decline it."""
        check_plain(request)
        if any(isinstance(t, Tensor) for t in (request.t0, request.t1)) or request.save_at:
            raise Declined("it takes only times that are numbers, and saves no states")
        rows = request.system.state.fill(request.state).z_rows
        if (directions := rows[0].shape[1] if rows else 0) > _MOST_DIRECTIONS:
            raise Declined("its jets would be too large for the stack")
        built = library.built(library.Variant(request.dtype, "particles", directions))
        route = request.block.route
        assert isinstance(route, PairRoute | CuspRoute)
        shape = request.inputs[0].shape[2:] if request.block.weights else (0, 0)
        return cls(replace(request, state=(), inputs=()), built, _field(route, *shape))

    def integrate(self, request: Request) -> Result:
        return integrate(request, replace(request.system, route=self))  # type: ignore[arg-type]

    def velocity(self, t: Tensor, z: Tensor, weights: Parts, context: None) -> Tensor:
        return self.with_divergence(t, z, weights, context)[0]

    def with_divergence(
        self, t: Tensor, z: Value, weights: Parts, context: None
    ) -> tuple[Value, Value]:
        rows = torch.cat([z.value[None], *z.rows()]) if isinstance(z, Jet) else z[None].contiguous()
        rates = rows.new_empty(len(rows), len(z), z.shape[1] + 1)
        self._call(self.built.forward, len(z), self._at(t, weights)[1], rows, rates)
        if not isinstance(z, Jet):
            return rates[0, :, :-1], rates[0, :, -1]
        parts = rates[..., :-1], rates[..., -1]
        velocity, divergence = (Jet(part[0], part[1:-1], part[-1:], z.frame) for part in parts)
        return velocity, divergence

    def forward(self, state: Parts, inputs: Parts, *, recorded: bool) -> tuple[Parts, Record]:
        return self.integrate(replace(self.request, state=state, inputs=inputs)).state, Record(())

    def backward(
        self, state: Parts, inputs: Parts, record: Record, cotangents: Parts, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        of_z, of_change = (*cotangents, torch.zeros_like(state[0][:, 0]))[:2]
        size = max(_GRADIENTS_AT_ONCE // sum((x.numel() for x in inputs), 1), 64)
        firsts, sums = [], [torch.zeros_like(x) for x in inputs]
        for piece in zip(*(x.split(size) for x in (state[0], of_z, of_change)), strict=True):
            first, each = self.pull_back(inputs, *piece)
            firsts.append(first)
            sums = [total + each.sum(0).view_as(total) for total in sums]
        return torch.cat(firsts), *cotangents[1:], *sums

    def pull_back(
        self, weights: Parts, z: Tensor, of_z: Tensor, of_change: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the cotangent of a solve's first points z, and each sample's flat gradient."""
        request = self.request
        method, steps = method_of(request.solver.method), request.solver.steps
        assert steps is not None
        size, nodes = float(request.t1 - request.t0) / steps, method.nodes[: method.stages]
        times = [request.t0 + size * (step + node) for step in range(steps) for node in nodes]
        in_time, table = self._at(z.new_tensor(times)[:, None], weights)
        pointers = table.data_ptr(), in_time.data_ptr()
        plan = Stages(steps, method.stages, in_time.shape[-1], size, method.couplings, *pointers)
        cotangents = torch.cat([of_z, of_change[:, None]], 1)
        gradients = z.new_empty(len(z), sum(x.numel() for x in weights))
        self._call(self.built.backward, len(z), plan, z.contiguous(), cotangents, gradients)
        return cotangents[:, :-1], gradients

    def _at(self, t: Tensor, weights: Parts) -> tuple[Tensor, Tensor]:
        """Return the polynomials in time, and the coefficients that they give."""
        route = self.request.block.route
        if not isinstance(route, PairRoute):
            return t.new_empty(0), t.new_empty(0)
        in_time = chebyshev(t, len(weights[0]) - 1, route.t1)
        return in_time, in_time @ weights[0].flatten(1)

    def _call(self, function: Any, batch: int, *arguments: Tensor | Stages) -> None:
        pointers = [
            ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else ctypes.byref(x)
            for x in (self.field, *arguments)
        ]
        if not function(*pointers, *map(ctypes.c_long, (batch, torch.get_num_threads()))):
            raise MemoryError(library.OUT_OF_MEMORY)


@lru_cache(maxsize=32)
def _field(route: PairRoute | CuspRoute, functions: int, basis: int) -> LinkField:
    links = route.links
    ends = [x for k, kind in enumerate(links.kinds) for link in kind for x in (*link[1:], k)]
    sizes = links.particles, links.dim, len(links.all), len(links.kinds), functions, basis
    field = LinkField(*sizes, (ctypes.c_long * len(ends))(*ends))
    field.centres = doubles([x for centre in links.centres for x in centre])
    if isinstance(route, PairRoute):
        field.unit, field.rounding = route.unit, route.rounding
    else:
        field.ranges, field.rates = doubles(route.ranges), doubles(route.rates)
        field.floor, field.softening = cusps.FLOOR, cusps.SOFTENING
    return field
