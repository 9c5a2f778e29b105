"""What can be plotted: a flow, or a run, which knows its columns by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import pandas as pd
import torch
from torch import Tensor

from cnf.errors import listing, quoted
from cnf.flow.model import CNF

Context: TypeAlias = Tensor | Sequence[float] | Mapping[str, Any] | pd.Series | pd.DataFrame | None


@runtime_checkable
class Fitted(Protocol):
    """A flow with the names of its columns, as a `cnf.Run` is."""

    flow: CNF

    @property
    def columns(self) -> list[str]: ...

    @property
    def context_columns(self) -> list[str]: ...

    def encode(self, table: Any) -> tuple[Tensor, Tensor | None]: ...


def flow_of(source: CNF | Fitted) -> CNF:
    if isinstance(source, CNF):
        return source
    if not isinstance(source, Fitted):
        raise TypeError(
            f"Plot a cnf.CNF or a cnf.Run, not a {type(source).__name__}; "
            "cnf.Run.open reads a run folder."
        )
    return source.flow


def one_context(source: CNF | Fitted, context: Context, like: Tensor) -> Tensor | None:
    """Return the context as the flow takes it, `(features,)`."""
    by_name = isinstance(context, Mapping | pd.Series | pd.DataFrame)
    if not isinstance(source, CNF) and (by_name or context is None):
        context = _encoded(source, context)
    elif by_name:
        raise TypeError("Only a run takes its context by name; give a flow's as a tensor.")
    if context is None:
        return None
    one = torch.atleast_1d(torch.as_tensor(context, dtype=like.dtype, device=like.device))
    if one.numel() != one.shape[-1]:
        raise ValueError(f"A plot is of one context, got {one.shape[:-1].numel()}; choose one.")
    return one.flatten()


def _encoded(run: Fitted, context: Any) -> Tensor | None:
    if not run.context_columns:
        if context is not None:
            raise ValueError("The run was trained without context columns; leave context out.")
        return None
    given = {} if context is None else context
    if missing := [name for name in run.context_columns if name not in given]:
        raise ValueError(
            f"The run is conditional on {listing(map(quoted, missing))}; "
            f"pass context={{{quoted(missing[0])}: ...}}, or a row of the table."
        )
    rows = given if isinstance(given, pd.DataFrame) else pd.DataFrame([dict(given)])
    placeholders = dict.fromkeys(run.columns, 0.0)  # `encode` takes whole rows
    return run.encode(pd.DataFrame(dict(rows[run.context_columns]) | placeholders))[1]
