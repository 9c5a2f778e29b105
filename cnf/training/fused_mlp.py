"""A `TapedMLP` whose solves, and their Jacobians in the weights, run in the fused kernel."""

from typing import Any

import torch
from torch import Tensor

from cnf.calculus.elementwise import tanh
from cnf.calculus.jet import Frame, Value
from cnf.calculus.weight_jacobian import Matrices
from cnf.fields.base import Block
from cnf.fields.chart import Progress
from cnf.fields.mlp_closed_form import AffineTerm, Perceptron, PerceptronWeights
from cnf.fields.taped_mlp import State, TapedMLP
from cnf.flow.backends.base import Declined, Request
from cnf.flow.backends.cpu_kernel import CpuKernel
from cnf.flow.dynamics import (
    Density,
    DensityJets,
    DensityState,
    Dynamics,
    Inputs,
    ScoreTransport,
    System,
    TransportState,
    flatten,
    jet_of,
)
from solvers import Solver

_KERNEL = CpuKernel()


class FusedMLP(TapedMLP):
    """A `TapedMLP` on the CPU kernel. Declined solves and gradients in the points run eagerly."""

    def transport(self, y: Tensor, score: Tensor, stop: Progress, steps: int) -> State:
        start = TransportState(y, y.new_zeros(len(y)), score)
        try:
            end = self._solve(ScoreTransport(), start, (0.0, stop), steps)
        except Declined:
            return super().transport(y, score, stop, steps)
        return end.z, end.score

    def to_start(self, y: Value, steps: int) -> tuple[Value, Value]:
        try:
            if isinstance(y, Tensor):
                start = DensityState(y, change=y.new_zeros(len(y)))
                end = self._solve(Density(), start, (1.0, 0.0), steps)
                return end.z, end.change
            rows = tuple(y.rows())
            columns = tuple(row.new_zeros(*row.shape[:2], 1) for row in rows)
            start = DensityState(y.value, rows, y.value.new_zeros(len(y)), columns)
            end = self._solve(DensityJets(Frame(y.frame.curvature)), start, (1.0, 0.0), steps)
        except Declined:
            return super().to_start(y, steps)
        change = jet_of(end.change, tuple(row[..., 0] for row in end.change_rows), y.frame)
        return jet_of(end.z, end.z_rows, y.frame), change

    def _solve(
        self, dynamics: Dynamics, start: Any, span: tuple[float, Progress], steps: int
    ) -> Any:
        (layout, parts), block = flatten(start), self._block()
        if any(part.requires_grad for part in parts):
            raise Declined("the points are differentiated")
        input_layout, inputs = flatten(Inputs(block.weights))
        request = Request(
            block=block,
            dynamics=dynamics,
            solver=Solver("rk4", steps=steps),
            device=start.z.device,
            dtype=start.z.dtype,
            gradients=False,
            system=System(dynamics, block.route, layout, input_layout),
            state=layout.swap_rows(parts),
            inputs=inputs,
            t0=span[0],
            t1=span[1],
            save_at=None,
            memory_budget=None,
        )
        _KERNEL.check(request)
        end, pullback = _KERNEL.solve_with_pullback(request, recorded=self.tape.recording)
        if self.tape.recording:
            self.tape.record(end, lambda given: _named(input_layout.fill(pullback(given)).weights))
        return layout.fill(layout.swap_rows(end))

    def _block(self) -> Block:
        w, widths = self.tape.matrices, self._widths
        affine = w["affine"].unflatten(1, (self._degree + 1, -1)).transpose(0, 1)
        weights = PerceptronWeights(
            (w["coupling"],) if "coupling" in w else (),
            tuple(w[name] for name in ("first", "second", "last") if name in w),
            (*w["shifts"][:, 0].split(widths), None),
            w["shifts"][:, 1:] if self._degree else None,
            AffineTerm(affine[..., :-1], w["traces"][0], affine[..., -1]),
            embedding=self._terms,
        )
        route = Perceptron((tanh,) * len(widths), self._degree, embedding=self.embedding)
        return Block(route, weights, max(widths))


def _named(gradients: Any) -> Matrices:
    """Undo `_block` for each sample's gradients."""
    first, *second, last = gradients.matrices
    matrices, traces, biases = gradients.affine
    shifts = torch.cat(gradients.biases[:-1], 1)[..., None]
    optional = {"second": second, "coupling": gradients.couplings}
    return {
        "first": first,
        "last": last,
        "shifts": shifts if gradients.time is None else torch.cat([shifts, gradients.time], 2),
        "affine": torch.cat([matrices, biases[..., None]], 3).transpose(1, 2).flatten(2),
        "traces": traces[:, None],
    } | {name: found[0] for name, found in optional.items() if found}
