"""The error bound against errors that are known in closed form."""

import math

import pytest
import torch
from torch import distributions, nn

import cnf


def seeded():
    return torch.Generator().manual_seed(0)


class Shift(nn.Module):
    """A velocity that depends on time alone."""

    def __init__(self, velocity):
        super().__init__()
        self.velocity = velocity

    def forward(self, t, z):
        return self.velocity(t) + 0 * z


def normal_errors(shift):
    """Return the KL and the total variation between unit normals so far apart."""
    return shift**2 / 2, math.erf(shift / 2 / math.sqrt(2))


def assert_bounds(bound, errors, looseness):
    kl, variation = errors
    assert kl - 3 * bound.kl_standard_error <= bound.kl <= looseness**2 * kl
    least = variation - 3 * bound.total_variation_standard_error
    assert least <= bound.total_variation <= looseness * variation


RELAXING = cnf.FokkerPlanck(lambda t, x: -x, 1.0)  # It leaves a standard normal as it is.


@pytest.mark.parametrize("speed", [1e-5, 0.1, 1.0])
def test_a_drifting_normal_is_bounded_closely(speed):
    flow = cnf.CNF([Shift(lambda t: speed)] * 3, 1, knots=[0.1, 0.3]).double()
    assert_bounds(RELAXING.error_bound(flow, generator=seeded()), normal_errors(speed), 1.6)


def test_an_error_that_is_gone_by_the_end_still_counts():
    flow = cnf.CNF(Shift(lambda t: 0.2 * math.pi * (math.pi * t).cos()), 1)
    assert_bounds(RELAXING.error_bound(flow, generator=seeded()), normal_errors(0.2), 1.6)


@pytest.mark.parametrize("kick", [0.3, 1.0])
def test_a_brief_pulse_that_the_flow_missed_counts_in_full(kick):
    pde = cnf.FokkerPlanck(lambda t, x: kick / 0.001 * ((t > 0.503) & (t < 0.504)) - x, 1.0)
    bound = pde.error_bound(cnf.CNF(Shift(lambda t: 0.0), 1), generator=seeded())
    assert_bounds(bound, normal_errors(kick), 1.3)


class Ripple(nn.Module):
    """A velocity that moves only the rare points near three standard deviations."""

    def forward(self, t, z):
        return 0.2 * (-4 * (z - 3).square()).exp()


def test_an_error_in_the_tail_is_seen_by_too_few_paths_to_reach_it_by_chance():
    flow = cnf.CNF(Ripple(), 1, t1=0.1, solver=cnf.Solver("rk4", steps=2)).double()
    x = torch.linspace(-8, 8, 1601, dtype=torch.float64)[:, None]
    log_p = distributions.Normal(0.0, 1.0).log_prob(x[:, 0])
    log_ratio = flow.log_prob(x).detach() - log_p
    kl = float((log_p.exp() * (log_ratio.expm1() - log_ratio)).sum() / 100)
    generator = seeded()
    for _ in range(8):
        bound = RELAXING.error_bound(flow, 128, generator=generator)
        assert kl - 2 * bound.kl_standard_error <= bound.kl <= 4 * kl


def test_a_flow_that_is_wrong_everywhere_has_no_bound_on_its_kl():
    bound = RELAXING.error_bound(cnf.CNF(Shift(lambda t: 20.0), 1), 32, generator=seeded())
    assert bound.kl == math.inf
    assert bound.total_variation == pytest.approx(1)


def test_an_exact_flow_has_no_error():
    bound = RELAXING.error_bound(cnf.CNF(Shift(lambda t: 0.0), 3), 32, generator=seeded())
    assert bound.kl < 1e-10
    assert bound.total_variation < 1e-5


def test_a_singular_diffusion():
    pde = cnf.FokkerPlanck(lambda t, x: torch.stack([x[:, 1], -x[:, 0] - x[:, 1]], 1), [0.0, 1.0])
    flow = cnf.CNF(Shift(lambda t: 0.1), 2)
    assert_bounds(pde.error_bound(flow, generator=seeded()), normal_errors(0.1 * 2**0.5), 1.6)


def test_a_bounded_coordinate_with_a_diffusion_that_depends_on_it():
    """The logarithm of x relaxes as above."""
    pde = cnf.FokkerPlanck(lambda t, x: x * (1 - x.log()), lambda t, x: x.square())
    flow = cnf.CNF(Shift(lambda t: 0.1), 1, transform=cnf.ColumnTransform(1, lower=[0.0]))
    assert_bounds(pde.error_bound(flow, generator=seeded()), normal_errors(0.1), 1.6)


