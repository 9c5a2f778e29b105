"""The network that Gauss-Newton steps fit: a tanh `MLP` in a block's own time and coordinates.

Its weights are plain matrices on a `WeightTape`. With T the Chebyshev terms of the block's time:

| Matrix | Acts on | Gives |
| --- | --- | --- |
| `first` | y | The first hidden layer's input |
| `second` | The first hidden layer | The input of a second, if there is one |
| `shifts` | T | Both layers' biases |
| `last` | The last hidden layer | The velocity, per length of the block |
| `affine` | T times (y, 1) | The rest of that velocity |
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.algebra import add, multiply, total
from cnf.calculus.elementwise import expand, tanh
from cnf.calculus.jet import Jet, Value, linear_map
from cnf.calculus.weight_jacobian import Matrices, WeightTape
from cnf.fields.mlp import MLP
from cnf.fields.mlp_closed_form import chebyshev
from solvers.methods.runge_kutta import TABLEAUS
from solvers.state import combine

State = tuple[Tensor, ...]
Progress = float | Tensor
"""The fraction of the block that is over: a number, or `(batch, 1)`."""


class Chart(NamedTuple):
    """A block's moving coordinates y, with z = centre + (progress - 1/2) travel + y @ root."""

    centre: Tensor
    travel: Tensor
    root: Tensor
    inverse: Tensor

    def to_flow(self, progress: Progress, y: Tensor) -> Tensor:
        return self.centre + (progress - 0.5) * self.travel + y @ self.root

    def from_flow(self, progress: Progress, z: Tensor) -> Tensor:
        return (z - self.centre - (progress - 0.5) * self.travel) @ self.inverse


class TapedMLP:
    """The field of some weights, and what it carries along its paths, by fixed RK4 steps."""

    def __init__(self, weights: Matrices, *, recording: bool = False) -> None:
        self.tape = WeightTape(weights, _divergence_matrices, recording=recording)
        self._widths, self._degree = widths_of(weights), weights["shifts"].shape[1] - 1

    def velocity(self, progress: Progress, y: Tensor) -> Tensor:
        return self._forward(progress, y)[0]

    def transport(self, y: Tensor, score: Tensor, stop: Progress, steps: int) -> State:
        """Carry points and the density's score from the block's start to `stop`."""
        return _rk4(self._score_rates, (y, score), 0.0, stop / steps, steps)

    def log_prob(self, y: Value, steps: int) -> Value:
        """Return log p at the block's end, less a constant, for a standard normal at its start."""
        zeros = total(multiply(y, 0.0))
        parts = (y, zeros) if isinstance(y, Tensor) else (*_parts(y), *_parts(zeros))

        def join(parts: State) -> tuple[Value, Value]:
            if isinstance(y, Tensor):
                return parts[0], parts[1]
            return Jet(*parts[:3], y.frame), Jet(*parts[3:], y.frame)

        def rates(progress: Progress, state: State) -> State:
            velocity, divergence = self._with_divergence(progress, join(state)[0])
            return (*_parts(velocity), *_parts(divergence))

        z, change = join(_rk4(rates, parts, 1.0, -1 / steps, steps))
        return normal_log_prob(z, change)

    def _forward(self, progress: Progress, y: Value) -> tuple[Value, Tensor, list[list[Value]]]:
        """Return the velocity, the time's terms, and each hidden layer's values and slopes."""
        linear, like = self.tape.linear, y if isinstance(y, Tensor) else y.value
        t = progress if isinstance(progress, Tensor) else like.new_full((), progress)
        basis = chebyshev(t, self._degree, 1.0).expand(len(like), -1)
        shifts, h, layers = linear(basis, "shifts").split(self._widths, -1), y, []
        for name, shift in zip(("first", "second"), shifts, strict=False):
            layers.append(expand(tanh, add(linear(h, name), shift), 2))
            h = layers[-1][0]
        padded = add(
            linear_map(lambda u: functional.pad(u, (0, 1)), y, broadcasts=True), _one(like)
        )
        features = linear_map(
            lambda u: (basis[..., None] * u[..., None, :]).flatten(-2), padded, broadcasts=True
        )
        return add(linear(h, "last"), linear(features, "affine")), basis, layers

    def _with_divergence(self, progress: Progress, y: Value) -> tuple[Value, Value]:
        velocity, basis, ((_, slope), *deeper) = self._forward(progress, y)
        terms = self.tape.linear(slope, "coupling")
        terms = multiply(terms, deeper[0][1]) if deeper else terms
        return velocity, add(total(terms), self.tape.linear(basis, "traces")[:, 0])

    def _score_rates(self, progress: Progress, state: State) -> State:
        """Return the velocity f, and the score's rate -grad(score . f + div f) in closed form."""
        (y, score), linear = state, self.tape.linear
        velocity, basis, ((h, slope), *deeper) = self._forward(progress, y)
        pulled, outer_slope = linear(score, "last", transposed=True), basis[:, :1]
        if deeper:
            outer, outer_slope = deeper[0]
            pulled = (pulled - 2 * outer * linear(slope, "coupling")) * outer_slope
            pulled = linear(pulled, "second", transposed=True)
        pulled = (pulled - 2 * h * linear(outer_slope, "coupling", transposed=True)) * slope
        affine = linear(score, "affine", transposed=True).unflatten(1, (basis.shape[1], -1))
        gradient = (affine[..., :-1] * basis[..., None]).sum(1)
        return velocity, -gradient - linear(pulled, "first", transposed=True)


