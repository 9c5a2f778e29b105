"""Blocks of unequal lengths, and perceptrons with their own spans of time."""

import math
import pickle
from itertools import pairwise

import pytest
import torch

import cnf
from cnf.flow import backends
from cnf.flow.backends import torch_compile

KNOTS, RATES, T1 = (0.1, 0.5), (2.0, -1.0, 0.4), 2.0
EDGES = (0.0, *KNOTS, T1)
TIGHT = cnf.Solver(rtol=1e-10, atol=1e-10)


class Stretch(torch.nn.Module):
    """The field rate * z, which is NaN outside its own span."""

    def __init__(self, rate, start, stop):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(rate, dtype=torch.float64))
        self.span, self.calls = (start - 1e-12, stop + 1e-12), 0

    def forward(self, t, z):
        self.calls += 1
        return (self.rate + 0 * ((t - self.span[0]) * (self.span[1] - t)).log()) * z


def stretching():
    blocks = [Stretch(rate, *span) for rate, span in zip(RATES, pairwise(EDGES), strict=True)]
    return cnf.CNF(blocks, 1, t1=T1, knots=KNOTS, solver=TIGHT)


def log_scale(t):
    spans = zip(RATES, pairwise(EDGES), strict=True)
    return sum(rate * (t.clamp(start, stop) - start) for rate, (start, stop) in spans)


def perceptrons(edges, dtype=torch.float64, **options):
    torch.manual_seed(0)
    blocks = [cnf.MLP(2, (8,), time_degree=3, affine=True, t0=a, t1=b) for a, b in pairwise(edges)]
    for block in blocks:
        torch.nn.init.normal_(block.affine.weight, std=0.3)
    return cnf.CNF(blocks, 2, t1=edges[-1], knots=edges[1:-1], **options).to(dtype)


def test_density_velocity_and_transport_follow_the_knots():
    flow, t = stretching(), torch.tensor([0, 0.05, 0.1, 0.3, 0.5, 0.9, 2], dtype=torch.float64)
    x, scale = torch.full((7, 1), 0.7, dtype=torch.float64), log_scale(t).exp()
    exact = torch.distributions.Normal(0, scale).log_prob(x[:, 0])
    torch.testing.assert_close(flow.log_prob(x, t=t), exact)
    torch.testing.assert_close(torch.cat([flow.log_prob(x[:1], t=u) for u in t.tolist()]), exact)
    rates = x.new_tensor([2, 2, 2, -1, -1, 0.4, 0.4])
    torch.testing.assert_close(flow.velocity(x, t=t)[:, 0], 0.7 * rates)
    torch.testing.assert_close(flow.velocity(x[3:], t=t[3:])[:, 0], 0.7 * rates[3:])
    torch.testing.assert_close(flow.transport(x[:1], t).x.flatten(), 0.7 * scale)
    flow.solver = cnf.Solver("rk4", steps=64)
    torch.testing.assert_close(flow.transport(x[:1], t[1:].view(3, 2)).x.flatten(), 0.7 * scale[1:])
    with pytest.raises(ValueError, match="within that block's span"):
        flow.transport(x, x.new_tensor([[0.3], [1.0], [1.7]]))


@pytest.mark.parametrize("method", ["log_prob", "velocity"])
def test_a_block_that_no_sample_reaches_is_not_run_and_has_zero_gradients(monkeypatch, method):
    flow, x = perceptrons(EDGES), torch.randn(2, 2, dtype=torch.float64)
    route, starts = cnf.fields.mlp_closed_form.Perceptron, set()
    basis = route._basis

    def watched(self, t, weights):
        starts.add(float(weights.span[0]) if weights.span else 0.0)
        return basis(self, t, weights)

    monkeypatch.setattr(route, "_basis", watched)
    result = getattr(flow, method)(x, t=x.new_tensor([0.05, 0.5]))
    assert starts == {0.0, 0.1}
    gradients = torch.autograd.grad(result.sum(), list(flow.blocks[2].parameters()))
    assert not any(gradient.any() for gradient in gradients)


