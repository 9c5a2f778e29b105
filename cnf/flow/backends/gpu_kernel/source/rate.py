"""A state's rate in progress: the jets of a perceptron's velocity and divergence, row by row.

With c the first hidden layer's series in its inputs a, e the top layer's in its inputs u, and
m = M c1 for the coupling M, the velocity is W e0 and the divergence e1 . m. A row of derivatives
has its `Tangent`. A second derivative also takes the `products` of the first ones that it is along,
as a `Tangent` of a a, u u and 2 u m; for a first derivative they are `None`. With one hidden layer,
c is e, a is u and m is constant.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cnf.flow.backends.gpu_kernel.source import layers, linear
from cnf.flow.backends.gpu_kernel.source.tile import Tile, read, write


class Point(NamedTuple):
    """A state, and the network at its z, which all rows of the jet need."""

    state: tl.tensor
    time: tl.tensor
    c: tl.tuple
    e: tl.tuple
    m: tl.tensor


class Tangent(NamedTuple):
    """A derivative of a, u and m."""

    a: tl.tensor
    u: tl.tensor
    m: tl.tensor


@triton.jit
def evaluate(
    rate: tl.tensor, state: tl.tensor, progress: tl.tensor, tile: Tile, PLAN: tl.constexpr
) -> None:
    """Set `rate` to the rate of `state`."""
    point = point_at(state, progress, tile, PLAN)
    if PLAN.curvature != "none":
        _spill(point, tile, PLAN)
    velocity = linear.apply(point.e[0], 0, tile, PLAN.output, PLAN)
    if PLAN.output.bias >= 0:
        velocity += linear.vector(PLAN.output.bias, 1, tile, PLAN.output)
    _write_rate(rate, 0, velocity, point.e[1] * point.m, point, tile, True, PLAN)
    if PLAN.directions > 0:
        i, j = 0, 0
        for group in range(PLAN.groups):
            products = zeros(point)
            for k in range(PLAN.group_size):
                own = tangent(1 + i + k, None, point, tile, PLAN)
                products = with_products(products, own, i, j, point, tile, PLAN)
                if PLAN.curvature != "pairs" or i == j:
                    _write_derivative(rate, 1 + i + k, own, None, point, tile, PLAN)
            if PLAN.curvature != "none":
                row, whole = 1 + PLAN.directions + group, _reloaded(point, tile, PLAN)
                own = tangent(row, products, whole, tile, PLAN)
                _write_derivative(rate, row, own, products, whole, tile, PLAN)
            i, j = next_group(i, j, PLAN)


@triton.jit
def point_at(state: tl.tensor, progress: tl.tensor, tile: Tile, PLAN: tl.constexpr) -> Point:
    time = layers.centred_time(progress, tile, PLAN)
    c = layers.hidden(read_z(state, 0, tile, PLAN), time, tile, PLAN.below, PLAN)
    e = layers.hidden(c[0], time, tile, PLAN.top, PLAN) if PLAN.deep else c
    if not PLAN.divergence:
        m = e[1]  # Nothing that is kept depends on it.
    elif PLAN.deep:
        m = linear.apply(c[1], 0, tile, PLAN.coupling, PLAN)
    else:
        m = linear.vector(PLAN.coupling.matrix, 1, tile, PLAN.coupling)
    return Point(state, time, c, e, m)


@triton.jit
def tangent(
    row: tl.tensor, products: Tangent, point: Point, tile: Tile, PLAN: tl.constexpr
) -> Tangent:
    """Return the tangent of a row of z's derivatives."""
    a = linear.apply(read_z(point.state, row, tile, PLAN), 0, tile, PLAN.below.linear, PLAN)
    if PLAN.deep:
        u = linear.apply(chained(point.c, 0, a, products, 0), 0, tile, PLAN.top.linear, PLAN)
        m = linear.apply(chained(point.c, 1, a, products, 0), 0, tile, PLAN.coupling, PLAN)
    else:
        u, m = a, tl.full(a.shape, 0, a.dtype)
    return Tangent(a, u, m)


@triton.jit
def chained(
    series: tl.tuple, TERM: tl.constexpr, own: tl.tensor, products: Tangent, PART: tl.constexpr
) -> tl.tensor:
    """Return a row's derivative of a term, by the chain rule. `PART` is 0 for a, and 1 for u."""
    derivative = series[TERM + 1] * own
    if products is not None:
        derivative += series[TERM + 2] * products[PART]
    return derivative


