"""A flow as a `torch.distributions.Distribution`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class FlowDistribution(Distribution):
    """A `CNF`'s density at a given time and context, whose leading axes are the batch shape."""

    has_rsample = True

    def __init__(
        self, flow: Any, context: Tensor | None, t: float | Tensor | None, batch: Any = ()
    ) -> None:
        self.flow, self.context, self.t = flow, context, t
        batch = torch.broadcast_shapes(
            batch, () if context is None else context.shape[:-1], getattr(t, "shape", ())
        )
        super().__init__(batch, torch.Size(flow.event_shape), validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        transform = self.flow.transform
        each = constraints.real if transform is None else transform.codomain
        return constraints.independent(each, len(self.event_shape) - each.event_dim)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FlowDistribution":
        return FlowDistribution(self.flow, self.context, self.t, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(
            value.shape, (*self.batch_shape, *[1] * len(self.event_shape))
        )
        return self.flow.log_prob(value.expand(shape), t=self.t, context=self.context)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        lead = (*sample_shape, *self.batch_shape)
        t, context = self.t, self.context
        if isinstance(t, Tensor) and t.ndim:
            t = t.expand(lead).reshape(-1)
        if context is None:
            x = self.flow.rsample(math.prod(lead), t=t)
        else:
            rows = context.expand(*lead, -1).reshape(-1, context.shape[-1])
            x = self.flow.rsample(1, t=t, context=rows)
        return x.reshape((*lead, *self.event_shape))

    def __repr__(self) -> str:
        return f"FlowDistribution(batch_shape={self.batch_shape}, event_shape={self.event_shape})"
