"""Simulated paths against closed forms, and the test of their mixing."""

import math

import pytest
import torch

import cnf
from cnf.objectives.equilibrium import equilibrate
from cnf.objectives.sde import Paths


def seeded():
    return torch.Generator().manual_seed(0)


def assert_moments(x, mean, covariance):
    """Hold a cloud's first two moments to about four standard errors."""
    mean, covariance = torch.tensor(mean).double(), torch.tensor(covariance).double()
    scale, x = covariance.diagonal().sqrt(), x.double()
    assert ((x.mean(0) - mean) / scale).abs().max() < 4 / math.sqrt(len(x))
    miss = (torch.atleast_2d(x.T.cov()) - covariance) / scale / scale[:, None]
    assert miss.abs().max() < 8 / math.sqrt(len(x))


def test_coordinates_of_unlike_scales_relax_at_times_in_any_order():
    pde = cnf.FokkerPlanck(lambda t, x: -x, [1e6, 1e-6])
    x = torch.tensor([2e3, 2e-3]).expand(20_000, 2)
    paths = pde.simulate(x, [1.0, 0.0, 0.25], generator=seeded())
    assert torch.equal(paths[1], x)
    for cloud, t in ((paths[0], 1.0), (paths[2], 0.25)):
        mean, variance = 2 * math.exp(-t), -math.expm1(-2 * t)
        assert_moments(cloud, [1e3 * mean, 1e-3 * mean], [[1e6 * variance, 0], [0, variance / 1e6]])


def test_a_diffusion_that_vanishes_at_zero_keeps_paths_positive():
    pde = cnf.FokkerPlanck(lambda t, x: 1 - x, lambda t, x: 0.32 * x)
    (x,) = pde.simulate(torch.full((20_000, 1), 0.01), [2.0], generator=seeded())
    decay = math.exp(-2)
    assert x.min() > 0
    assert_moments(
        x, [1 - 0.99 * decay], [[0.0064 * decay * (1 - decay) + 0.32 * (1 - decay) ** 2]]
    )


@pytest.mark.parametrize("function", [False, True])
def test_a_singular_matrix_and_a_drift_in_time(function):
    matrix = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    diffusion = (lambda t, x: 2 * t[..., None] * matrix) if function else matrix
    pde = cnf.FokkerPlanck(lambda t, x: (5 * t).cos().expand_as(x), diffusion)
    (x,) = pde.simulate(torch.zeros(10_000, 2), [1.0], generator=seeded())
    assert_moments(x, [math.sin(5) / 5] * 2, (2 * matrix).tolist())
    assert (x[:, 1] - 2 * x[:, 0] + math.sin(5) / 5).abs().max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "force",
    [
        lambda t: 50.0 * ((t > 5.03) & (t < 5.05)),
        lambda t: 0.2 * (t > 5),
        lambda t: 1.0 * ((2 * t + 0.3) % 1 < 0.1),
        lambda t: (-(((t - 5.03) / 0.003) ** 2)).exp() / (0.003 * math.sqrt(math.pi)),
    ],
    ids=["pulse", "switch", "doses", "smooth pulse"],
)
def test_a_sudden_force_gives_its_whole_impulse(force, dtype):
    pde = cnf.FokkerPlanck(lambda t, x: force(t).to(x), 1e-4)
    (x,) = pde.simulate(torch.zeros(200, 1, dtype=dtype), [10.0], generator=seeded())
    assert_moments(x, [1.0], [[2e-3]])


def test_a_burst_of_noise_gives_its_whole_variance():
    pde = cnf.FokkerPlanck(lambda t, x: 0 * x, lambda t, x: 0.01 + 20 * ((t - 5.04).abs() < 0.01))
    (x,) = pde.simulate(torch.zeros(4000, 1), [10.0], generator=seeded())
    assert_moments(x, [0.0], [[1.0]])


def test_a_cubic_drift_brings_paths_in_from_far_tails():
    x = 1e3 * torch.randn(3000, 1, generator=seeded())
    (x,) = cnf.FokkerPlanck(lambda t, x: -(x**3), 1.0).simulate(x, [4.0], generator=seeded())
    assert_moments(x, [0.0], [[2 * math.gamma(0.75) / math.gamma(0.25)]])


