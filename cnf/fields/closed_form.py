"""The velocity, divergence and jets of a multilayer perceptron, in closed form.

With S_i the diagonal matrix of hidden layer i's slopes, Df = W_n S_{n-1} ... S_1 W_0. Its trace
needs no matrix product with one hidden layer, one with two, and one for each dimension beyond.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.algebra import add, multiply, reshape, total
from cnf.calculus.elementwise import Series, expand
from cnf.calculus.jet import Jet, Value, linear_map
from cnf.fields.mlp import chebyshev, shifts_and_gates
from cnf.fields.route import CONTEXT, Pullback, Tensors

_THIN = 4  # Compiled products with a side this short are written elementwise.


@dataclass(frozen=True)
class ClosedForm:
    """The route of a perceptron. It holds no tensor, so equal networks share compiled code.

    Its tensors are `weight{i}` and, where the network has them, `bias{i}`, the `couplings`,
    `time` and `CONTEXT` (the two shares of the conditioning), `affine`, `affine_bias` and
    `affine_trace`.
    """

    activations: tuple[Series, ...]
    time_degree: int = 0
    t1: float = 1.0

    def velocity(self, t: Tensor, z: Tensor, tensors: Tensors) -> Tensor:
        return self._forward(self._basis(t), z, tensors, slopes=False)[0]

    def with_divergence(self, t: Tensor, z: Value, tensors: Tensors) -> tuple[Value, Value]:
        basis = self._basis(t)
        velocity, slopes = self._forward(basis, z, tensors, slopes=True)
        if slopes:
            divergence = self._divergence(slopes, tensors)
        else:
            divergence = tensors["weight0"].trace().expand(z.shape[0])
        if "affine" in tensors:
            traces = tensors["affine_trace"]
            divergence = add(divergence, (basis * traces).sum(-1))
        return velocity, divergence

    def with_pullback(self, t: Tensor, z: Tensor, tensors: Tensors) -> tuple[Tensor, Pullback]:
        basis = self._basis(t)
        velocity, slopes = self._forward(basis, z, tensors, slopes=True)

        def pullback(vectors: Tensor) -> Tensor:
            rows = vectors @ tensors[f"weight{len(slopes)}"]
            for index in reversed(range(len(slopes))):
                rows = (rows * slopes[index]) @ tensors[f"weight{index}"]
            if "affine" in tensors:
                rows = rows + _polynomial(vectors, tensors["affine"].mT, basis)
            return rows

        return velocity, pullback

    def _basis(self, t: Tensor) -> Tensor:
        return chebyshev(t, self.time_degree, self.t1) if self.time_degree else t.new_ones(1)

    def _forward(
        self, basis: Tensor, z: Value, tensors: Tensors, *, slopes: bool
    ) -> tuple[Value, list[Value]]:
        """Return the velocity and, if asked, each hidden layer's slopes with its gate folded in."""
        depth = len(self.activations)
        conditioning = tensors.get(CONTEXT)
        if "time" in tensors:
            timed = functional.linear(basis[..., 1:], tensors["time"])
            conditioning = timed if conditioning is None else conditioning + timed
        shifts = gates = None
        if conditioning is not None:
            widths = [tensors[f"weight{index}"].shape[0] for index in range(depth)]
            shifts, gates = shifts_and_gates(conditioning, widths)
        h, found = z, []
        for index, series in enumerate(self.activations):
            if shifts is not None:
                series = _Conditioned(
                    series, shifts[index], None if gates is None else gates[index]
                )
            u = _linear(h, tensors[f"weight{index}"], tensors.get(f"bias{index}"))
            h, *slope = expand(series, u, 2 if slopes else 1)
            found += slope
        velocity = _linear(h, tensors[f"weight{depth}"], tensors.get(f"bias{depth}"))
        if "affine" in tensors:
            matrices = tensors["affine"]
            term = linear_map(lambda part: _polynomial(part, matrices, basis), z, broadcasts=True)
            velocity = add(velocity, add(term, basis @ tensors["affine_bias"]))
        return velocity, found

    def _divergence(self, slopes: list[Value], tensors: Tensors) -> Value:
        depth = len(slopes)
        if depth == 1:
            return total(_linear(slopes[0], tensors["coupling"]))
        if depth == 2:
            return total(multiply(slopes[1], _linear(slopes[0], tensors["coupling"])))
        # Both halves are (batch, dim, width): the derivatives in z_j of the last but one hidden
        # layer's inputs, and those of f_j in its outputs.
        batch, dim = slopes[0].shape[0], tensors["weight0"].shape[1]
        below, above = [
            reshape(_linear(slope, tensors[name]), (batch, dim, len(tensors[name]) // dim))
            for slope, name in ((slopes[0], "below"), (slopes[-1], "above"))
        ]
        for index in range(1, depth - 2):
            slope = reshape(slopes[index], (batch, 1, slopes[index].shape[1]))
            below = _linear(multiply(slope, below), tensors[f"weight{index + 1}"])
        return total(multiply(slopes[-2], total(multiply(below, above), -2)))


def couplings(weights: list[Tensor]) -> dict[str, Tensor]:
    """Return the parts of a network's divergence that depend on its weights alone."""
    if len(weights) == 1:
        return {}
    if len(weights) == 2:
        return {"coupling": (weights[0].T * weights[1]).sum(0, keepdim=True)}
    if len(weights) == 3:
        return {"coupling": weights[1] * (weights[0] @ weights[2]).T}
    return {
        "below": (weights[0].T[:, None] * weights[1]).flatten(0, 1),
        "above": (weights[-1][:, None] * weights[-2].T).flatten(0, 1),
    }


@dataclass(frozen=True)
class _Conditioned:
    """The series of g(u * gate + shift). Scaling it spares the jet's far larger rows."""

    series: Series
    shift: Tensor
    gate: Tensor | None

    def __call__(self, u: Tensor) -> Iterator[Tensor]:
        if self.gate is None:
            yield from self.series(u + self.shift)
            return
        terms = self.series(torch.addcmul(self.shift, u, self.gate))
        yield next(terms)
        yield next(terms) * self.gate
        yield next(terms) * self.gate**2
        yield next(terms) * self.gate**3


def _linear(u: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    if not isinstance(u, Jet):
        if torch.compiler.is_compiling() and min(weight.shape) <= _THIN:
            return _unrolled(u, weight) if bias is None else _unrolled(u, weight) + bias
        return functional.linear(u, weight, bias)
    second = None if u.second is None else _linear(u.second, weight)
    return Jet(_linear(u.value, weight, bias), _linear(u.first, weight), second, u.frame)


def _unrolled(u: Tensor, weight: Tensor) -> Tensor:
    """Write a thin product elementwise, so that the compiler fuses it with its neighbours."""
    if weight.shape[1] > _THIN:
        return torch.stack([(u * row).sum(-1) for row in weight.unbind(0)], -1)
    terms = [
        x[..., None] * column
        for x, column in zip(u.unbind(-1), weight.T.contiguous().unbind(0), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _polynomial(rows: Tensor, matrices: Tensor, basis: Tensor) -> Tensor:
    """Apply the sum over n of basis_n matrices_n to each row."""
    if basis.ndim == 1:
        return functional.linear(rows, (basis[:, None, None] * matrices).sum(0))
    terms = functional.linear(rows, matrices.flatten(0, 1)).unflatten(-1, matrices.shape[:2])
    return (terms * basis[..., None]).sum(-2)
