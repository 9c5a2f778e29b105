"""What PDE losses need from a flow beyond its public methods. Points are flat, `(batch, dim)`."""

from typing import NamedTuple

from torch import Tensor

from cnf.calculus.directions import as_jet
from cnf.calculus.jet import Curvature, Frame, Jet
from cnf.flow.call import Call
from cnf.flow.model import CNF
from cnf.flow.query import Query
from cnf.flow.systems import Density


class Samples(NamedTuple):
    """Points of a flow, each with its time `(batch, 1)` and the derivatives of log p there."""

    t: Tensor
    x: Tensor
    score: Tensor
    hessian: Tensor | None = None


def query_of(flow: CNF, x: Tensor, t: float | Tensor | None = None) -> Query:
    """Check and flatten a caller's points and times."""
    return flow._query(x, t, None)


def expansion(flow: CNF, query: Query, curvature: Curvature) -> tuple[Tensor, Tensor, Tensor]:
    """Return the score, the frame's second derivatives along the axes, and the rate in time."""
    _, score, second, rate = flow._along_axes(query, curvature, rate=True)
    return score, second, rate


def along(flow: CNF, query: Query, directions: Tensor, curvature: Curvature) -> list[Tensor]:
    """Return log p's first and second derivatives along `(k, batch, dim)`, with the batch first."""
    seed = Jet(query.x, directions, None, Frame(curvature))
    return list(Call(flow, query, divergence=True).jets(seed, unit=False)[1:])


def velocity_and_rate(flow: CNF, query: Query, score: Tensor) -> tuple[Tensor, Tensor]:
    """Return dx/dt and, by the continuity equation, the rate of log p at points of known score."""
    densities = Call(flow, query, divergence=True).densities
    space = densities.space
    y = query.x if space is None else space.to_flow(query.x)[0]
    velocity, divergence = densities.integrator.evaluate(Density, y, query)
    if space is not None:
        velocity, frame = space.push(y, velocity), Frame("none")
        log_det = space.to_flow(Jet(query.x, velocity[None], None, frame))[1]
        divergence = divergence + as_jet(log_det, frame, 1).first[0]
    return velocity, -divergence - (velocity * score).sum(1)
