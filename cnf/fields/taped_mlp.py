"""The network that Gauss-Newton steps fit: a tanh `MLP` in a block's own time and coordinates.

Its weights are plain matrices on a `WeightTape`. With T the Chebyshev terms of the block's time:

| Matrix | Acts on | Gives |
| --- | --- | --- |
| `first` | y | The first hidden layer's input |
| `second` | The first hidden layer | The input of a second, if there is one |
| `shifts` | T | Both layers' biases |
| `last` | The last hidden layer | The velocity, per length of the block |
| `affine` | T times (y, 1) | The rest of that velocity |

In a box, features take the place of y, and the velocity has an envelope.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.algebra import add, multiply, total
from cnf.calculus.directions import axes
from cnf.calculus.elementwise import expand, tanh
from cnf.calculus.jet import Frame, Jet, Value, linear_map
from cnf.calculus.weight_jacobian import Matrices, WeightTape
from cnf.fields.box import Box
from cnf.fields.chart import Chart, Progress
from cnf.fields.embedding import Embedding, EmbeddingTerms, envelopes, features
from cnf.fields.mlp import MLP
from cnf.fields.mlp_closed_form import chebyshev, couplings_of, traces_of
from solvers.methods.runge_kutta import TABLEAUS
from solvers.state import combine

State = tuple[Tensor, ...]


class TapedMLP:
    """A tanh perceptron on a `WeightTape`, with its solves by fixed RK4 steps."""

    def __init__(
        self, weights: Matrices, embedding: Embedding | None = None, *, recording: bool = False
    ) -> None:
        self.embedding = embedding
        self._terms = None if embedding is None else embedding.terms(weights["last"])
        derive = partial(_divergence_matrices, terms=self._terms)
        self.tape = WeightTape(weights, derive, recording=recording)
        self._widths, self._degree = widths_of(weights), weights["shifts"].shape[1] - 1

    def velocity(self, progress: Progress, y: Tensor) -> Tensor:
        output = self.inputs_and_outputs(progress, y)[1]
        return output if self._terms is None else output * envelopes(y, self._terms, 1)[0]

    def inputs_and_outputs(self, progress: Progress, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's own, which outside a box are y and the velocity."""
        inputs = y if self._terms is None else features(y, self._terms, 1)[0]
        return inputs, self._forward(progress, inputs)[0]

    def transport(self, y: Tensor, score: Tensor, stop: Progress, steps: int) -> State:
        """Carry points and the density's score from the block's start to `stop`."""
        return _rk4(self._score_rates, (y, score), 0.0, stop / steps, steps)

    def to_start(self, y: Value, steps: int) -> tuple[Value, Value]:
        """Return where points at the block's end began, and how much log p has changed since."""
        zeros = total(multiply(y, 0.0))
        parts = (y, zeros) if isinstance(y, Tensor) else (*_parts(y), *_parts(zeros))

        def join(parts: State) -> tuple[Value, Value]:
            if isinstance(y, Tensor):
                return parts[0], parts[1]
            return Jet(*parts[:3], y.frame), Jet(*parts[3:], y.frame)

        def rates(progress: Progress, state: State) -> State:
            velocity, divergence = self._with_divergence(progress, join(state)[0])
            return (*_parts(velocity), *_parts(divergence))

        return join(_rk4(rates, parts, 1.0, -1 / steps, steps))

    def _forward(self, progress: Progress, y: Value) -> tuple[Value, Tensor, list[list[Value]]]:
        """Return the output, the time's terms, and each hidden layer's values and slopes."""
        linear, like = self.tape.linear, y if isinstance(y, Tensor) else y.value
        t = progress if isinstance(progress, Tensor) else like.new_full((), progress)
        basis = chebyshev(t, self._degree, 1.0).expand(len(like), -1)
        shifts, h, layers = linear(basis, "shifts").split(self._widths, -1), y, []
        for name, shift in zip(("first", "second"), shifts, strict=False):
            layers.append(expand(tanh, add(linear(h, name), shift), 2))
            h = layers[-1][0]
        padded = add(_padded(y), _one(like))
        return add(linear(h, "last"), linear(_timed(padded, basis), "affine")), basis, layers

    def _with_divergence(self, progress: Progress, y: Value) -> tuple[Value, Value]:
        linear, terms = self.tape.linear, self._terms
        inputs, rates = (y, y) if terms is None else features(y, terms, 2)
        output, basis, layers = self._forward(progress, inputs)
        divergence: Value = linear(basis, "traces")[:, 0]
        if "coupling" in self.tape.matrices:
            coupled = linear(layers[0][1], "coupling")
            coupled = multiply(coupled, layers[1][1]) if layers[1:] else coupled
            divergence = add(total(coupled), divergence)
        if terms is None:
            return output, divergence
        envelope, envelope_slope = envelopes(y, terms, 2)
        for axis in terms.swept:
            tangent = seed = multiply(rates, terms.spread @ axis)
            for name, (_, slope) in zip(("first", "second"), layers, strict=False):
                tangent = multiply(slope, linear(tangent, name))
            column = add(linear(tangent, "last"), linear(_timed(_padded(seed), basis), "affine"))
            divergence = add(divergence, total(multiply(column, multiply(envelope, axis))))
        return multiply(envelope, output), add(divergence, total(multiply(envelope_slope, output)))

    def _score_rates(self, progress: Progress, state: State) -> State:
        """Return the velocity f, and the score's rate -grad(score . f + div f) in closed form."""
        (y, score), linear = state, self.tape.linear
        if self._terms is not None:  # A box's is by jets.
            f, divergence = self._with_divergence(progress, Jet(y, axes(y), None, Frame("none")))
            assert isinstance(f, Jet)
            assert isinstance(divergence, Jet)
            return f.value, -((f.first * score).sum(-1) + divergence.first).T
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


