import math
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cnf
from cnf.calculus import diagnostics
from tests import oracle
from tests.flows import points
from tests.oracle import assert_close, assert_same_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Jets")


def network(*widths):
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


@pytest.mark.parametrize("budget", [None, 1])
def test_laplacian_and_hessian_diagonal_match_nested_autograd(budget):
    fn, x = network(5, 8, 8, 1), points(4, 5).requires_grad_()
    expected = oracle.derivatives_of(fn, x)
    laplacian = cnf.laplacian(fn, x, memory_budget=budget)
    diagonal = cnf.hessian_diagonal(fn, x, memory_budget=budget)
    assert_close(laplacian, expected.laplacian)
    assert_close(diagonal, expected.diagonal)
    tensors = [x, *fn.parameters()]
    assert_same_gradients(laplacian.square().sum(), expected.laplacian.square().sum(), tensors)
    assert_same_gradients(diagonal.square().sum(), expected.diagonal.square().sum(), tensors)


class CausalConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(2, 4, 3), nn.Conv1d(4, 2, 2, dilation=2)

    def forward(self, x):
        return self.second(F.pad(F.gelu(self.first(F.pad(x, (2, 0)))), (2, 0))).tanh()


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("name", ["linear and gelu", "causal convolution"])
def test_jacobian_diagonal_matches_nested_autograd(name, budget):
    if name == "linear and gelu":
        fn, x = nn.Sequential(nn.Linear(5, 5), nn.GELU()).double(), points(3, 5)
    else:
        fn, x = CausalConvolution().double(), points(3, 2, 6)
    expected = fn(x.requires_grad_())
    for order in (1, 2):
        expected = oracle.jacobian(expected, x).diagonal(0, 1, 2).reshape(x.shape)
        found = cnf.jacobian_diagonal(fn, x, order=order, memory_budget=budget)
        assert_close(found, expected)
        assert_same_gradients(found.square().sum(), expected.square().sum(), [x, *fn.parameters()])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


def assigns_to_a_constant(x):
    y = torch.zeros_like(x)
    y[:, 0] = x[:, 1] ** 3
    return y


def writes_through_a_view(x):
    y = x.sin()
    y[:, 0].mul_(3)
    return y * x


def writes_to_its_input(x):
    x += 1
    return x**3


def calls_autograd(x):
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


UNTRACEABLE = {
    "custom function": Cube.apply,
    "assignment": assigns_to_a_constant,
    "write through a view": writes_through_a_view,
    "autograd inside": calls_autograd,
    "complex numbers": lambda x: torch.fft.fft(x.sin()).real ** 2,
    "distribution": lambda x: torch.distributions.StudentT(3.0, validate_args=True).log_prob(x),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_code_that_jets_cannot_follow_takes_autodiff(name, monkeypatch):
    monkeypatch.setattr(diagnostics, "_announced", set())
    layer, x = nn.Linear(3, 3).double(), points(4, 3).requires_grad_()
    before = x.detach().clone()

    def fn(x):
        return layer(UNTRACEABLE[name](layer(x))).sin().sum(-1)

    with pytest.warns(UserWarning, match="cannot follow"):
        found = cnf.laplacian(fn, x)
    expected = oracle.derivatives_of(lambda x: fn(x.clone()), x).laplacian
    assert torch.equal(x, before)
    assert_close(found, expected)
    assert_same_gradients(found.square().sum(), expected.square().sum(), [x, *layer.parameters()])


def test_a_function_may_write_to_its_input():
    x = points(4, 3).requires_grad_()
    before = x.detach().clone()
    found = cnf.laplacian(lambda x: writes_to_its_input(x).sin().sum(-1), x)
    expected = oracle.derivatives_of(lambda x: writes_to_its_input(x.clone()).sin().sum(-1), x)
    assert torch.equal(x, before)
    assert_close(found, expected.laplacian)
    assert_same_gradients(found.square().sum(), expected.laplacian.square().sum(), [x])


def test_a_once_differentiable_function_is_refused():
    class Once(Cube):
        backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))

    with pytest.raises(ValueError, match="Once is once_differentiable"):
        cnf.laplacian(lambda x: Once.apply(x).sum(-1), points(2, 2))


