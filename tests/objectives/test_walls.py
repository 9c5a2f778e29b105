"""Fokker-Planck equations with periodic coordinates and reflecting walls, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions

import cnf
from benchmarks.fokker_planck import boxes
from cnf.fields.box import Bounds
from cnf.objectives.collocation import stationary_residual
from cnf.training.smoothing import SmoothLogDensity, hidden_slopes
from tests.flows import zero_field

UNIT = cnf.Box(0, 1)
CIRCLE = cnf.Box(0, 2 * math.pi, periodic=True)
FALLING = cnf.FokkerPlanck(lambda t, x: -torch.ones_like(x), 0.25)  # At rest, p goes as exp(-4 x).


def seeded():
    return torch.Generator().manual_seed(0)


def test_the_mesh_has_the_closed_forms():
    mesh = boxes.Mesh([boxes.walled(0, 1, 24), boxes.periodic(0, 2 * math.pi, 21)])
    height, angle = mesh.points.T
    found = mesh.at_rest(
        mesh.operator(np.stack([-1 + 0 * height, -np.sin(angle)], 1), np.array(0.5))
    )
    expected = stats.truncexpon(2, scale=0.5).pdf(height.clip(1e-15, 1 - 1e-15)) * stats.vonmises(
        2
    ).pdf(angle)
    assert found == pytest.approx(expected, rel=1e-5)


def test_paths_are_reflected_as_the_mesh_has_it():
    mesh = boxes.Mesh([boxes.walled(0, 1, 64)])
    start = stats.norm(0.4, 0.05).pdf(mesh.points[:, 0])
    x = 0.4 + 0.05 * torch.randn(40_000, 1, generator=seeded())
    for t, cloud in zip(
        (0.2, 2.0), FALLING.simulate(x, [0.2, 2.0], space=UNIT, generator=seeded()), strict=True
    ):
        masses = mesh.weights * mesh.evolved(
            mesh.operator(np.array(-1.0), np.array(0.25)), start, t
        )
        assert 0 <= cloud.min() <= cloud.max() <= 1
        for rate in (1, 30):  # The second sees only what is next to the wall.
            seen = (-rate * cloud).exp()
            assert seen.mean() == pytest.approx(
                masses @ np.exp(-rate * mesh.points[:, 0]), abs=4 * seen.std().item() / 200
            )


def test_paths_wrap_round_and_the_drift_sees_only_the_range():
    def drift(t, x):
        assert 0 <= x.min() <= x.max() <= 2 * math.pi + 1e-6
        return -x.sin()

    x = torch.full((20_000, 1), 9.0)
    (cloud,) = cnf.FokkerPlanck(drift, 0.5).simulate(x, [15.0], space=CIRCLE, generator=seeded())
    assert cloud.cos().mean() == pytest.approx(special.i1(2) / special.i0(2), abs=0.012)


def test_no_flux_crosses_a_wall_if_the_noise_is_correlated():
    # Only pushing back along D times the normal leaves the uniform density at rest.
    pde = cnf.FokkerPlanck(lambda t, x: 0 * x, [[1.0, 0.8], [0.8, 1.0]])
    x = torch.rand(20_000, 2, generator=seeded())
    (cloud,) = pde.simulate(x, [0.3], space=cnf.Box([0, 0], 1), generator=seeded())
    assert abs(torch.corrcoef(cloud.T)[0, 1]) < 0.03


def test_paths_that_start_beyond_a_wall_are_refused():
    with pytest.raises(ValueError, match="beyond a wall"):
        FALLING.simulate(torch.tensor([[1.5]]), [1.0], space=UNIT)


class Slope(distributions.Distribution):
    """The density on [0, 1] that goes as exp(-rate x)."""

    support = distributions.constraints.unit_interval

    def __init__(self, rate):
        self.rate = torch.tensor(rate, dtype=torch.float64)
        super().__init__(validate_args=False)

    def log_prob(self, x):
        return -self.rate * x + (self.rate / -(-self.rate).expm1()).log()

    def sample(self, shape):
        return -(torch.rand(shape, dtype=torch.float64) * (-self.rate).expm1()).log1p() / self.rate


@pytest.mark.parametrize(
    ("rate", "stationary"), [(4.0, False), (3.5, False), (1e-6, False), (3.5, True)]
)
def test_the_bound_sees_a_wall_that_leaks(rate, stationary):
    """The uniform density has no residual inside, and is far from the solution."""
    pde = cnf.FokkerPlanck(FALLING.drift, 0.25, stationary=stationary)
    flow = cnf.CNF(zero_field, 1, base=Slope(rate), space=UNIT, t1=2.0, solver=cnf.Solver(steps=1))
    x = torch.linspace(0, 1, 2001, dtype=torch.float64)
    variation = (Slope(rate).log_prob(x).exp() - Slope(4.0).log_prob(x).exp()).abs().mean() / 2
    bound = pde.error_bound(flow, 256, generator=seeded())
    assert variation - 1e-9 <= bound.total_variation + 2 * bound.total_variation_standard_error
    assert bound.total_variation <= 8 * variation + 0.02


def test_a_point_on_a_wall_has_the_flux_as_its_stationary_residual():
    pde = cnf.FokkerPlanck(lambda t, x: -x, [[1.0, 0.5], [0.5, 2.0]], stationary=True)
    x, normals = torch.tensor([[1.0, 2.0]] * 2).double(), torch.tensor([[0, 0], [0, 1]]).double()
    found = stationary_residual(pde, 1.0, x, lambda u: 3 * u[:, 0] - u[:, 1], normals)
    # With s = (3, -1), these are div b + b . s - s' D s, and the second entry of b - D s.
    assert found.tolist() == pytest.approx([-2 - 1 - 8, -2 + 0.5])


def test_the_stationary_loss_moves_a_density_to_where_the_walls_hold_it():
    pde = cnf.FokkerPlanck(FALLING.drift, 0.25, stationary=True)
    field = cnf.MLP(1, (), space=UNIT, time="none")
    torch.nn.init.zeros_(field.layers[0].weight), torch.nn.init.zeros_(field.layers[0].bias)
    pde.loss(cnf.CNF(field, 1, solver=cnf.Solver(steps=2)), 2000, generator=seeded()).backward()
    # By the equation, the mean falls at the rate 1. A bias b makes log p = 2 b (2 x - 1).
    assert field.layers[0].bias.grad == pytest.approx(4, rel=0.25)


@pytest.mark.parametrize("box", [cnf.Box(-3, 3), cnf.Box(-math.pi, math.pi, periodic=True)])
def test_smoothing_keeps_what_is_smooth_and_ignores_a_pile_of_noise(box):
    z = 6 * torch.rand(3000, 1, dtype=torch.float64) - 3
    z[:1000] = 0.5 + 1e-6 * z[:1000]
    values = 3 * (2 * z[:, 0]).sin() + (torch.arange(3000) < 1000) * 0.01 * torch.randn(3000)
    found, score = SmoothLogDensity(z, values, torch.ones(3000).double(), Bounds(box, z), 0.15)(z)
    torch.testing.assert_close(found, 3 * (2 * z[:, 0]).sin(), rtol=0, atol=2e-3)
    torch.testing.assert_close(score, 6 * (2 * z).cos(), rtol=0, atol=3e-2)


@pytest.mark.parametrize("jump", [0.0, 0.5])
def test_hidden_slopes_add_up_to_a_jump_across_the_seam_and_vanish_without_one(jump):
    y = torch.rand(4000, 2) * torch.tensor([4.0, 1.0])
    log_prob, score = (
        -(y[:, 1] ** 2) - jump * y[:, 0] / 4,
        torch.stack([0 * y[:, 0] - jump / 4, -2 * y[:, 1]], 1),
    )
    slopes = hidden_slopes(
        y, log_prob, score, torch.tensor([4.0, 0]), 0.35, torch.empty(4000).exponential_()
    )
    assert 4 * slopes[:, 0].mean() == pytest.approx(jump, rel=0.15, abs=1e-6)
    assert slopes[(y[:, 0] - 2).abs() < 1.6].abs().max() < 1e-6