def test_knots_are_even_by_default_and_in_older_pickles():
    flow = cnf.CNF([cnf.MLP(2, (4,)) for _ in range(4)], 2, t1=2.0)
    x = torch.randn(3, 2)
    expected = flow.log_prob(x)
    del flow._knots, flow.blocks[0].t0
    flow = pickle.loads(pickle.dumps(flow))
    assert flow.knots == (0.5, 1.0, 1.5)
    assert torch.equal(flow.log_prob(x), expected)
    assert cnf.CNF(cnf.MLP(2), 2).knots == ()
    assert "knots" not in repr(flow)
    assert "knots=[0.1, 0.5]" in repr(pickle.loads(pickle.dumps(stretching())))


@pytest.mark.parametrize(
    "knots", [[0.5], [0, 0.2, 0.5, 1], [0.5, 0.2], [0.5, 0.5], [0, 0.5], [0.5, 1], [0.1, math.nan]]
)
def test_bad_knots_are_refused(knots):
    with pytest.raises(ValueError, match="knots must"):
        cnf.CNF([cnf.MLP(2, (4,))] * 3, 2, knots=knots)


def test_a_span_must_start_before_it_ends():
    with pytest.raises(ValueError, match="t0 must be below t1"):
        cnf.MLP(2, t0=1.0)


def test_fokker_planck_weighs_blocks_by_their_lengths():
    flow = cnf.CNF(
        [lambda t, z: 0 * z] * 3, 1, t1=T1, knots=KNOTS, solver=cnf.Solver("euler", steps=1)
    )
    pde = cnf.FokkerPlanck(lambda t, x: t + 0 * x, 0.0, robust=False, time_points=128)
    loss = pde.loss(flow, 2, generator=torch.Generator().manual_seed(0))
    assert loss.item() == pytest.approx(T1**2 / 3, rel=2e-3)  # the mean of t^2


def test_a_late_perceptron_is_an_early_one_shifted_in_time():
    late, early = perceptrons((0, 100, 100.25)).blocks[1], perceptrons((0, 0.25))
    early.blocks[0].load_state_dict(late.state_dict())
    z, t = torch.randn(5, 2, dtype=torch.float64), torch.rand(5, dtype=torch.float64) / 4
    torch.testing.assert_close(late(100 + t, z), early.blocks[0](t, z))
    flow = cnf.CNF([lambda t, z: 0 * z, late], 2, t1=100.25, knots=[100], solver=TIGHT)
    early.solver = TIGHT
    expected = early.derivatives(z, t=t)
    torch.testing.assert_close(flow.derivatives(z, t=100 + t), expected, rtol=1e-6, atol=1e-6)
    flow.float().solver = cnf.Solver()
    found = flow.log_prob(z.float(), t=(100 + t).float())
    torch.testing.assert_close(found.double(), expected.log_prob, rtol=0, atol=2e-4)


def test_the_fused_kernel_honours_spans():
    flow = perceptrons(EDGES, solver=cnf.Solver("rk4", steps=4))
    x, t = torch.randn(9, 2, dtype=torch.float64), torch.linspace(0, T1, 9, dtype=torch.float64)
    results = []
    for flow.compiled in (False, True):
        log_prob = flow.log_prob(x, t=t)
        results.append((log_prob, torch.autograd.grad(log_prob.sum(), list(flow.parameters()))))
    torch.testing.assert_close(*results)


def test_blocks_with_different_spans_share_compiled_code(monkeypatch):
    graphs, compile_ = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, backend=counting, **kw))
    monkeypatch.setattr(torch_compile, "_kernels", {})
    monkeypatch.setattr(backends, "BACKENDS", [torch_compile.TorchCompile()])
    flow = perceptrons([k * k / 144 for k in range(13)], solver=cnf.Solver("rk4", steps=1))
    z = torch.randn(6, 2, dtype=torch.float64)
    with torch.no_grad():
        expected = flow.transport(z, [1.0])
        flow.compiled = True
        torch.testing.assert_close(flow.transport(z, [1.0]).score, expected.score)
    assert len(graphs) == 2  # the first block's, and all the others'