def test_laplacians_nest():
    def biharmonic(x):
        return cnf.laplacian(lambda u: u.sum(-1).sin() * u[:, 0].exp(), x)

    x = points(3, 2)
    inner = oracle.derivatives_of(lambda u: u.sum(-1).sin() * u[:, 0].exp(), x.requires_grad_())
    expected = oracle.derivatives_of(lambda _: inner.laplacian, x).laplacian
    assert_close(cnf.laplacian(biharmonic, x), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cube", [lambda x: x**3, Cube.apply, lambda x: x.cumprod(1) * x**2])
def test_grad_mode_changes_no_value(mode, cube):
    with mode():
        x = torch.tensor([[2.0]])
        found = cnf.laplacian(lambda x: cube(x).sum(-1), x)
    assert found.tolist() == [12.0]
    assert not found.requires_grad


@pytest.mark.parametrize("fn", [lambda x: x.sum(-1), lambda x: x.new_ones(len(x))])
def test_flat_functions_have_no_curvature(fn):
    assert cnf.laplacian(fn, points(2, 3)).tolist() == [0, 0]


def test_an_empty_batch_gives_an_empty_result():
    assert cnf.hessian_diagonal(network(3, 4, 1), points(0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    "distances",
    [lambda x: torch.cdist(x, x), lambda x: (x[:, :, None] - x[:, None]).norm(dim=-1)],
)
def test_the_zero_diagonal_of_pair_distances_is_explained(distances):
    with pytest.raises(ValueError, match="triu_indices"):
        cnf.laplacian(lambda x: distances(x).sum((1, 2)), points(2, 3, 3))


def test_the_safe_form_of_pair_distances():
    def potential(x):
        i, j = torch.triu_indices(3, 3, 1)
        return (1 / (x[:, i] - x[:, j]).norm(dim=-1)).sum(-1)

    assert_close(cnf.laplacian(potential, points(2, 3, 3)), [0, 0])  # Coulomb's is harmonic.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cnf.laplacian(torch.sin, points(2, 3)), "one scalar a sample"),
        (lambda: cnf.laplacian(torch.sin, points(3)), r"\(batch, \*event\)"),
        (lambda: cnf.laplacian(torch.sin, torch.ones(2, 1, dtype=int)), "floating-point"),
        (lambda: cnf.jacobian_diagonal(network(3, 2), points(2, 3)), "one output for each input"),
        (lambda: cnf.jacobian_diagonal(torch.sin, points(2, 3), order=3), "1 or 2"),
        (lambda: cnf.jacobian_diagonal(nn.BatchNorm1d(3).double(), points(4, 3)), "Batch norm"),
        (lambda: cnf.jacobian_diagonal(nn.Dropout(), points(4, 3)), "Dropout"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x ** torch.arange(4.0), [2, 8]),
        (lambda x: x.pow(torch.arange(4)), [2, 8]),
        (lambda x: x.clone().pow_(torch.arange(4.0)), [2, 8]),
        (lambda x: torch.float_power(x, torch.arange(4.0)), [2, 8]),
        (lambda x: (x[..., None] ** torch.arange(4.0)).sum(-1), [8, 32]),
        (lambda x: (x[:, :1] + 1) ** x[:, :1], [2, 1.5 + 2 * (math.log(2) + 0.5) ** 2]),
        (lambda x: torch.tensor([0.0, 1, 1, math.e]) ** (x + 1), [math.e, math.e**2]),
        (lambda x: torch.logaddexp(x[:, :1] ** 2 + 900, -900 * x[:, :1]), [2, 2]),
    ],
)
def test_laplacians_where_torchs_own_second_derivatives_fail(fn, expected):
    x = torch.tensor([[0.0] * 4, [1.0] * 4], requires_grad=True)
    found = cnf.laplacian(lambda x: fn(x).sum(1), x)
    assert found.tolist() == pytest.approx(expected, rel=1e-5)
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()