def widths_of(weights: Matrices) -> list[int]:
    """Return the hidden layers' widths."""
    return [len(weights[name]) for name in ("first", "second") if name in weights]


def initial_weights(
    widths: Sequence[int], degree: int, like: Tensor, inputs: int, generator: torch.Generator
) -> Matrices:
    """Return a field at rest, for points like `like`, whose units suit whitened inputs."""

    def normal(scale: float, *shape: int) -> Tensor:
        return like.new_empty(shape).normal_(0, scale, generator=generator)

    dim, (inner, *outer) = like.shape[1], widths
    biases = torch.cat([normal(0.8, inner, 1), normal(0.3, sum(outer), 1)])
    weights = {
        "first": normal(0.7 / inputs**0.5, inner, inputs),
        "shifts": torch.cat([biases, normal(0.1, len(biases), degree)], 1),
        "last": like.new_zeros(dim, widths[-1]),
        "affine": like.new_zeros(dim, (degree + 1) * (inputs + 1)),
    }
    return weights | ({"second": normal(inner**-0.5, *outer, inner)} if outer else {})


def widened(weights: Matrices, widths: Sequence[int], generator: torch.Generator) -> Matrices:
    """Return the same field with more hidden units, whose outputs start at zero."""
    old, degree = widths_of(weights), weights["shifts"].shape[1] - 1
    new = initial_weights(widths, degree, weights["last"].T, weights["first"].shape[1], generator)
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
def as_mlp(weights: Matrices, chart: Chart, t0: float, t1: float, space: Box | None = None) -> MLP:
    """Return the field as a plain float64 `MLP` of the flow's own time and coordinates.

    A chart that moves raises the degree in time by one.
    """
    w = {name: matrix.to(chart.root) for name, matrix in weights.items()}
    widths, (dim, terms) = widths_of(w), (len(w["last"]), w["shifts"].shape[1])
    inward, origin, outward = chart.folding(space)
    outward, half = outward / (t1 - t0), functional.pad(chart.travel / 2, (0, len(origin) - dim))
    first, shifts = w["first"] @ inward, functional.pad(w["shifts"], (0, 1))
    shifts[: widths[0], :2] -= first @ torch.stack([origin, half], 1)
    affine = outward @ w["affine"].view(dim, terms, -1).transpose(0, 1)
    affine = functional.pad(affine, (0, 0, 0, 0, 0, 1))
    matrices = affine[..., :-1] @ inward
    biases = affine[..., -1] - matrices @ origin
    biases[0] += chart.travel / (t1 - t0)
    for k in range(terms):  # T_k T_1 = (T_(k+1) + T_|k-1|) / 2
        biases[k + 1] -= matrices[k] @ half / 2
        biases[abs(k - 1)] -= matrices[k] @ half / 2
    with torch.random.fork_rng(devices=[]):
        options = {"activation": "tanh", "time": "concat", "affine": True, "time_degree": terms}
        field = MLP(dim, widths, t0=t0, t1=t1, space=space, **options).to(chart.root)  # type: ignore[arg-type]
    layers = zip(
        [first, *([w["second"]] if "second" in w else []), outward @ w["last"]],
        [*shifts[:, 0].split(widths), torch.zeros_like(chart.travel)],
        strict=True,
    )
    state = {"conditioning.weight": shifts[:, 1:]}
    state |= {"affine.weight": matrices.flatten(0, 1), "affine.bias": biases.flatten()}
    for index, (matrix, bias) in enumerate(layers):
        state |= {f"layers.{index}.weight": matrix, f"layers.{index}.bias": bias}
    field.load_state_dict(state)
    return field


def _divergence_matrices(w: Matrices, terms: EmbeddingTerms | None) -> Matrices:
    """Return the parts of the divergence that depend on the weights alone."""
    layers = [w[name] for name in ("first", "second", "last") if name in w]
    affine = w["affine"].view(len(w["affine"]), w["shifts"].shape[1], -1).transpose(0, 1)
    couplings = dict(zip(["coupling"], couplings_of(layers, terms), strict=False))
    return couplings | {"traces": traces_of(affine, terms)[None]}


def _padded(u: Value) -> Value:
    return linear_map(lambda part: functional.pad(part, (0, 1)), u, broadcasts=True)


def _timed(u: Value, basis: Tensor) -> Value:
    """Return the products of each of the time's terms with each entry of u."""
    return linear_map(
        lambda part: (basis[..., None] * part[..., None, :]).flatten(-2), u, broadcasts=True
    )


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