def test_a_mixture_that_stands_still_while_it_should_spread():
    def mixture(scale):
        parts = distributions.Normal(torch.tensor([-1.5, 1.5]), scale)
        return distributions.MixtureSameFamily(distributions.Categorical(torch.ones(2)), parts)

    grid = torch.linspace(-8, 8, 1601)
    true, still = mixture(1.2**0.5).log_prob(grid), mixture(1.0).log_prob(grid)
    kl, gap = (true.exp() * (true - still)).sum(), (true.exp() - still.exp()).abs().sum()
    flow = cnf.CNF(Shift(lambda t: 0.0), 1, base=mixture(1.0))
    bound = cnf.FokkerPlanck(lambda t, x: 0 * x, 0.1).error_bound(flow, generator=seeded())
    assert_bounds(bound, (kl / 100, gap / 200), 1.6)


def test_a_stationary_density_is_judged_over_the_span_of_its_mixing():
    pde = cnf.FokkerPlanck(lambda t, x: -x / 100, 0.01, stationary=True)
    bound = pde.error_bound(cnf.CNF(Shift(lambda t: 0.05), 1), generator=seeded())
    assert 100 < bound.span < 1000
    assert_bounds(bound, normal_errors(0.05), 3)


def test_there_is_no_bound_where_paths_leave_the_support():
    flow = cnf.CNF(Shift(lambda t: 0.0), 1, base=distributions.Uniform(0.0, 1.0))
    bound = cnf.FokkerPlanck(lambda t, x: 0 * x, 0.1).error_bound(flow, 64, generator=seeded())
    assert (bound.kl, bound.total_variation) == (math.inf, 1.0)
    assert "support" in bound.problem


def test_there_is_no_bound_where_a_jump_hides_the_residual():
    """The residual is 1 at every point but the kink, which makes up for that."""
    flow = cnf.CNF(Shift(lambda t: 0.0), 1, base=distributions.Laplace(0.0, 1.0))
    pde = cnf.FokkerPlanck(lambda t, x: -2 * x.sign(), 1.0)
    bound = pde.error_bound(flow, 64, generator=seeded())
    assert (bound.kl, bound.total_variation) == (math.inf, 1.0)
    assert "jump" in bound.problem


def test_there_is_no_bound_if_a_solve_fails():
    flow = cnf.CNF(lambda t, z: 5 * z**3, 1)
    bound = RELAXING.error_bound(flow, 16, generator=seeded())
    assert (bound.kl, bound.total_variation) == (math.inf, 1.0)


def test_a_residual_that_vanishes_at_every_blocks_middle_is_not_missed():
    """In each block the mean swings out by 0.05 and back."""
    blocks = [Shift(lambda t, k=k: -0.05 * 4 * 32 * (2 * (32 * t - k) - 1)) for k in range(32)]
    flow = cnf.CNF(blocks, 1, solver=cnf.Solver("rk4", steps=1))
    assert_bounds(RELAXING.error_bound(flow, 128, generator=seeded()), normal_errors(0.05), 8)


@pytest.mark.parametrize(
    "diffusion",
    [[0.5, 2.0], [[1.0, 0.6], [0.6, 1.0]], lambda t, x: torch.eye(2).expand(len(x), 2, 2) / 2],
    ids=["diagonal", "matrix", "function"],
)
def test_a_swing_too_quick_for_the_residual_is_bounded_by_the_velocity(diffusion):
    """Over a long span, the residual's samples are all noise. The miss is a' cos(wt) + D a sin."""
    eye = torch.eye(2)
    matrix = eye / 2 if callable(diffusion) else torch.tensor(diffusion)
    matrix = matrix if matrix.ndim == 2 else matrix.diag()
    pde = cnf.FokkerPlanck(lambda t, x: -x @ matrix, diffusion)
    flow = cnf.CNF(Shift(lambda t: 0.02 * (2 * t).cos()), 2, t1=100 * math.pi)
    bound = pde.error_bound(flow, 64, generator=seeded())
    rate = float(0.02**2 * torch.linalg.inv(matrix).sum() + 0.01**2 * matrix.sum()) / 2 / 4
    assert normal_errors(0.01 * 2**0.5)[0] < bound.kl < 1.05 * rate * flow.t1
    if not callable(diffusion):
        assert bound.kl == pytest.approx(rate * flow.t1, rel=0.05)


def test_a_jump_of_the_drift_leaves_a_bound_if_the_flow_is_smooth():
    field = cnf.MLP(1, (4,))
    for weight in field.parameters():
        weight.data.zero_()
    pde = cnf.FokkerPlanck(lambda t, x: -x - x.sign(), 1.0)
    bound = pde.error_bound(cnf.CNF(field, 1), 256, generator=seeded())
    assert bound.kl == pytest.approx(1 / 4)  # The velocity misses by 1 everywhere.
    ends = pde.simulate(torch.randn(4000, 1, generator=seeded()), [1.0], generator=seeded())
    gain = (ends.abs() < 0.7).float().mean() - math.erf(0.7 / math.sqrt(2))
    assert 0.15 < gain < bound.total_variation < 0.36
