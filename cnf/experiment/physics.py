"""Equations from a config's objective section."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cnf.errors import InputError
from cnf.experiment.initial import per_coordinate, square_matrix
from cnf.experiment.objective_config import DriftConfig, ObjectiveConfig
from cnf.experiment.user_code import resolve
from cnf.objectives.base import Objective
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.objectives.reverse_kl import ReverseKL
from cnf.objectives.schrodinger import Schrodinger
from cnf.problems.catalog import (
    DoubleWell,
    GaussianMixture,
    Harmonic,
    Hooke,
    OrnsteinUhlenbeck,
    Quartic,
)

_POTENTIALS: dict[str, Callable] = {"harmonic": Harmonic, "quartic": Quartic, "hooke": Hooke}


def fokker_planck(config: ObjectiveConfig, dim: int) -> FokkerPlanck:
    assert config.drift is not None
    diffusion = resolve(config.diffusion, "objective.diffusion")
    if isinstance(diffusion, list) and len(diffusion) != dim:
        raise InputError(f"objective.diffusion has {len(diffusion)} entries; give it {dim}.")
    options = config.options | {"drift": _drift(config.drift, dim), "diffusion": diffusion}
    return _built(FokkerPlanck, **options)


def schrodinger(config: ObjectiveConfig, dim: int) -> Schrodinger:
    given = config.potential
    assert given is not None
    if given.kind == "hooke" and dim != 6:
        raise InputError(
            f"Two electrons in three dimensions have 6 coordinates, not {dim}; set model.dim to 6."
        )
    if given.kind == "own":
        potential = resolve(given.source, "objective.potential")
    else:
        potential = _POTENTIALS[given.kind](**given.options)
    masses = per_coordinate(config.masses, dim, "objective.masses")
    return _built(Schrodinger, potential=potential, masses=masses)


def reverse_kl(config: ObjectiveConfig, dim: int) -> ReverseKL:
    given = config.target
    assert given is not None
    if given.means is None:
        return _built(ReverseKL, target=resolve(given.source, "objective.target"))
    per_coordinate(given.means[0], dim, "Each of objective.target.means")
    return ReverseKL(GaussianMixture(**given.options))


def functions(
    objective: Objective, t: Tensor, x: Tensor
) -> Iterator[tuple[str, Callable, list[Tensor], list[tuple[int, ...]]]]:
    """Yield an objective's functions, each with its key, trial arguments and allowed shapes."""
    n, dim = x.shape
    scalars: list[tuple[int, ...]] = [(n,), (n, 1)]
    equation = getattr(objective, "equation", None)
    if isinstance(equation, FokkerPlanck):
        yield "drift", equation.drift, [t, x], [(n, dim)]
        if callable(diffusion := equation.diffusion):
            shapes = [*scalars, (n, dim), (n, dim, dim), (), (1,), (dim,), (dim, dim)]
            yield "diffusion", diffusion, [t, x], shapes
    elif isinstance(equation, Schrodinger):
        yield "potential", equation.potential, [x], scalars
    elif isinstance(equation, ReverseKL):
        yield "target", equation.target, [x], scalars


def _drift(config: DriftConfig, dim: int) -> Any:
    if config.kind == "own":
        return resolve(config.source, "objective.drift")
    if config.kind == "double_well":
        return DoubleWell(config.depth)
    centre = per_coordinate(config.centre, dim, "objective.drift.centre")
    if config.matrix is not None:
        return OrnsteinUhlenbeck(
            square_matrix(config.matrix, dim, "objective.drift.matrix"), centre
        )
    last = config.rate if config.last_rate is None else config.last_rate
    turn = torch.full((dim - 1,), config.rotation, dtype=torch.float64).diag(1)
    rates = torch.linspace(config.rate, last, dim, dtype=torch.float64)
    return OrnsteinUhlenbeck(rates.diag() + turn - turn.T, centre)


def _built(kind: Callable, **options: Any) -> Any:
    try:
        return kind(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"In the config's objective section: {error}") from None
