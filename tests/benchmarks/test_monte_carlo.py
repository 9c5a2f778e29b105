"""The Monte Carlo references describe the systems of the worked configs."""

import numpy as np
import pytest
import torch

import cnf
from benchmarks import monte_carlo
from benchmarks.equations import CONFIGS
from cnf.config.loading import load_config
from cnf.problems.particles import pair_distances


def test_the_guides_local_energy_is_that_of_the_bosons_config():
    x = torch.randn(5, 8, 2, dtype=torch.float64, requires_grad=True)

    def log_guide(x):
        holes = (-monte_carlo._RANGE * pair_distances(x).square()).exp().sum(1)
        return -monte_carlo._TRAP * x.square().sum((1, 2)) / 2 - monte_carlo._HOLE * holes

    (gradient,) = torch.autograd.grad(log_guide(x).sum(), x)
    potential = load_config(CONFIGS / "bosons.yaml").objective.potential.build_for((8, 2))
    energy = potential(x) - (cnf.laplacian(log_guide, x) + gradient.square().sum((1, 2))) / 2
    found = monte_carlo.guided(x.detach().numpy())
    for ours, expected in zip(found, (log_guide(x), gradient, energy), strict=True):
        assert ours == pytest.approx(expected.detach().numpy())


def test_dw4_has_the_log_z_that_sequential_monte_carlo_finds():
    assert np.log(monte_carlo.dw4(np.random.default_rng(0))[0]) == pytest.approx(32.889, abs=0.06)
