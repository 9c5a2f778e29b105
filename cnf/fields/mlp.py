"""The built-in vector field."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from cnf.checks import positive_number, whole_number
from cnf.fields.activations import ACTIVATIONS

TIME_MODES = ("none", "concat", "gate")


class MLP(nn.Module):
    """A multilayer perceptron whose divergence and jets have closed forms.

    It is called as `field(t, z)` or `field(t, z, context)`. Time and context reach every hidden
    layer: as act(W h + b + shift) under `time="concat"`, and as act((W h + b) * gate + shift)
    under `time="gate"`. Under `time="none"` the context alone shifts the layers. `affine=True`
    adds A(t) z + b(t), which starts at zero.

    Shifts, the gates' logits, A and b are polynomials in t of degree `time_degree`, held in the
    Chebyshev basis of [0, `t1`].

    >>> import cnf, torch
    >>> cnf.MLP(2, (16, 16))(torch.tensor(0.5), torch.zeros(5, 2)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        dim: int,
        hidden: Sequence[int] = (128, 128),
        *,
        activation: str = "silu",
        time: str = "gate",
        context_dim: int = 0,
        affine: bool = False,
        time_degree: int = 1,
        t1: float = 1.0,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}.")
        if time not in TIME_MODES:
            raise ValueError(f"time must be one of {list(TIME_MODES)}, got {time!r}.")
        if not isinstance(hidden, Sequence):
            raise ValueError(f"hidden must list the layers' widths, like (64, 64), got {hidden!r}.")
        self.dim = whole_number("dim", dim)
        self.hidden = tuple(whole_number("each width in hidden", width) for width in hidden)
        self.context_dim = whole_number("context_dim", context_dim, least=0)
        if self.context_dim and not self.hidden:
            raise ValueError("The context enters through hidden layers, so hidden cannot be empty.")
        self.time = time
        self.time_degree = 0 if time == "none" else whole_number("time_degree", time_degree)
        self.t1 = positive_number("t1", t1)

        widths = pairwise((self.dim, *self.hidden, self.dim))
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in widths)
        self.activation = ACTIVATIONS[activation]()
        # One matrix for all layers: its rows give every shift, then every gate.
        inputs = self.time_degree + self.context_dim
        outputs = sum(self.hidden) * (2 if time == "gate" else 1)
        self.conditioning = nn.Linear(inputs, outputs, bias=False) if inputs and outputs else None
        self.affine = nn.Linear(self.dim, (1 + self.time_degree) * self.dim) if affine else None
        if self.affine is not None:
            nn.init.zeros_(self.affine.weight)
            nn.init.zeros_(self.affine.bias)

    def forward(self, t: Tensor | float, z: Tensor, context: Tensor | None = None) -> Tensor:
        self.check_context(context)
        t = t.to(z.dtype) if isinstance(t, Tensor) else z.new_full((), t)
        if t.ndim and (t.ndim == 1 < z.ndim or t.shape == z.shape[:-1]):
            t = t[..., None]
        t, context = _batch_first(t, z), None if context is None else _batch_first(context, z)
        basis = chebyshev(t, self.time_degree, self.t1)
        shifts = gates = None
        if self.conditioning is not None:
            inputs = basis[..., 1:]
            if context is not None:
                lead = torch.broadcast_shapes(inputs.shape[:-1], context.shape[:-1])
                inputs = torch.cat([inputs.expand(*lead, -1), context.expand(*lead, -1)], -1)
            shifts, gates = shifts_and_gates(self.conditioning(inputs), self.hidden)
        h = z
        for index in range(len(self.hidden)):
            h = self.layers[index](h)
            h = h if gates is None else h * gates[index]
            h = self.activation(h if shifts is None else h + shifts[index])
        velocity = self.layers[-1](h)
        if self.affine is None:
            return velocity
        terms = self.affine(z).unflatten(-1, (1 + self.time_degree, self.dim))
        return velocity + (terms * basis[..., None]).sum(-2)

    def check_context(self, context: Tensor | None) -> None:
        given = 0 if context is None else context.shape[-1]
        if given != self.context_dim:
            got = "none" if context is None else f"one of shape {tuple(context.shape)}"
            raise ValueError(
                f"This MLP has context_dim={self.context_dim} but got {got}; "
                "pass a context whose last axis has that size."
            )

    def extra_repr(self) -> str:
        return f"dim={self.dim}, time={self.time!r}, context_dim={self.context_dim}"


def _batch_first(features: Tensor, z: Tensor) -> Tensor:
    """Line up each sample's features with z's first axes, when its events have several."""
    if not 2 <= features.ndim < z.ndim:
        return features
    return features[(..., *[None] * (z.ndim - features.ndim), slice(None))]


def chebyshev(t: Tensor, degree: int, t1: float) -> Tensor:
    """Return T_0..T_degree of t, which is `()` or `(..., 1)`, along the last axis."""
    centred = torch.atleast_1d(t) * (2 / t1) - 1
    terms = [torch.ones_like(centred), centred]
    while len(terms) <= degree:
        terms.append(2 * centred * terms[-1] - terms[-2])
    return torch.cat(terms[: degree + 1], -1)


def shifts_and_gates(
    conditioning: Tensor, hidden: Sequence[int]
) -> tuple[Sequence[Tensor], Sequence[Tensor] | None]:
    """Split the conditioning layer's output into each hidden layer's shift and gate."""
    if conditioning.shape[-1] == sum(hidden):
        return conditioning.split(list(hidden), -1), None
    shifts, logits = conditioning.chunk(2, -1)
    return shifts.split(list(hidden), -1), (2 * logits.sigmoid()).split(list(hidden), -1)
