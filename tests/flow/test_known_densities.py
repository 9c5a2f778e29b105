"""Flows whose densities have closed forms, in the cases where libraries go silently wrong."""

import math

import pytest
import torch
from torch import nn

import cnf
import solvers
from tests.flows import FIXED, TIGHT, Scaling, mlp, points
from tests.oracle import assert_close, weight_difference

ADJOINTS = ["direct", "checkpoint", "backsolve"]
POINT = torch.tensor([1.0, 2.0], dtype=torch.float64)


def tight(adjoint="checkpoint"):
    return cnf.Solver(rtol=1e-10, atol=1e-10, adjoint=adjoint)


def linear(rate, dim):
    network = nn.Sequential(nn.Linear(dim, dim, bias=False)).double()
    network[0].weight.data = rate * torch.eye(dim, dtype=torch.float64)
    return network


def assert_scaled_normal(found):
    assert_close(found.log_prob, -3.757576, 1e-6)
    assert_close(found.score, [-0.367879, -0.735759], 1e-6)
    assert_close(found.log_prob_laplacian, -0.735759, 1e-6)
    assert_close(found.log_prob_dt, -1 + 2.5 / math.e, 1e-6)


@pytest.mark.parametrize("adjoint", ADJOINTS)
@pytest.mark.parametrize("training", [True, False])
def test_values_and_gradients_of_a_scaled_normal(adjoint, training):
    flow = cnf.CNF(Scaling(), 2, solver=tight(adjoint)).train(training)
    found = flow.derivatives(POINT)
    assert_scaled_normal(found)
    for result, expected in [
        (found.log_prob_laplacian, 1.471518),
        (flow.log_prob(POINT), -0.160603),
        (flow(POINT).log_prob, -0.160603),
    ]:
        assert_close(torch.autograd.grad(result, flow.field.rate)[0], expected, 1e-6)


def test_derivatives_of_the_density_itself():
    found = cnf.CNF(Scaling(), 2, solver=TIGHT).derivatives(POINT)
    prob = math.exp(-2.5 / math.e) / (2 * math.pi * math.e)
    assert_close(found.prob, prob)
    assert_close(found.prob_gradient, -prob * POINT / math.e)
    assert_close(found.prob_laplacian, prob * (5 / math.e**2 - 2 / math.e))


@pytest.mark.filterwarnings("ignore:Jets")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make_field",
    [
        Scaling,
        lambda: linear(0.5, 2),
        lambda: lambda t, z: torch.zeros_like(z).copy_(z) / 2,
        lambda: lambda t, z: z[..., None].cumprod(-1)[..., 0] / 2,
    ],
)
def test_values_without_gradients(mode, make_field):
    with mode():
        flow = cnf.CNF(make_field(), 2, solver=TIGHT, trace=cnf.Hutchinson())
        x = POINT.clone()
        found, estimate = flow.derivatives(x), flow(x).log_prob
    assert_scaled_normal(found)
    assert_close(estimate, -3.757576, 1e-6)
    assert not any(part.requires_grad for part in (*found, estimate))


@pytest.mark.parametrize("field", [Scaling(-3.0), linear(-3.0, 1)])
@pytest.mark.parametrize("method", ["tsit5", "torchdiffeq:dopri5"])
def test_steps_watch_the_derivatives_at_a_fixed_point(field, method):
    flow = cnf.CNF(field, 1, solver=cnf.Solver(method, rtol=1e-8, atol=1e-8))
    origin = torch.zeros(1, 1, dtype=torch.float64)
    with torch.no_grad():
        assert_close(flow.derivatives(origin).log_prob_laplacian, [-403.4288], 1e-6)
        assert_close(cnf.laplacian(flow.log_prob, origin), [-403.4288], 1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_tolerances_mean_the_same_in_any_units(unit):
    transform = torch.distributions.AffineTransform(0.0, unit)
    flow = cnf.CNF(Scaling(-3.0), 1, transform=transform, solver=cnf.Solver(rtol=1e-8, atol=1e-8))
    with torch.no_grad():
        laplacian = flow.derivatives(torch.zeros(1, dtype=torch.float64)).log_prob_laplacian
    assert_close(laplacian * unit**2, -403.4288, 1e-6)


@pytest.mark.parametrize("adjoint", ADJOINTS)
def test_gradients_with_a_last_layer_of_zeros(adjoint):
    field, x = mlp(2), points(4, 2)
    nn.init.zeros_(field.layers[-1].weight)
    nn.init.zeros_(field.layers[-1].bias)
    flow = cnf.CNF(field, 2, solver=cnf.Solver(rtol=1e-9, atol=1e-9, adjoint=adjoint))
    assert_close(*weight_difference(lambda: flow.log_prob(x).sum(), flow), 1e-5)


@pytest.mark.parametrize("adjoint", ADJOINTS)
def test_context_gets_its_gradient(adjoint):
    context = torch.tensor([[0.0], [1.0]], dtype=torch.float64, requires_grad=True)
    flow = cnf.CNF(lambda t, z, c: c, 1, solver=tight(adjoint))
    log_prob = flow.log_prob(torch.ones(1, dtype=torch.float64), context=context)
    assert_close(log_prob, [-1.418939, -0.918939], 1e-6)
    assert_close(torch.autograd.grad(log_prob.sum(), context)[0], [[1], [0]], 1e-6)


@pytest.mark.parametrize("adjoint", ADJOINTS)
def test_a_tensor_that_the_field_closes_over(adjoint):
    rate = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    flow = cnf.CNF(lambda t, z: rate * z, 2, solver=tight(adjoint))
    if adjoint == "backsolve":
        with pytest.raises(solvers.AdjointError):
            flow.derivatives(POINT).log_prob_laplacian.backward()
        return
    flow.derivatives(POINT).log_prob_laplacian.backward()
    assert_close(rate.grad, 1.471518, 1e-6)


@pytest.mark.parametrize("adjoint", ADJOINTS)
def test_frozen_and_unused_parameters_change_no_other_gradient(adjoint):
    field = Scaling()
    field.unused = nn.Linear(2, 2).double()
    field.unused.bias.requires_grad_(False)
    cnf.CNF(field, 2, solver=tight(adjoint)).derivatives(POINT).log_prob_laplacian.backward()
    assert_close(field.rate.grad, 1.471518, 1e-6)


def test_regularisers_are_the_integrals_that_they_name():
    flow = cnf.CNF(Scaling(), 2, solver=TIGHT)
    _, kinetic, jacobian_norm = flow(POINT)
    assert_close(kinetic, 1.25 * (1 - 1 / math.e))
    assert_close(jacobian_norm, 0.5)
    assert flow(POINT, regularize=False)[1:] == (None, None)


def test_nan_stays_in_its_own_row_or_is_named():
    x = points(6, 3)
    x[4, 1] = math.nan
    flow = cnf.CNF(mlp(), 3, solver=FIXED, memory_budget=8000)
    for part in flow.derivatives(x):
        assert part.reshape(6, -1).isnan().any(1).tolist() == [False] * 4 + [True, False]
    flow.solver = cnf.Solver()
    with pytest.raises(solvers.NonFiniteError) as caught:
        flow.derivatives(x)
    assert caught.value.samples == [4]


def test_float32_warns_once_of_a_tolerance_that_it_cannot_use():
    flow = cnf.CNF(cnf.MLP(2, (4,)), 2, solver=cnf.Solver(rtol=5e-7, atol=5e-7))
    with pytest.warns(UserWarning, match="float32") as caught:
        [flow.derivatives(torch.zeros(2)) for _ in range(2)]
    assert sum("flow.double()" in str(warning.message) for warning in caught) == 1
