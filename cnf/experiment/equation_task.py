"""Training a flow on an equation, without data."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from cnf.calculus.directions import UNDEFINED_DERIVATIVE
from cnf.data.columns import Columns, ModelledColumn
from cnf.errors import InputError, quoted, suggestion
from cnf.experiment import building, physics, solution
from cnf.experiment.config import Config
from cnf.experiment.run import Run
from cnf.experiment.user_code import blaming, try_out
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import EquationObjective, Objective

_TRIAL_POINTS = 67  # Unlike any dimension of interest, so that swapped axes show.


class EquationTask:
    def __init__(self, config: Config) -> None:
        assert config.model.dim is not None
        self._config, self.dtype = config, config.dtype
        self.columns, dim = _coordinates(config, config.model.dim), config.model.dim
        options = building.transform_options(building.Architecture.of(config.model), self.columns)
        self.transform = ColumnTransform(dim, **options).double()
        self.transform.lower, self.transform.upper = (
            torch.tensor(options[end], dtype=torch.float64) for end in ("lower", "upper")
        )
        self.facts: dict[str, Any] = {"solution": None}
        self.fingerprint = ""
        self.arrays: dict[str, np.ndarray] = {}

        given, sizes = config.objective, (max(config.train.batch_size, 2), config.seed)
        self.objective: Objective
        self._measure: Callable[[CNF, int, int], dict[str, Any]]
        if given.kind == "fokker_planck":
            equation = physics.fokker_planck(given, dim)
            self.objective = EquationObjective(equation, *sizes)
            usual_start = config.model.base.kind == "normal" or given.stationary
            solvable = usual_start and not self.transform.bounded
            self._measure = partial(solution.of_fokker_planck, equation, solvable)
        elif given.kind == "ground_state":
            atom = physics.schrodinger(given, dim)
            self.objective = EquationObjective(atom, *sizes)
            self._measure = partial(solution.of_ground_state, atom, not self.transform.bounded)
        else:
            fit = physics.reverse_kl(given, dim)
            self.objective = EquationObjective(fit, *sizes, given.annealing)
            self._measure = partial(solution.of_reverse_kl, fit, not self.transform.bounded)

    def prepare(self, flow: CNF) -> None:
        """Start from the identity, and try the user's functions out on its samples."""
        for block in flow.blocks:
            nn.init.zeros_(block.layers[-1].weight)
            nn.init.zeros_(block.layers[-1].bias)
        like = next(flow.parameters())
        if self.transform.bounded:
            flow.transform = copy.deepcopy(self.transform).to(like)
        generator = torch.Generator(like.device).manual_seed(self._config.seed)
        n = _TRIAL_POINTS + (flow.event_shape == (_TRIAL_POINTS,))
        with blaming("model.base could not be sampled"):
            x = flow.sample(n, t=0.0, generator=generator)
        t = like.new_empty(n, 1).uniform_(0, flow.t1, generator=generator)
        for key, function, inputs, shapes in physics.functions(self.objective, t, x):
            try_out(f"objective.{key}", partial(function, *(u.clone() for u in inputs)), x, shapes)
        eager = copy.copy(flow)
        eager.compiled = False
        with blaming("The objective could not be computed"):
            loss = self.objective.loss(eager, generator, 1.0)
            gradients = torch.autograd.grad(loss, list(flow.parameters()))
        if not all(value.isfinite().all() for value in (loss, *gradients)):
            raise InputError(f"The objective's derivatives are not finite; {UNDEFINED_DERIVATIVE}.")

    def score(self, run: Run) -> dict[str, Any]:
        flow = run._model.flow()
        flow.transform = flow.transform if self.transform.bounded else None
        # Local energies take the kernel that training compiled.
        flow.compiled = (
            self._config.train.compile is True and self._config.objective.kind == "ground_state"
        )
        with torch.no_grad():
            return {
                "solution": self._measure(
                    flow, self._config.train.evaluation_samples, self._config.seed
                )
            }


def _coordinates(config: Config, dim: int) -> Columns:
    names, bounds = [f"x{index + 1}" for index in range(dim)], config.model.transform.bounds
    for name in bounds.keys() - names:
        raise InputError(
            f"model.transform names {quoted(name)}, no coordinate; {suggestion(name, names)}"
        )
    ends = [bounds.get(name, (None, None)) for name in names]
    modelled = [
        ModelledColumn(name=name, lower=lower, upper=upper)
        for name, (lower, upper) in zip(names, ends, strict=True)
    ]
    return Columns(source=names, modelled=modelled)