def test_one_path_without_noise_keeps_its_phase():
    pde = cnf.FokkerPlanck(lambda t, x: torch.stack([1e6 * x[:, 1], -x[:, 0] / 1e6], 1), 0.0)
    (x,) = pde.simulate(torch.tensor([[1e6, 0.0]]), [20.0])
    assert x[0, 0] / 1e6 == pytest.approx(math.cos(20), abs=5e-3)


@pytest.mark.parametrize(
    ("drift", "diffusion", "cause"),
    [
        (lambda t, x: x**3, 1.0, "runs off to infinity"),
        (lambda t, x: -x.sqrt(), 1.0, "NaN or infinite"),
        (lambda t, x: -x, lambda t, x: -x, "diffusion is negative at t = 0,"),
        (lambda t, x: -x, lambda t, x: (2 - t).expand_as(x), "diffusion is negative at t = 2"),
    ],
)
def test_paths_that_fail_name_the_cause(drift, diffusion, cause):
    with pytest.raises(cnf.InputError, match=cause):
        cnf.FokkerPlanck(drift, diffusion).simulate(torch.ones(20, 1), [5.0], generator=seeded())


def test_paths_may_end_where_the_diffusion_vanishes():
    pde = cnf.FokkerPlanck(lambda t, x: -x, lambda t, x: x)
    (x,) = pde.simulate(torch.ones(4000, 1), [2.0], generator=seeded())
    # Feller's branching diffusion has died out by t with probability exp(-1 / (exp(t) - 1)).
    assert float((x < 0.02).float().mean()) == pytest.approx(math.exp(-1 / math.expm1(2)), abs=0.03)


@pytest.mark.parametrize(("x", "times"), [(torch.ones(3), [1]), (torch.ones(3, 1), [-1])])
def test_bad_points_and_times_are_refused(x, times):
    with pytest.raises(ValueError, match="must be"):
        cnf.FokkerPlanck(lambda t, x: -x, 1.0).simulate(x, times)


@pytest.mark.parametrize("rate", [1e-4, 1e4])
def test_particles_mix_on_any_time_scale(rate):
    pde = cnf.FokkerPlanck(lambda t, x: rate * (3 - x), rate)
    found = equilibrate(pde, torch.zeros(5000, 1), 1.0, seeded(), watched=100)
    assert found.mixed
    assert 1 < found.span * rate < 10
    assert_moments(found.particles, [3.0], [[1.0]])


def test_walls_reflect_particles():
    pde, walls = cnf.FokkerPlanck(lambda t, x: -x, 1.0), (torch.zeros(1), torch.tensor([math.inf]))
    found = equilibrate(pde, torch.ones(5000, 1), 1.0, seeded(), bounds=walls, watched=100)
    assert found.particles.min() > 0
    assert_moments(found.particles, [math.sqrt(2 / math.pi)], [[1 - 2 / math.pi]])


def test_a_few_crossings_of_a_high_barrier_show_that_particles_have_not_mixed():
    pde = cnf.FokkerPlanck(lambda t, x: x - x**3 + 0.05, 0.02)
    found = equilibrate(pde, -torch.ones(5000, 1), 1.0, seeded())
    assert 0 < (found.particles > 0).float().mean() < 0.01
    assert not found.mixed
    assert "modes" in found.problem


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_a_process_without_a_stationary_density_does_not_mix(rate):
    pde = cnf.FokkerPlanck(lambda t, x: rate * x, 1.0)
    found = equilibrate(pde, torch.zeros(1000, 2), 1.0, seeded())
    assert not found.mixed
    assert "spreading" in found.problem or "infinity" in found.problem


@pytest.mark.parametrize("rest", [0.0, 1.0])
def test_a_coordinate_that_no_noise_reaches_is_named(rest):
    pde = cnf.FokkerPlanck(lambda t, x: rest - x, [0.4, 0.0])
    start = torch.randn(1000, 2, generator=seeded())
    with pytest.raises(cnf.InputError, match="collapse to one value in coordinate 1"):
        equilibrate(pde, start, 1.0, seeded())


def test_a_drift_that_mixes_points_does_not_stall_paths_that_arrive_at_their_own_times():
    pde = cnf.FokkerPlanck(lambda t, x: x.mean(0) - x, 1.0)
    paths = Paths(pde, torch.randn(200, 1), None, resolution=0.15, most_steps=500)
    times = (torch.arange(8)[:, None] + torch.rand(8, 200)).double() / 8
    assert paths.follow(times).isfinite().all()
