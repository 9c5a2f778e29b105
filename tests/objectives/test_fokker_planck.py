import math

import pytest
import torch
from torch import distributions as D

import cnf
from tests import oracle
from tests.flows import FIXED, TIGHT, Scaling, mlp, points, zero_field
from tests.oracle import assert_close, weight_difference


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def seeded():
    return torch.Generator().manual_seed(5)


def spreading(matrix, **options):
    """The flow of pure diffusion from a standard normal: its covariance is 1 + 2 D t."""
    rates, vectors = torch.linalg.eigh(matrix)
    return cnf.CNF(
        lambda t, z: (z @ vectors * rates / (1 + 2 * rates * t)) @ vectors.T, len(matrix), **options
    ).double()


MATRIX, SINGULAR = double([[1.0, 0.3], [0.3, 0.5]]), double([[1.0, 2.0], [2.0, 4.0]])
CONSTANT_DIFFUSIONS = {
    "number": (0.7, 0.7 * torch.eye(2).double()),
    "vector": ([0.7, 0.0], double([0.7, 0.0]).diag()),
    "matrix": (MATRIX, MATRIX),
    "singular matrix": (SINGULAR.tolist(), SINGULAR),
    "function with one value": (lambda t, x: MATRIX, MATRIX),
}
VARYING_DIFFUSIONS = {
    "scalar": (lambda t, x: 1 + (x[:, 0] * x[:, 1] + t[:, 0]).sin() / 2),
    "diagonal": (lambda t, x: (x * x.flip(1) + t).cos() ** 2),
    "matrix": (lambda t, x: (x.sin() + t)[:, :, None] * (x.sin() + t)[:, None] + MATRIX),
}
LOSSES = {
    "matching": {},
    "residual": {"matching_weight": 0, "residual_weight": 1},
    "random directions": {"matching_weight": 0, "residual_weight": 1, "directions": 2},
    "both, plain squares": {"residual_weight": 0.5, "robust": False, "grading": 2, "emphasis": 1},
    "stationary": {"stationary": True, "matching_weight": 0, "residual_weight": 1},
}


def swirl(t, x):
    return x.flip(-1).sin() - t * x**3


@pytest.mark.parametrize("name", CONSTANT_DIFFUSIONS)
def test_an_exact_solution_has_no_residual_and_no_loss(name):
    diffusion, matrix = CONSTANT_DIFFUSIONS[name]
    flow = spreading(matrix, solver=TIGHT)
    pde = cnf.FokkerPlanck(zero_field, diffusion, residual_weight=1, time_points=2)
    with torch.no_grad():
        for x, t in [(points(2, 2), double([0.2, 0.9])), (points(3, 2), 0.5), (points(2), None)]:
            assert_close(pde.residual(flow, x, t), torch.zeros(x.shape[:-1]), 1e-7)
        assert pde.loss(flow, 5) < 1e-14
        assert cnf.FokkerPlanck(swirl, diffusion).loss(flow, 5) > 0.01


def test_geometric_brownian_motion_is_a_flow_through_an_exponential():
    rate, noise = 0.3, 0.8

    def field(t, y):
        trend = rate - noise**2 / 2
        return trend + noise**2 / 2 * (y - trend * t) / (1 + noise**2 * t)

    flow = cnf.CNF(field, 1, transform=D.ExpTransform(), solver=TIGHT).double()
    pde = cnf.FokkerPlanck(
        lambda t, x: rate * x, lambda t, x: (noise * x) ** 2 / 2, residual_weight=1, time_points=2
    )
    with torch.no_grad():
        assert_close(pde.residual(flow, points(3, 1).exp(), 0.6), [0, 0, 0], 1e-7)
        assert pde.loss(flow, 5) < 1e-13


@pytest.mark.parametrize("name", VARYING_DIFFUSIONS)
def test_the_residual_is_the_equation_as_autograd_reads_it(name):
    flow, diffusion = cnf.CNF(mlp(2), 2, solver=FIXED), VARYING_DIFFUSIONS[name]
    x, t = points(2, 2).requires_grad_(), double([[0.3], [0.8]])

    def divergence(y):
        return oracle.jacobian(y, x).diagonal(0, 1, 2).sum(1)

    p, values = flow.log_prob(x, t=t).exp(), diffusion(t, x)
    matrices = values if values.ndim == 3 else values.reshape(2, -1).expand(2, 2).diag_embed()
    spread = torch.stack([divergence(row) for row in (matrices * p[:, None, None]).unbind(1)], 1)
    change = divergence(spread - swirl(t, x) * p[:, None]) / p
    rate = flow.derivatives(x, t=t).log_prob_dt
    assert_close(cnf.FokkerPlanck(swirl, diffusion).residual(flow, x, t), rate - change)
    assert_close(cnf.FokkerPlanck(swirl, diffusion, stationary=True).residual(flow, x, t), -change)


def test_a_stationary_density_may_carry_a_current():
    pde = cnf.FokkerPlanck(lambda t, x: x.flip(1) * double([3, -3]) - x, 1.0, stationary=True)
    flow = cnf.CNF(lambda t, z: z * (1 - 2 * t), 2, solver=TIGHT).double()
    with torch.no_grad():
        assert_close(pde.residual(flow, points(3, 2)), [0, 0, 0], 1e-7)
        assert pde.loss(flow, 5) < 1e-14


