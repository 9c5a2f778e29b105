"""Code whose derivatives are easy to get wrong without a word: they are right, or refused."""

import types
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import cnf
from solvers import solve
from tests import oracle
from tests.flows import mlp, points
from tests.oracle import assert_close, central_difference

pytestmark = pytest.mark.filterwarnings("ignore:Jets")

OPERATORS = {
    "laplacian": lambda fn, x: cnf.laplacian(lambda u: fn(u).sum(1), x),
    "jacobian diagonal": cnf.jacobian_diagonal,
    "Jv": lambda fn, x: cnf.JacobianOperator(fn, x) @ torch.ones_like(x),
}
operators = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def detached_gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]


CUTS = {
    "gradient at a detached point": detached_gradient,
    "one factor": lambda x: x * x.detach(),
    "data": lambda x: x + x.data.sin(),
    "numpy": lambda x: torch.from_numpy(np.cos(x.detach().numpy())),
}


@dtypes
@operators
@pytest.mark.parametrize("fn", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("draw", [torch.randn, torch.zeros])
def test_a_cut_graph_is_refused(draw, fn, operator, dtype):
    with pytest.raises(ValueError, match="autograd does not see"):
        operator(fn, draw(4, 3, dtype=dtype))


@dtypes
@operators
@pytest.mark.parametrize("size", [0, 1e-6, 1, 1e3, 1e6])
@pytest.mark.parametrize("frequency", [1e-3, 1, 1e3, 1e6])
def test_a_harmless_detach_is_not_refused(frequency, size, operator, dtype):
    def fn(x):
        return x + torch.sin(frequency * x) / frequency + x.abs()

    x = size * torch.randn(300, 2, dtype=dtype)
    torch.testing.assert_close(operator(lambda u: fn(u) + 0 * u.detach(), x), operator(fn, x))


class InNumPy(torch.autograd.Function):
    """Linear, so only the path of its cotangents is missing."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, cotangent):
        return torch.from_numpy(2 * cotangent.detach().numpy())


class KeepsIntermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.s = torch.sigmoid(x)
        return ctx.s.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.s * (1 - ctx.s)


class SavesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(s := torch.sigmoid(x))
        return s

    @staticmethod
    def backward(ctx, cotangent):
        (s,) = ctx.saved_tensors
        return cotangent * s * (1 - s)


@dtypes
@operators
@pytest.mark.parametrize("function", [InNumPy, KeepsIntermediate])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_backward_pass_that_is_not_differentiable_is_refused(mode, function, operator, dtype):
    with mode(), pytest.raises(ValueError, match=f"backward pass of {function.__name__}"):
        operator(function.apply, torch.randn(4, 3, dtype=dtype))


@dtypes
@operators
@pytest.mark.parametrize("size", [0, 1, 30, 1e4])
def test_a_differentiable_backward_pass_is_accepted(size, operator, dtype):
    x = size * torch.randn(300, 3, dtype=dtype)
    torch.testing.assert_close(operator(SavesOutput.apply, x), operator(torch.sigmoid, x))


def test_one_backward_pass_needs_no_derivative_of_its_own():
    x = points(3)
    assert_close(cnf.JacobianOperator(InNumPy.apply, x).T @ x, 2 * x)
    with pytest.raises(ValueError, match="backward pass of KeepsIntermediate"):
        cnf.JacobianOperator(KeepsIntermediate.apply, x.requires_grad_()).T @ x


VIEWS = {
    "T": lambda h: h.T,
    "mT": lambda h: h.mT,
    "einsum": lambda h: torch.einsum("bi->ib", h),
    "positive": torch.positive,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_reaches_every_view(view, written):
    def fn(x):
        h = x.sin()
        both = [h, view(h)]
        both[written].mul_(2)
        return (h * view(both[1])).sum(1)

    x = points(4, 3).requires_grad_()
    assert_close(cnf.laplacian(fn, x), oracle.derivatives_of(fn, x).laplacian)


def test_each_row_of_an_expanded_input_gets_its_own_gradient():
    layer, expanded = nn.Linear(3, 3).double(), points(3).expand(4, 3).requires_grad_()
    found, expected = (
        torch.autograd.grad(cnf.laplacian(lambda u: layer(u).tanh().sum(1), x).sum(), x)[0]
        for x in (expanded, expanded.detach().clone().requires_grad_())
    )
    assert_close(found, expected)


BY_AUTODIFF = {
    "elementwise": lambda u: (u.erf() + u.tanh()).sum(1),
    "one operation": lambda u: u.prod(1).tanh(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", BY_AUTODIFF)
def test_forward_mode_tangents_are_kept(name, mode):
    x, v = points(4, 3), points(4, 3)
    with mode(), forward_ad.dual_level():
        dual = cnf.laplacian(BY_AUTODIFF[name], forward_ad.make_dual(x, v))
        found = forward_ad.unpack_dual(dual).tangent
    expected = central_difference(lambda u: cnf.laplacian(BY_AUTODIFF[name], u), x, v)
    assert_close(found, expected, 1e-6)


def test_torch_func_is_refused_where_autodiff_cannot_start():
    x = points(2, 3)
    with pytest.raises(ValueError, match=r"use torch\.autograd\.grad around it"):
        torch.func.jvp(lambda u: cnf.laplacian(BY_AUTODIFF["one operation"], u), (x,), (x,))


@operators
@pytest.mark.parametrize("fn", [torch.erf, lambda u: u.cumprod(1), SavesOutput.apply])
def test_results_require_gradients_only_if_something_does(fn, operator):
    x, weight = points(4, 3), points(3).requires_grad_()
    assert not operator(fn, x).requires_grad
    assert operator(lambda u: fn(weight * u), x).requires_grad
    assert operator(fn, x.requires_grad_()).requires_grad


@operators
def test_a_function_may_close_over_an_inference_tensor(operator):
    x = points(4, 3)
    with torch.inference_mode():
        weight = torch.full((3,), 2.0, dtype=torch.float64)
        found = operator(lambda u: SavesOutput.apply(weight * u), x)
    assert_close(found, operator(lambda u: torch.sigmoid(2 * u), x))


def test_both_methods_serve_an_adaptive_flow():
    flow = cnf.CNF(mlp(2), 2, solver=cnf.Solver(rtol=1e-8, atol=1e-8))
    x = points(2, 2)
    by_differences = cnf.JacobianOperator(flow.to_base, x, "finite-difference")
    assert_close(by_differences @ x, cnf.JacobianOperator(flow.to_base, x) @ x, 1e-5)


def test_a_solves_own_detaching_costs_no_further_evaluations():
    flow, calls = cnf.CNF(mlp(2), 2), []
    cnf.JacobianOperator(lambda x: (calls.append(x), flow.to_base(x))[1], points(2, 2))
    assert len(calls) == 1


def bounded_flow(**options):
    transform = cnf.ColumnTransform(2, lower=[-10.0, None])
    return cnf.CNF(mlp(2), 2, transform=transform, **options).double()


OUR_OWN = {
    "log_prob": lambda: bounded_flow().log_prob,
    "score": lambda: bounded_flow().score,
    "backsolve": lambda: bounded_flow(solver=cnf.Solver(adjoint="backsolve")).to_base,
    "laplacian": lambda: partial(cnf.laplacian, lambda u: u.sin().softmax(1).prod(1)),
}


@pytest.mark.parametrize("make", OUR_OWN.values(), ids=OUR_OWN)
def test_no_declared_cut_costs_further_evaluations(make):
    fn, calls = make(), []
    cnf.JacobianOperator(lambda x: (calls.append(x), fn(x))[1], points(2, 2))
    assert len(calls) == 1


def test_a_cut_is_refused_whatever_its_module_is_called():
    fn = types.FunctionType(CUTS["one factor"].__code__, {"__name__": "cnf.mine"})
    with pytest.raises(ValueError, match="autograd does not see"):
        cnf.JacobianOperator(fn, points(4, 3))


def test_a_cut_inside_a_solve_is_refused():
    with pytest.raises(ValueError, match="autograd does not see"):
        cnf.JacobianOperator(lambda x: solve(lambda t, y: y.detach(), x, 0, 1).y, points(4, 3))
