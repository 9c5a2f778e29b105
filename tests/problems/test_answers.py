"""The built-in problems' answers, each against an independent computation."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import eigh_tridiagonal

import cnf
from cnf.problems.catalog import DoubleWell, GaussianMixture, Harmonic, OrnsteinUhlenbeck, Quartic
from cnf.problems.densities import Gaussian, diffuse_on_grid, kl_divergence
from tests.flows import TIGHT, Scaling, points

DIFFUSION = torch.tensor([0.25, 0.4], dtype=torch.float64).diag()
DRIFTS = [OrnsteinUhlenbeck([[0.5, 1], [-1, 2]], [1, -1]), DoubleWell()]


def generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("drift", DRIFTS)
def test_a_solution_has_the_moments_of_simulated_paths(drift):
    x, steps = points(20_000, 2), 400
    for _ in range(steps):
        x = x + drift(None, x) / steps + torch.randn_like(x) @ (2 * DIFFUSION / steps).sqrt()
    exact = drift.solution(DIFFUSION, 1.0).sample(200_000, generator())
    torch.testing.assert_close(exact.mean(0), x.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(exact.T.cov(), x.T.cov(), atol=0.02, rtol=0)


@pytest.mark.parametrize("drift", DRIFTS)
def test_a_solution_settles_at_its_equilibrium(drift):
    late, settled = (drift.solution(DIFFUSION, t) for t in (40.0, None))
    x = settled.sample(100, generator())
    torch.testing.assert_close(late.log_prob(x), settled.log_prob(x), atol=1e-5, rtol=0)


def test_the_grid_solves_a_linear_drift_to_its_closed_form():
    found = diffuse_on_grid(lambda x: x**2 / 2, 0.25, 2.0, np.linspace(-7, 7, 4001))
    x, variance = torch.linspace(-2, 2, 9).double(), 0.25 + 0.75 * math.exp(-4)
    expected = torch.distributions.Normal(0, variance**0.5).log_prob(x)
    torch.testing.assert_close(found.log_prob(x[:, None]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("potential", [Quartic(), Quartic(3.0), Harmonic(2.0)])
@pytest.mark.parametrize("mass", [1.0, 2.5])
def test_a_ground_energy_is_the_lowest_eigenvalue_on_a_grid(potential, mass):
    def lowest(count):
        x, spacing = np.linspace(-7, 7, count, retstep=True)
        hop, energies = 1 / (2 * mass * spacing**2), potential(torch.tensor(x)[:, None]).numpy()
        beside = np.full(count - 1, -hop)
        return eigh_tridiagonal(energies + 2 * hop, beside, True, "i", (0, 0))[0]

    extrapolated = (4 * lowest(4001) - lowest(2001)) / 3
    assert potential.ground_energy(torch.tensor([mass]).double()) == pytest.approx(
        extrapolated, abs=1e-8
    )


def test_a_mixtures_log_z_is_its_integral():
    target, side = (
        GaussianMixture([[2, 0], [-1, 1]], 0.5, [1, 3]),
        torch.arange(-6, 6, 0.1).double(),
    )
    integral = target(torch.cartesian_prod(side, side)).exp().sum() * 0.01
    assert target.log_z == pytest.approx(math.log(integral), abs=1e-6)


@pytest.mark.parametrize("rate", [0.003, -0.3, 1.5])
def test_the_kl_estimate_matches_that_of_two_normals(rate):
    known = Gaussian(torch.zeros(2).double(), torch.eye(2).double())
    found = kl_divergence(known, cnf.CNF(Scaling(rate), 2, solver=TIGHT), 8000, generator())
    exact = math.exp(-2 * rate) - 1 + 2 * rate
    assert abs(found.mean - exact) < 4 * found.standard_error < 0.15 * exact
