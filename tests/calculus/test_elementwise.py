import mpmath
import pytest
import torch

from cnf.calculus import elementwise
from cnf.calculus.elementwise import expand
from tests.oracle import assert_close


def logistic(u):
    return 1 / (1 + mpmath.exp(-u))


ACTIVATIONS = {
    "tanh": (elementwise.tanh, mpmath.tanh),
    "sigmoid": (elementwise.sigmoid, logistic),
    "softplus": (elementwise.Softplus(), lambda u: mpmath.log1p(mpmath.exp(u))),
    "sharp softplus": (elementwise.Softplus(3.0), lambda u: mpmath.log1p(mpmath.exp(3 * u)) / 3),
    "silu": (elementwise.silu, lambda u: u * logistic(u)),
    "gelu": (elementwise.gelu, lambda u: u * mpmath.ncdf(u)),
    "tanh-gelu": (
        elementwise.gelu_tanh,
        lambda u: u / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (u + 0.044715 * u**3))),
    ),
    "sin": (elementwise.sin, mpmath.sin),
    "cos": (elementwise.cos, mpmath.cos),
    "square": (elementwise.Power(2), lambda u: u**2),
}
OF_POSITIVE_NUMBERS = {
    "exp": (elementwise.exp, mpmath.exp),
    "log": (elementwise.log, mpmath.log),
    "rsqrt": (elementwise.Power(-0.5), lambda u: u**-0.5),
}


@pytest.mark.parametrize("name", [*ACTIVATIONS, *OF_POSITIVE_NUMBERS])
def test_series_and_their_gradients_match_high_precision_differences(name):
    series, exact = (ACTIVATIONS | OF_POSITIVE_NUMBERS)[name]
    inputs = [0.4, 2.5] + ([-3.0, 0.0] if name in ACTIVATIONS else [])
    expected = [[float(mpmath.diff(exact, u, order)) for u in inputs] for order in range(7)]
    u = torch.tensor(inputs, dtype=torch.float64, requires_grad=True)
    for order, term in enumerate(expand(series, u, 6)):
        assert_close(term, expected[order])
        if term.requires_grad:
            (slope,) = torch.autograd.grad(term.sum(), u, retain_graph=True, materialize_grads=True)
            assert_close(slope, expected[order + 1])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_series_and_their_gradients_are_finite_at_large_inputs(name):
    u = torch.tensor([-1e4, -100.0, -16.0, 0.0, 16.0, 100.0, 1e4], requires_grad=True)
    terms = torch.stack(expand(ACTIVATIONS[name][0], u, 4))
    assert terms.isfinite().all()
    assert torch.autograd.grad(terms.sum(), u)[0].isfinite().all()
