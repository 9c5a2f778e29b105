"""The Fokker-Planck benchmark's truths and its judge, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import cnf
from benchmarks.fokker_planck import grids, problems, truths
from benchmarks.fokker_planck.__main__ import against_bound
from cnf.config.loading import load_config
from cnf.problems.densities import Estimate, Gaussian


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(truths, "user_cache_path", lambda name: tmp_path)


def config(drift, diffusion, **model):
    objective = {"kind": "fokker_planck", "drift": drift, "diffusion": diffusion}
    return load_config({"model": model, "objective": objective})


def assert_is(truth, log_density):
    """Both the total variation and the KL are far below any target."""
    gap = truth.log_density.numpy() - log_density(truth.points.numpy())
    assert truth.masses.numpy() @ np.abs(gap) < 1e-6


def test_a_driven_oscillator_with_noise_in_its_speed_alone():
    matrix, noise = np.array([[0, 1], [-1, -0.5]]), np.diag([0, 0.8])

    def moments(t, state):
        mean, covariance = state[:2], state[2:].reshape(2, 2)
        spread = matrix @ covariance + covariance @ matrix.T + noise
        return [*(matrix @ mean + [0, math.sin(3 * t)]), *spread.ravel()]

    def drift(t, x):
        return x @ torch.from_numpy(matrix).T + x.new_tensor([0, 1]) * (3 * t).sin()

    base = {"kind": "gaussian", "mean": [1, 0], "scale": [0.5, 0.7]}
    solve = truths.on_grid((-6, 6, 64), (-6, 6, 56))
    found = solve(config(drift, [0, 0.4], dim=2, base=base), [0.5, 1.5])
    options = {"t_eval": [0.5, 1.5], "rtol": 1e-11, "atol": 1e-11}
    exact = integrate.solve_ivp(moments, (0, 1.5), [1, 0, 0.25, 0, 0, 0.49], **options).y.T
    for truth, state in zip(found, exact, strict=True):
        assert_is(truth, stats.multivariate_normal(state[:2], state[2:].reshape(2, 2)).logpdf)


def test_geometric_brownian_motion_on_a_logarithmic_axis():
    model = {"dim": 1, "transform": {"positive": "x1"}, "base": {"kind": "gaussian", "scale": 0.3}}
    equation = config(lambda t, x: 0.5 * x, lambda t, x: 0.1 * x[:, 0] ** 2, **model)
    (truth,) = truths.on_grid((-5, 7, 96))(equation, [2])
    assert_is(truth, lambda x: stats.lognorm(0.7, scale=math.exp(0.8)).logpdf(x[:, 0]))


@pytest.mark.parametrize("stationary", [False, True])
def test_the_positive_problem_settles_on_its_gamma_density(stationary):
    equation = load_config(problems.CONFIGS / "positive.yaml", [f"objective.{stationary=}"])
    (truth,) = truths.on_grid((-11, 3.5, 300))(equation, [30])
    assert_is(truth, lambda x: stats.gamma(1 / 0.32, scale=0.32).logpdf(x[:, 0]))


def test_duffings_stationary_density_stays_as_it_is():
    (truth,) = problems.truths("duffing_stationary").values()
    drift = load_config(problems.CONFIGS / "duffing_stationary.yaml").objective.drift.build(2)
    grid = grids.Grid([(-7, 7, 96), (-7.5, 7.5, 48)])
    start = np.exp(problems._duffing_at_rest(grid.points))
    start /= start.sum() * grid.volume

    def coefficients(t, x):
        return drift(t, torch.from_numpy(x)).numpy(), np.array([0, 0.4])

    assert np.abs(grids.evolve(grid, coefficients, start, [0.5]) - start).sum() * grid.volume < 1e-6
    assert (truth.masses @ truth.points[:, 1] ** 2).item() == pytest.approx(1)


@pytest.mark.parametrize("axis", [(-3, 3, 64), (-8, 8, 24)], ids=["small", "coarse"])
def test_a_grid_that_cannot_hold_the_density_is_refused(axis):
    with pytest.raises(ValueError, match="widen the box"):
        truths.on_grid(axis)(config(lambda t, x: -x, 0.01, dim=1), [2])


def test_a_rotated_product_of_linear_drifts_is_a_gaussian():
    rotation = torch.tensor([[0.6, 0.8], [-0.8, 0.6]], dtype=torch.float64)
    solve = truths.rotated_product(rotation, lambda y: 1 - y, (-7, 7, 128))
    (truth,) = solve(config(lambda t, x: x, 0.25, dim=2), [1])
    mean, variance = (1 - math.exp(-1)) * rotation.sum(0), 0.25 + 0.75 * math.exp(-2)
    x = truth.sample(20_000, torch.Generator().manual_seed(0))
    exact = Gaussian(mean, variance * torch.eye(2, dtype=torch.float64))
    torch.testing.assert_close(truth.log_prob(x), exact.log_prob(x), rtol=0, atol=1e-4)
    torch.testing.assert_close(x.mean(0), mean, rtol=0, atol=0.015)


@pytest.mark.parametrize("sampled", [False, True])
def test_errors_between_two_gaussians(sampled):
    def normal(r):
        return -(r**2) / 2

    solution = truths.radial(normal, 9)
    if not sampled:
        solution = truths.closed_form(lambda x: normal(np.hypot(*x.T)), *[(-8, 8, 200)] * 2)
    (truth,) = solution(config(lambda t, x: x, 1, dim=2), [1])
    shift = torch.nn.Linear(2, 2)
    shift.load_state_dict({"weight": torch.zeros(2, 2), "bias": torch.tensor([0.4, 0])})
    found = truths.errors(truth, cnf.CNF(torch.nn.Sequential(shift), 2), 0.5)
    variation = 2 * stats.norm.cdf(0.1) - 1
    for estimate, exact in zip(found, (0.02, variation, 2 * variation), strict=True):
        assert estimate.mean == pytest.approx(exact, rel=1e-3, abs=3 * estimate.standard_error)
        assert estimate.standard_error < 0.03 * exact


def test_a_bound_holds_within_its_standard_errors_only():
    solution = {"kl_bound": 0.9, "kl_bound_standard_error": 0.06}
    assert against_bound(solution, "kl", Estimate(1.0, 0.0))[1]
    assert not against_bound(solution, "kl", Estimate(1.1, 0.0))[1]
    assert not against_bound({}, "kl", Estimate(0.0, 0.0))[1]
