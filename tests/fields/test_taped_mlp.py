"""The network of the Gauss-Newton trainers, against plain flows and plain autograd."""

import math

import pytest
import torch

import cnf
from cnf.calculus.directions import axes
from cnf.calculus.jet import Frame, Jet
from cnf.fields import taped_mlp
from cnf.fields.taped_mlp import Chart, TapedMLP, as_mlp, initial_weights, widened
from cnf.flow.backends.cpu_kernel import library
from cnf.training.fused_mlp import FusedMLP

DIM = 3
IDENTITY = torch.eye(DIM, dtype=torch.float64)
AT_REST = Chart(0 * IDENTITY[0], 0 * IDENTITY[0], IDENTITY, IDENTITY)
TIGHT = cnf.Solver("tsit5", rtol=1e-10, atol=1e-10)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=[[5], [5, 4]], ids=str)
def weights(request):
    at_rest = initial_weights(request.param, 2, normal(0, DIM), torch.Generator().manual_seed(0))
    return {k: w + 0.2 * normal(*w.shape, seed=len(k)) for k, w in at_rest.items()}


def flow_of(weights):
    return cnf.CNF(as_mlp(weights, AT_REST, 0.0, 1.0), DIM, solver=TIGHT).double()


def test_a_saved_block_moves_points_as_the_field_does_in_its_moving_chart(weights):
    root = IDENTITY + 0.3 * normal(DIM, DIM, seed=1)
    chart, y = Chart(5 * normal(DIM), normal(DIM, seed=2), root, root.inverse()), normal(7, DIM)
    block = as_mlp(weights, chart, 2.0, 2.5)
    for progress in (0.0, 0.3, 1.0):
        wanted = (chart.travel + TapedMLP(weights).velocity(progress, y) @ root) / 0.5
        found = block(y.new_tensor(2 + 0.5 * progress), chart.to_flow(progress, y))
        torch.testing.assert_close(found, wanted)


def test_it_carries_the_score_and_the_density_of_its_flow(weights):
    z, flow, field = normal(6, DIM), flow_of(weights), TapedMLP(weights)
    x, score = field.transport(z, -z, 0.7, 64)
    torch.testing.assert_close(x, flow.from_base(z, t=0.7))
    torch.testing.assert_close(score, flow.derivatives(x, t=0.7).score, rtol=1e-6, atol=1e-6)
    found = field.log_prob(z, 64) - DIM * math.log(2 * math.pi) / 2
    torch.testing.assert_close(found, flow.log_prob(z), rtol=1e-6, atol=1e-6)


def laplacian(field, y):
    seed = Jet(y, axes(y), torch.zeros_like(y)[None], Frame("sum"))
    return field.log_prob(seed, 2).rows()[1].T


OUTPUTS = {
    "points and scores": lambda field, y: torch.cat(field.transport(y, -y, y[:, :1].abs(), 2), 1),
    "density": lambda field, y: field.log_prob(y, 2)[:, None],
    "laplacian": laplacian,
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_per_sample_jacobians_match_finite_differences(weights, name):
    y, field = normal(4, DIM), TapedMLP(weights, recording=True)
    jacobian = field.tape.jacobian(OUTPUTS[name](field, y))
    for moved in weights:
        step = {k: normal(*w.shape, seed=3) * (k == moved) for k, w in weights.items()}
        ahead, behind = (
            OUTPUTS[name](TapedMLP({k: w + h * step[k] for k, w in weights.items()}), y)
            for h in (1e-6, -1e-6)
        )
        found = jacobian @ torch.cat([part.flatten() for part in step.values()])
        assert found.abs().max() > 1e-3
        torch.testing.assert_close(found, (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-6)


@pytest.mark.skipif(not library.usable("cpu", torch.float64), reason="no C++ compiler")
@pytest.mark.parametrize("name", OUTPUTS)
def test_the_fused_kernel_gives_the_same_values_and_jacobians(weights, name, monkeypatch):
    def results(kind):
        field = kind(weights, recording=True)
        outputs = OUTPUTS[name](field, y) * field.velocity(0.3, y)[:, :1]
        return outputs, field.tape.jacobian(outputs)

    y = normal(41, DIM)
    expected = results(TapedMLP)
    monkeypatch.delattr(taped_mlp, "_rk4")
    torch.testing.assert_close(results(FusedMLP), expected, rtol=1e-9, atol=1e-10)


def test_widening_leaves_the_field_as_it_is(weights):
    widths = [9, 6][: 1 + ("second" in weights)]
    wider, y = widened(weights, widths, torch.Generator()), normal(5, DIM)
    assert flow_of(wider).blocks[0].hidden == tuple(widths)
    torch.testing.assert_close(flow_of(wider).log_prob(y), flow_of(weights).log_prob(y))
