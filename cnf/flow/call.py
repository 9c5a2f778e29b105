"""One call of a flow: its fields bound and checked, and its work cut into chunks."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.directions import UNDEFINED_DERIVATIVE, require_defined
from cnf.calculus.jet import Jet, plain
from cnf.calculus.memory import how_many_fit
from cnf.calculus.soundness import CUT_GRAPH
from cnf.fields.closed_form import ClosedForm
from cnf.fields.general import General, general_block
from cnf.fields.kinks import refuse_kinks
from cnf.fields.perceptron import closed_form_block, has_closed_form
from cnf.fields.route import Block
from cnf.flow.data_space import DataSpace
from cnf.flow.densities import Densities
from cnf.flow.integrator import Integrator
from cnf.flow.query import Query
from cnf.flow.systems import State
from cnf.flow.transport import transport
from solvers import NonFiniteError, SolverError

if TYPE_CHECKING:
    from cnf.flow.model import CNF

# A field is tried out on this many samples at most.
_TRIAL_SAMPLES = 4096


class Call:
    """`divergence` says whether the call needs the exact divergence."""

    def __init__(self, flow: "CNF", query: Query, *, divergence: bool) -> None:
        self.flow, self.query = flow, query
        space = None if flow.transform is None else DataSpace(flow.transform, query.event)
        self.blocks = [self._bind(index, divergence) for index in range(len(flow.blocks))]
        if query.context is not None and not any(block.takes_context for block in self.blocks):
            raise ValueError(
                "A context was passed, but the field takes none; "
                "use cnf.MLP(context_dim=...) or a field(t, z, context)."
            )
        self.kinks = ", ".join(kink for block in self.blocks for kink in block.kinks)
        self.switches = any(block.switches for block in self.blocks)
        self.general = not all(isinstance(block.route, ClosedForm) for block in self.blocks)
        if flow.compiled and self.general:
            self._warn_once(
                "compile=True compiles a cnf.MLP or a plain nn.Sequential of linear layers and "
                "smooth activations; other fields run eagerly."
            )
        integrator = Integrator(
            self.blocks, flow.t1, flow.solver, flow.compiled, flow.memory_budget
        )
        self.densities = Densities(integrator, flow.base, space)

    def run(self, job: Callable[[Densities, Query, slice], State], *, rows: int = 1) -> State:
        """Run a job on each chunk of samples, where a sample takes `rows` times a block's width."""
        pieces = []
        for place, chunk in self.query.chunks(self._how_many_fit(rows)):
            try:
                with self._explaining_chunks(chunk, self.general):
                    pieces.append(job(self.densities, chunk, place))
            except SolverError as error:
                raise error.renumbered(place.start) if place.start else error from None
        return pieces[0] if len(pieces) == 1 else tuple(map(torch.cat, zip(*pieces, strict=True)))

    def jets(self, x: Jet, *, unit: bool, rate: bool = False) -> State:
        """Return `Densities.jets` for the whole query, with the batch first in every result."""
        self.require_smooth()
        frame, count = x.frame, len(x.first)
        # When even one sample is too large, its directions are taken a few at a time.
        step = count if frame.curvature == "pairs" else min(count, self._how_many_fit(frame.order))

        def job(densities: Densities, chunk: Query, place: slice) -> State:
            whole = chunk is self.query
            first, *second = (rows if whole else rows[:, place] for rows in x.rows())
            seed = Jet(chunk.x, first, second[0] if second else None, frame)
            return densities.jets(chunk, seed, unit=unit, rate=rate, step=step)

        try:
            results = self.run(job, rows=1 + step + frame.rows(step))
        except NonFiniteError as error:
            if self.general:
                error.add_note(f"If the field is finite there, note that {UNDEFINED_DERIVATIVE}.")
            raise
        if self.general:
            require_defined(results[0], results[frame.order].T)
        return results

    def transport(self, times: list[float] | Tensor, hessian: bool) -> State:
        """Return `transport` for the whole query."""
        self.require_smooth()
        dim = self.query.x.shape[1]
        return self.run(
            lambda densities, chunk, _: transport(densities, chunk, times, hessian),
            rows=(dim + 1) * (dim + 2) // 2 if hessian else 2,
        )

    def warn_of_kinks(self) -> None:
        if self.kinks:
            self._warn_once(
                f"The field has a kink in {self.kinks}, so gradients miss the moving time at which "
                "a path crosses it; use a smooth activation such as SiLU or tanh."
            )
        elif self.switches:
            self._warn_once(
                "The field compares values computed from z, so derivatives are wrong unless its "
                "branches join smoothly; if they do not, use a smooth function such as SiLU."
            )

    def require_whole_graph(self) -> None:
        if any(block.cut for block in self.blocks):
            raise DerivativeError(f"The field {CUT_GRAPH}")

    def warn_when_differentiated(self, log_prob: Tensor) -> Tensor:
        if (self.kinks or self.switches) and log_prob.requires_grad:
            log_prob.register_hook(lambda _: self.warn_of_kinks())
        return log_prob

    def _bind(self, index: int, divergence: bool) -> Block:
        flow, query = self.flow, self.query
        field = flow.blocks[index]
        if has_closed_form(field, query.event):
            return closed_form_block(field, math.prod(query.event), divergence=divergence)
        _, trial = next(replace(query, x=plain(query.x).detach()).chunks(_TRIAL_SAMPLES))
        start = flow.t1 * index / len(flow.blocks)
        t = trial.t.detach() if isinstance(trial.t, Tensor) else trial.x.new_full((), trial.t)
        t = t.clamp(start, start + flow.t1 / len(flow.blocks))
        t = t[:, None] if t.ndim else t
        times = (t, start + 0.618 * (t - start))  # A field may vanish at a round time.
        with self._explaining_chunks(trial, True):
            return general_block(
                field, query.event, times, trial.x, trial.context, divergence=divergence
            )

    @contextmanager
    def _explaining_chunks(self, chunk: Query, general: bool) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            size, batch = len(chunk.x), len(self.query.x)
            if general and size < batch and not isinstance(error, SolverError | DerivativeError):
                error.add_note(
                    f"The field was given {size:,} of the {batch:,} points; if it closes over a "
                    "tensor with one row for each point, pass that as context= instead."
                )
            raise

    def _how_many_fit(self, rows: int) -> int:
        width = max(block.width for block in self.blocks)
        return how_many_fit(rows * width, self.query.x, self.flow.memory_budget)

    def require_smooth(self) -> None:
        """Refuse a field without derivatives of log p, now or when a solve meets its kink."""
        if self.general:
            self.require_whole_graph()
            refuse_kinks(kink for block in self.blocks for kink in block.kinks)
            self.warn_of_kinks()
            integrator = replace(self.densities.integrator, blocks=list(map(_smooth, self.blocks)))
            self.densities = replace(self.densities, integrator=integrator)
        solver = self.flow.solver
        too_tight = solver.steps is None and max(solver.rtol, solver.atol) < 1e-6
        if too_tight and self.query.x.dtype == torch.float32:
            self._warn_once(
                "In float32, tolerances under 1e-6 cost many steps and make derivatives no better; "
                "call flow.double(), or loosen them."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self.flow._warned:
            self.flow._warned.add(message)
            warnings.warn(message, stacklevel=2)


def _smooth(block: Block) -> Block:
    if not isinstance(block.route, General):
        return block
    return replace(block, route=replace(block.route, smooth_only=True))