def normal_log_prob(z: Value, change: Value) -> Value:
    """Return log p, less a constant, from a standard normal's point and the change since."""
    return add(change, multiply(total(multiply(z, z)), -0.5))


def widths_of(weights: Matrices) -> list[int]:
    return [len(weights[name]) for name in ("first", "second") if name in weights]


def initial_weights(
    widths: Sequence[int], degree: int, like: Tensor, generator: torch.Generator
) -> Matrices:
    """Return a field at rest, for points like `like`, with features that suit whitened ones."""

    def normal(scale: float, *shape: int) -> Tensor:
        return like.new_empty(shape).normal_(0, scale, generator=generator)

    dim, (inner, *outer) = like.shape[1], widths
    biases = torch.cat([normal(0.8, inner, 1), normal(0.3, sum(outer), 1)])
    weights = {
        "first": normal(0.7 / dim**0.5, inner, dim),
        "shifts": torch.cat([biases, normal(0.1, len(biases), degree)], 1),
        "last": like.new_zeros(dim, widths[-1]),
        "affine": like.new_zeros(dim, (degree + 1) * (dim + 1)),
    }
    return weights | ({"second": normal(inner**-0.5, *outer, inner)} if outer else {})


def widened(weights: Matrices, widths: Sequence[int], generator: torch.Generator) -> Matrices:
    """Return the same field with more hidden units, whose outputs start at zero."""
    old, degree = widths_of(weights), weights["shifts"].shape[1] - 1
    new = initial_weights(widths, degree, weights["first"], generator)
    if "second" in new:
        new["second"][: old[1]] = 0
    for name in new.keys() - {"shifts"}:
        rows, columns = weights[name].shape
        new[name][:rows, :columns] = weights[name]
    layers = zip(new["shifts"].split(list(widths)), weights["shifts"].split(old), strict=True)
    for shifts, kept in layers:
        shifts[: len(kept)] = kept
    return new


@torch.no_grad()
def as_mlp(weights: Matrices, chart: Chart, t0: float, t1: float) -> MLP:
    """Return the field as a plain float64 `MLP` of the flow's own time and coordinates.

    A chart that moves raises the degree in time by one.
    """
    w = {name: matrix.to(chart.root) for name, matrix in weights.items()}
    widths, (dim, terms) = widths_of(w), (len(w["last"]), w["shifts"].shape[1])
    inward, outward, half = chart.inverse.T, chart.root.T / (t1 - t0), chart.travel / 2
    first, shifts = w["first"] @ inward, functional.pad(w["shifts"], (0, 1))
    shifts[: widths[0], :2] -= first @ torch.stack([chart.centre, half], 1)
    affine = outward @ w["affine"].view(dim, terms, dim + 1).transpose(0, 1)
    affine = functional.pad(affine, (0, 0, 0, 0, 0, 1))
    matrices = affine[..., :dim] @ inward
    biases = affine[..., dim] - matrices @ chart.centre
    biases[0] += chart.travel / (t1 - t0)
    for k in range(terms):  # T_k T_1 = (T_(k+1) + T_|k-1|) / 2
        biases[k + 1] -= matrices[k] @ half / 2
        biases[abs(k - 1)] -= matrices[k] @ half / 2
    with torch.random.fork_rng(devices=[]):
        options = {"activation": "tanh", "time": "concat", "affine": True, "time_degree": terms}
        field = MLP(dim, widths, t0=t0, t1=t1, **options).to(chart.root)  # type: ignore[arg-type]
    layers = zip(
        [first, *([w["second"]] if "second" in w else []), outward @ w["last"]],
        [*shifts[:, 0].split(widths), torch.zeros_like(half)],
        strict=True,
    )
    state = {"conditioning.weight": shifts[:, 1:]}
    state |= {"affine.weight": matrices.flatten(0, 1), "affine.bias": biases.flatten()}
    for index, (matrix, bias) in enumerate(layers):
        state |= {f"layers.{index}.weight": matrix, f"layers.{index}.bias": bias}
    field.load_state_dict(state)
    return field


def _divergence_matrices(w: Matrices) -> Matrices:
    """Return the parts of the divergence that depend on the weights alone."""
    if "second" in w:
        coupling = w["second"] * (w["first"] @ w["last"]).T
    else:
        coupling = (w["first"] * w["last"].T).sum(1)[None]
    affine = w["affine"].view(len(w["affine"]), w["shifts"].shape[1], -1)
    return {"coupling": coupling, "traces": affine.diagonal(0, 0, 2).sum(-1)[None]}


def _one(y: Tensor) -> Tensor:
    """Return the last axis of (y, 1)."""
    return functional.pad(y.new_ones(1), (y.shape[1], 0))


def _parts(u: Value) -> State:
    return (u,) if isinstance(u, Tensor) else (u.value, *u.rows())


def _rk4(
    rates: Callable[[Progress, State], State], state: State, start: float, h: Progress, steps: int
) -> State:
    """Take the steps of `Solver("rk4")`, but let a sample overflow without an error."""
    tableau = TABLEAUS["rk4"]

    def moved(slopes: list[State], weights: Sequence[float]) -> State:
        totals = combine(None, slopes, weights, 1.0)
        return tuple(u + h * total for u, total in zip(state, totals, strict=True))

    for step in range(steps):
        t = start + step * h
        slopes = [rates(t, state)]
        for node, couplings in zip(tableau.nodes, tableau.couplings, strict=True):
            slopes.append(rates(t + node * h, moved(slopes, couplings)))
        state = moved(slopes, tableau.weights)
    return state
