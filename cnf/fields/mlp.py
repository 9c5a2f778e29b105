"""The built-in vector field."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from cnf.fields.activations import ACTIVATIONS, series_of
from cnf.fields.base import Block
from cnf.fields.box import Box, checked_space
from cnf.fields.embedding import Embedding, envelopes, features
from cnf.fields.mlp_closed_form import (
    AffineTerm,
    Perceptron,
    bind_layers,
    chebyshev,
    shifts_and_gates,
    traces_of,
)
from solvers.checks import non_negative_number, positive_number, whole_number

TIME_MODES = ("none", "concat", "gate")
"""The choices of `MLP`'s `time`."""


class MLP(nn.Module):
    """A multilayer perceptron as a vector field, whose divergence and jets have closed forms.

    Shifts, the gates' logits and the affine term are polynomials in t, held in the Chebyshev basis.

    Args:
        dim: The number of coordinates.
        hidden: The hidden layers' widths. With one or two, the exact trace has no factor `dim` in
            its cost.
        activation: `"silu"`, `"tanh"`, `"softplus"`, `"gelu"`, `"sigmoid"` or `"sine"`.
        time: How time and context reach each hidden layer. `"gate"` makes it
            act((W h + b) * gate + shift), and `"concat"` act(W h + b + shift). Under `"none"` the
            context alone gives shifts.
        context_dim: The number of the context's features, or 0 for no context.
        affine: Whether to add A(t) z + b(t), which starts at zero.
        time_degree: The degree of the polynomials in t.
        t0: The start of the span that their basis is made for. A short block late in a flow is
            well conditioned if it is given its own span.
        t1: The end of that span.
        space: A box, in whose periodic coordinates the field is periodic, and across whose walls it
            vanishes. The exact trace then takes one more pass for each such coordinate.
        harmonics: How many multiples of each periodic coordinate's angle the first layer sees.

    Examples:
        >>> import cnf, torch
        >>> cnf.MLP(2, (16, 16))(torch.tensor(0.5), torch.zeros(5, 2)).shape
        torch.Size([5, 2])
    """

    # Older pickles lack these.
    t0 = 0.0
    space: Box | None = None
    _embedding: Embedding | None = None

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
        t0: float = 0.0,
        t1: float = 1.0,
        space: Box | None = None,
        harmonics: int = 1,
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
        self.t0, self.t1 = non_negative_number("t0", t0), positive_number("t1", t1)
        if self.t0 >= self.t1:
            raise ValueError(f"t0 must be below t1, got t0={t0} and t1={t1}.")

        self.space, seen = checked_space(space, self.dim), self.dim
        harmonics = whole_number("harmonics", harmonics)
        if self.space is not None:
            self._embedding = Embedding.of(self.space, len(self.hidden), harmonics)
            seen = len(self._embedding.features)

        widths = pairwise((seen, *self.hidden, self.dim))
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in widths)
        self.activation = ACTIVATIONS[activation]()
        # One matrix for all layers: its rows give every shift, then every gate.
        inputs = self.time_degree + self.context_dim
        outputs = sum(self.hidden) * (2 if time == "gate" else 1)
        self.conditioning = nn.Linear(inputs, outputs, bias=False) if inputs and outputs else None
        self.affine = nn.Linear(seen, (1 + self.time_degree) * self.dim) if affine else None
        if self.affine is not None:
            nn.init.zeros_(self.affine.weight)
            nn.init.zeros_(self.affine.bias)

    def forward(self, t: Tensor | float, z: Tensor, context: Tensor | None = None) -> Tensor:
        """Return the velocity, shaped like z.

        Args:
            t: One time, or one for each sample.
            z: Points `(..., dim)`.
            context: Features `(..., context_dim)`, if the field takes any.
        """
        self.check_context(context)
        t = t.to(z.dtype) if isinstance(t, Tensor) else z.new_full((), t)
        if t.ndim and (t.ndim == 1 < z.ndim or t.shape == z.shape[:-1]):
            t = t[..., None]
        t, context = _batch_first(t, z), None if context is None else _batch_first(context, z)
        basis = chebyshev(t - self.t0 if self.t0 else t, self.time_degree, self.t1 - self.t0)
        shifts = gates = None
        if self.conditioning is not None:
            inputs = basis[..., 1:]
            if context is not None:
                lead = torch.broadcast_shapes(inputs.shape[:-1], context.shape[:-1])
                inputs = torch.cat([inputs.expand(*lead, -1), context.expand(*lead, -1)], -1)
            shifts, gates = shifts_and_gates(self.conditioning(inputs), self.hidden)
        terms = None if self._embedding is None else self._embedding.terms(z)
        h = seen = z if terms is None else features(z, terms, 1)[0]
        for index in range(len(self.hidden)):
            h = self.layers[index](h)
            h = h if gates is None else h * gates[index]
            h = self.activation(h if shifts is None else h + shifts[index])
        velocity = self.layers[-1](h)
        if self.affine is not None:
            each = self.affine(seen).unflatten(-1, (1 + self.time_degree, self.dim))
            velocity = velocity + (each * basis[..., None]).sum(-2)
        return velocity if terms is None else velocity * envelopes(z, terms, 1)[0]

    def check_context(self, context: Tensor | None) -> None:
        """Raise a `ValueError` unless `context` has `context_dim` features."""
        given = 0 if context is None else context.shape[-1]
        if given != self.context_dim:
            got = "none" if context is None else f"one of shape {tuple(context.shape)}"
            raise ValueError(
                f"This MLP has context_dim={self.context_dim} but got {got}; "
                "pass a context whose last axis has that size."
            )

    def extra_repr(self) -> str:
        span = f", t0={self.t0}, t1={self.t1}" if self.t0 else ""
        space = f", space={self.space}" if self.space else ""
        return f"dim={self.dim}, time={self.time!r}, context_dim={self.context_dim}{span}{space}"

    def _bind_route(self, event: tuple[int, ...], *, divergence: bool) -> Block | None:
        """Bind the closed form, unless a layer has been replaced by one that it does not know."""
        linears = [*self.layers, self.conditioning, self.affine]
        known = all(layer is None or type(layer) is nn.Linear for layer in linears)
        known = known and series_of(self.activation) is not None
        if not known or len(event) != 1 or hasattr(self, "divergence"):
            return None
        layers = [each for layer in self.layers for each in (layer, self.activation)][:-1]
        dim, degree, embedding = event[0], self.time_degree, self._embedding
        activations, weights, width = bind_layers(
            layers, dim, divergence=divergence, embedding=embedding
        )
        if self.conditioning is not None and degree:
            weights = weights._replace(time=self.conditioning.weight[:, :degree])
        if self.affine is not None:
            matrices = self.affine.weight.unflatten(0, (-1, dim))
            traces = traces_of(matrices, weights.embedding)
            biases = self.affine.bias.unflatten(0, (-1, dim))
            weights = weights._replace(affine=AffineTerm(matrices, traces, biases))
        if self.t0 and degree:
            like = weights.matrices[0]
            start, length = like.new_full((), self.t0), like.new_full((), self.t1 - self.t0)
            weights = weights._replace(span=(start, length))
        route = Perceptron(activations, degree, 1.0 if self.t0 else self.t1, embedding)
        encode = self._encode_context if self.context_dim else None
        return Block(route, weights, width, encode, compilable=True)

    def _encode_context(self, context: Tensor | None) -> Tensor:
        """Return the context's part of the conditioning, which stays the same over a solve."""
        self.check_context(context)
        assert context is not None
        assert self.conditioning is not None
        context = context.to(self.conditioning.weight.dtype)  # One-hot labels are integers.
        return functional.linear(context, self.conditioning.weight[:, self.time_degree :])


def _batch_first(features: Tensor, z: Tensor) -> Tensor:
    """Line up each sample's features with z's first axes, when its events have several."""
    if not 2 <= features.ndim < z.ndim:
        return features
    return features[(..., *[None] * (z.ndim - features.ndim), slice(None))]
