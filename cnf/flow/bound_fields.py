"""The fields of one call of a flow, bound to their routes, with the refusals and warnings due."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.soundness import CUT_GRAPH
from cnf.errors import where_and_why
from cnf.fields import own_block
from cnf.fields.audit import refuse_kinks
from cnf.fields.base import TRIAL_FRACTION, Block
from cnf.fields.general import general_block
from cnf.flow import backends
from cnf.flow.box_checks import check_field
from cnf.flow.query import Flow, Query, edges_of
from solvers import SolverError
from solvers.settings import numbers_in
from solvers.trusted import detach

Need = Literal["velocity", "divergence", "derivatives"]
"""The most that a call needs of a field: its velocity, the exact divergence, or that one's jets."""

_MOST_AUDITED_SAMPLES = 4096


class BoundFields:
    """A flow's blocks for one query, with what the audits of its users' fields have found."""

    def __init__(self, flow: Flow, query: Query, need: Need) -> None:
        self.flow, self.query = flow, query
        with self._explaining_labels():
            blocks = [self._bind(field, index, need) for index, field in enumerate(flow.blocks)]
            self._check_space(blocks)
        if query.context is not None and not any(block.encode_context for block in blocks):
            raise ValueError(
                "A context was passed, but the field takes none; "
                "use cnf.MLP(context_dim=...) or a field(t, z, context)."
            )
        if query.context_like_labels:
            self._check_labels(blocks)
        if flow.compiled and not all(map(backends.can_compile, blocks)):
            self._warn_once(
                "compile=True compiles a cnf.MLP, a cnf.PairField or a plain nn.Sequential of "
                "linear layers and smooth activations; other fields run eagerly."
            )
        self.blocks = blocks
        self.faults = [block.faults for block in blocks if block.faults is not None]
        self.kinks = [kink for faults in self.faults for kink in faults.kinks]
        self.switches = any(faults.switches for faults in self.faults)
        self.width = max(block.width for block in blocks)
        if need == "derivatives":
            self._require_derivatives()

    def require_whole_graph(self) -> None:
        """Refuse a field whose velocity changes with z in a way that its graph does not show."""
        if any(faults.cut for faults in self.faults):
            raise DerivativeError(f"The field {CUT_GRAPH}")

    def warn_of_kinks(self) -> None:
        """Warn, once for each flow, of a field that has kinks or may have."""
        if self.kinks:
            self._warn_once(
                f"The field has a kink in {', '.join(self.kinks)}, so gradients miss the moving "
                "time at which a path crosses it; use a smooth activation such as SiLU or tanh."
            )
        elif self.switches:
            self._warn_once(
                "The field compares values computed from z, so derivatives are wrong unless its "
                "branches join smoothly; if they do not, use a smooth function such as SiLU."
            )

    def warn_when_differentiated(self, log_prob: Tensor) -> Tensor:
        """Return log p with a hook, so that its backward pass warns of any kinks."""
        if (self.kinks or self.switches) and log_prob.requires_grad:
            log_prob.register_hook(lambda _: self.warn_of_kinks())
        return log_prob

    @contextmanager
    def explaining_chunks(self, chunk: Query, *, audited: bool) -> Iterator[None]:
        """Add a note to the errors of a user's field that was given only part of the batch."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            size, batch = len(chunk.x), len(self.query.x)
            if audited and size < batch and not isinstance(error, SolverError | DerivativeError):
                error.add_note(
                    f"The field was given {size:,} of the {batch:,} points; if it closes over a "
                    "tensor with one row for each point, pass that as context= instead."
                )
            raise

    def _bind(self, field: Any, index: int, need: Need) -> Block:
        """Bind a field to its own route, or else audit it within its span of time."""
        flow, query, divergence = self.flow, self.query, need != "velocity"
        if (block := own_block(field, query.event, divergence=divergence)) is not None:
            return block
        _, trial = next(replace(query, x=detach(query.x)).chunks(_MOST_AUDITED_SAMPLES))
        start, stop = edges_of(flow)[index : index + 2]
        t = detach(trial.t) if isinstance(trial.t, Tensor) else trial.x.new_full((), trial.t)
        t = t.clamp(start, stop)
        t = t[:, None] if t.ndim else t
        times = (t, start + TRIAL_FRACTION * (t - start))
        options = {"divergence": divergence, "smooth_only": need == "derivatives"}
        with self.explaining_chunks(trial, audited=True):
            return general_block(field, query.event, times, trial.x, trial.context, **options)

    def _check_space(self, blocks: list[Block]) -> None:
        flow, x = self.flow, self.query.x
        if flow.space is None:
            return
        spans = pairwise(edges_of(flow))
        for field, block, (start, stop) in zip(flow.blocks, blocks, spans, strict=True):
            t = x.new_full((), start + TRIAL_FRACTION * (stop - start))
            check_field(block, flow.space, t, x, self.query.context, name=type(field).__name__)

    def _require_derivatives(self) -> None:
        """Refuse a field for which derivatives of log p would be wrong, and warn of any doubt."""
        self.require_whole_graph()
        refuse_kinks(self.kinks)
        self.warn_of_kinks()
        solver = self.flow.solver
        too_tight = solver.adaptive and max(numbers_in((solver.rtol, solver.atol))) < 1e-6
        if too_tight and self.query.x.dtype == torch.float32:
            self._warn_once(
                "In float32, tolerances under 1e-6 cost many steps and make derivatives no better; "
                "call flow.double(), or loosen them."
            )

    def _check_labels(self, blocks: list[Block]) -> None:
        """Catch a context of one entry for each point, unless it passes for shared features."""
        context = self.query.context
        assert context is not None
        with self._explaining_labels():
            for block in blocks:
                block.context(context[:1])
        if not context.is_floating_point():
            self._warn_once(self._on_labels())

    @contextmanager
    def _explaining_labels(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, IndexError) as error:
            context = self.query.context
            if context is None or isinstance(error, DerivativeError):
                raise
            if self.query.context_like_labels:
                reason = f"The field raised{where_and_why(error)}."
                raise ValueError(f"{self._on_labels()} {reason}") from error
            error.add_note(
                f"The field gets the context as (batch, {context.shape[1]}) in {context.dtype}, "
                "since a context's last axis counts as its features."
            )
            raise

    def _on_labels(self) -> str:
        return (
            f"The context has shape {self.query.lead}, and its last axis counts as features; for "
            "one label or number for each point, pass context[..., None], or its one-hot encoding."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self.flow._warned:
            self.flow._warned.add(message)
            warnings.warn(message, stacklevel=2)