@triton.jit
def with_products(
    products: Tangent,
    own: Tangent,
    i: tl.tensor,
    j: tl.tensor,
    point: Point,
    tile: Tile,
    PLAN: tl.constexpr,
) -> Tangent:
    """Add the products of direction i's tangent with itself or, in a pair, with direction j's."""
    other = partner(own, i, j, point, tile, PLAN)
    mixed = own.u * other.m + own.m * other.u
    return Tangent(products.a + own.a * other.a, products.u + own.u * other.u, products.m + mixed)


@triton.jit
def partner(
    own: Tangent, i: tl.tensor, j: tl.tensor, point: Point, tile: Tile, PLAN: tl.constexpr
) -> Tangent:
    if PLAN.curvature == "pairs" and i != j:
        own = tangent(1 + j, None, point, tile, PLAN)
    return own


@triton.jit
def next_group(i: tl.tensor, j: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Return the directions of the next second derivative."""
    if PLAN.curvature == "pairs":
        i += (j + 1) // PLAN.directions
        j = tl.where(j + 1 < PLAN.directions, j + 1, i)
    else:
        i, j = i + 1, j + 1
    return i, j


@triton.jit
def zeros(point: Point) -> Tangent:
    top = tl.full(point.e[0].shape, 0, point.time.dtype)
    return Tangent(tl.full(point.c[0].shape, 0, point.time.dtype), top, top)


@triton.jit
def read_z(state: tl.tensor, row: tl.tensor, tile: Tile, PLAN: tl.constexpr) -> tl.tensor:
    """Return a row of z's jet."""
    z = read(state + row * PLAN.row, PLAN.dim, PLAN.output.output_width, PLAN)
    return z * scale(row, tile, PLAN)


@triton.jit
def scale(row: tl.tensor, tile: Tile, PLAN: tl.constexpr) -> tl.tensor:
    """Return what a state's row has been divided by."""
    return tl.load(tile.scales + row) if PLAN.scaled else tl.full(tile.t0.shape, 1, tile.t0.dtype)


@triton.jit
def _spill(point: Point, tile: Tile, PLAN: tl.constexpr) -> None:
    """Spill c3 and e3 to memory. First derivatives do without them, and need the registers."""
    write(tile.exchange + PLAN.block, point.c[3], point.c[3].shape[0], PLAN)
    write(tile.exchange + 2 * PLAN.block, point.e[3], point.e[3].shape[0], PLAN)
    tl.debug_barrier()


@triton.jit
def _reloaded(point: Point, tile: Tile, PLAN: tl.constexpr) -> Point:
    state, time, c, e, m = point
    c3 = read(tile.exchange + PLAN.block, c[0].shape[0], c[0].shape[0], PLAN)
    e3 = read(tile.exchange + 2 * PLAN.block, e[0].shape[0], e[0].shape[0], PLAN)
    return Point(state, time, (c[0], c[1], c[2], c3), (e[0], e[1], e[2], e3), m)


@triton.jit
def _write_derivative(
    rate: tl.tensor,
    row: tl.tensor,
    own: Tangent,
    products: Tangent,
    point: Point,
    tile: Tile,
    PLAN: tl.constexpr,
) -> None:
    terms = chained(point.e, 1, own.u, products, 1) * point.m + point.e[1] * own.m
    if products is not None:
        terms += point.e[2] * products.m
    velocity = linear.apply(chained(point.e, 0, own.u, products, 1), 0, tile, PLAN.output, PLAN)
    _write_rate(rate, row, velocity, terms, point, tile, False, PLAN)


@triton.jit
def _write_rate(
    rate: tl.tensor,
    row: tl.tensor,
    velocity: tl.tensor,
    terms: tl.tensor,
    point: Point,
    tile: Tile,
    VALUE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Write a row of the rate, from the network's velocity and its units' parts of div f."""
    divergence = tl.sum(terms, 0)[None, :]
    if PLAN.affine.matrix >= 0:
        z = read_z(point.state, row, tile, PLAN)
        added, trace = layers.affine(z, point.time, tile, VALUE, PLAN)
        velocity, divergence = velocity + added, divergence + trace
    factor = tile.duration / scale(row, tile, PLAN)
    write(rate + row * PLAN.row, velocity * factor, PLAN.dim, PLAN)
    if PLAN.divergence:
        write(rate + row * PLAN.row + PLAN.dim * PLAN.tile, divergence * factor, 1, PLAN)
