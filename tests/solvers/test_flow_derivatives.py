"""The adjoints on the problem that they exist for: a loss on a flow's derivatives."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cnf
from solvers import Solver
from tests.solvers.cases import ADJOINTS, double, every_adjoint, finite_difference, tight


class Scaling(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = nn.Parameter(double(rate))

    def forward(self, t, z):
        return self.rate * z


@every_adjoint
def test_the_laplacian_of_a_linear_flow_and_its_gradient(adjoint):
    field = Scaling(0.5)
    flow = cnf.CNF(field, 2, solver=tight(adjoint=adjoint))
    laplacian = flow.derivatives(double([[1.0, 2.0]])).log_prob_laplacian
    assert laplacian.item() == pytest.approx(-0.735759, abs=1e-6)
    assert torch.autograd.grad(laplacian, field.rate)[0].item() == pytest.approx(1.471518, abs=1e-6)


@every_adjoint
def test_the_laplacian_at_a_fixed_point(adjoint):
    flow = cnf.CNF(Scaling(-3.0), 1, solver=tight(adjoint=adjoint))
    laplacian = flow.derivatives(double([[0.0]])).log_prob_laplacian
    assert laplacian.item() == pytest.approx(-403.4288, abs=1e-4)


def test_adjoints_agree_with_finite_differences_on_a_loss_of_the_derivatives():
    flow = cnf.CNF(cnf.MLP(2, (4, 4), context_dim=1), 2).double()
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter.normal_(std=0.5)
    x, context = double([[0.3, -1.0], [1.2, 0.4]], grad=True), double([[0.5], [-1]], grad=True)
    t = double([0.9, 0.4], grad=True)
    inputs = [x, context, t, *flow.parameters()]
    directions, shift = [torch.randn_like(x) for x in inputs], double([0.0])

    def loss(solver):
        flow.solver = solver
        found = flow.derivatives(x, t=t, context=context)
        terms = found.log_prob_laplacian.square() + found.score.sum(1) + found.log_prob_dt
        return (terms + found.log_prob).sum()

    def slope(tensor, direction):
        original = tensor.detach().clone()

        def shifted_loss():
            tensor.copy_(original + shift * direction)
            value = loss(Solver(steps=8))
            tensor.copy_(original)
            return value

        return finite_difference(shifted_loss, shift)[0]

    expected = list(map(slope, inputs, directions))
    gradients = [
        torch.autograd.grad(loss(tight(adjoint=a, tolerance=1e-8)), inputs) for a in ADJOINTS
    ]
    for found in gradients:
        assert_close(found, gradients[0], rtol=1e-6, atol=1e-6)
        slopes = [(g * direction).sum() for g, direction in zip(found, directions, strict=True)]
        assert_close(slopes, expected, rtol=1e-5, atol=1e-6)