@pytest.mark.parametrize("dim", [2, 9])
def test_the_residual_loss_is_the_mean_square_at_the_flows_samples(dim):
    flow = cnf.CNF(mlp(dim, (4,)), dim, solver=cnf.Solver(rtol=1e-8, atol=1e-8))
    pde = cnf.FokkerPlanck(swirl, 0.4, stationary=True, robust=False)
    with torch.no_grad():
        expected = pde.residual(flow, flow.sample(4, generator=seeded())).square().mean()
        assert_close(pde.loss(flow, 4, generator=seeded()), expected, 1e-5)


@pytest.mark.parametrize("diffusion", [0.7, MATRIX, VARYING_DIFFUSIONS["diagonal"]])
def test_random_directions_give_an_unbiased_square(diffusion):
    base = D.MultivariateNormal(double([0, 0]), double([[1, 0.8], [0.8, 1]]))
    flow = cnf.CNF(zero_field, 2, base=base, solver=cnf.Solver("euler", steps=1))
    exact, random = (
        cnf.FokkerPlanck(zero_field, diffusion, stationary=True, robust=False, directions=k).losses(
            flow, 20_000, generator=seeded()
        )
        for k in (None, 1)
    )
    error = random - exact
    assert error.mean().abs() <= 4 * error.std() / len(error) ** 0.5 + 1e-12
    assert error.std() < 40


def test_fixed_steps_that_land_on_the_times_agree_with_an_adaptive_solve():
    flow = cnf.CNF([mlp(2), mlp(2)], 2, t1=0.6, solver=cnf.Solver("tsit5", steps=6))
    pde = cnf.FokkerPlanck(swirl, 0.3, residual_weight=1, time_points=3)
    with torch.no_grad():
        fixed = pde.losses(flow, 4, generator=seeded())
        flow.solver = TIGHT
        assert_close(fixed, pde.losses(flow, 4, generator=seeded()), 1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_that_of_the_loss(name):
    flow = cnf.CNF(mlp(2), 2, solver=FIXED)
    pde = cnf.FokkerPlanck(swirl, VARYING_DIFFUSIONS["matrix"], time_points=2, **LOSSES[name])
    assert_close(*weight_difference(lambda: pde.loss(flow, 3, generator=seeded()), flow), 1e-6)


@pytest.mark.parametrize("directions", [None, 1])
def test_the_stationary_gradient_moves_the_variance_as_the_equation_would(directions):
    flow = cnf.CNF(Scaling(0.1), 1, solver=cnf.Solver("tsit5", steps=2))
    pde = cnf.FokkerPlanck(lambda t, x: -x, 0.5, stationary=True, directions=directions)
    pde.loss(flow, 100_000).backward()
    variance = math.exp(0.2)  # It falls at the rate 2 variance - 2 D.
    assert flow.field.rate.grad.item() == pytest.approx((2 * variance - 1) / variance, abs=0.05)


def test_coefficients_see_the_event_shape():
    def drift(t, x):
        assert x.shape[1:] == (2, 3)
        return -x

    flow = cnf.CNF(zero_field, (2, 3), solver=FIXED)
    pde = cnf.FokkerPlanck(
        drift, lambda t, x: 1 + 0 * x.sum((1, 2)), residual_weight=1, time_points=2
    )
    assert_close(pde.residual(flow, points(4, 2, 3)), [0] * 4)
    assert pde.loss(flow, 4) < 1e-9


@pytest.mark.parametrize(
    ("drift", "diffusion", "options", "message"),
    [
        (swirl, -1.0, {}, "not negative"),
        (swirl, [[1, 2], [2, 1]], {}, "negative eigenvalue"),
        (swirl, [[1, 1], [0, 1]], {}, "symmetric"),
        (swirl, [1, 2, 3], {}, r"diffusion has shape \(3,\)"),
        (lambda t, x: x[:, 0], 1.0, {}, r"drift must return a tensor of shape \(32, 2\)"),
        (swirl, 1.0, {"directions": 2}, "set residual_weight"),
        (swirl, 1.0, {"matching_weight": 0, "residual_weight": 0}, "would be zero"),
    ],
)
def test_bad_input_is_named(drift, diffusion, options, message):
    with pytest.raises(ValueError, match=message):
        cnf.FokkerPlanck(drift, diffusion, **options).loss(cnf.CNF(mlp(2), 2, solver=FIXED), 4)


@pytest.mark.parametrize(("emphasis", "expected"), [(0, 1 / 3), (1, 1 / 2)])
@pytest.mark.parametrize("grading", [1, 2.5])
def test_grading_moves_the_times_but_only_emphasis_changes_the_integral(
    grading, emphasis, expected
):
    options = {"robust": False, "time_points": 100, "grading": grading, "emphasis": emphasis}
    pde = cnf.FokkerPlanck(lambda t, x: t + 0 * x, 0.0, **options)
    flow = cnf.CNF([zero_field] * 2, 1, solver=cnf.Solver("euler", steps=1))
    assert pde.loss(flow, 1).item() == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("dim", [2, 9])  # Hessians are carried along in the first only.
def test_a_loss_with_both_terms_evaluates_the_drift_once(dim):
    calls = []
    pde = cnf.FokkerPlanck(lambda t, x: calls.append(t) or -x, 0.5, residual_weight=1)
    pde.loss(cnf.CNF(cnf.MLP(dim, (4,)), dim, solver=cnf.Solver("euler", steps=1)), 3)
    assert len(calls) == 1
