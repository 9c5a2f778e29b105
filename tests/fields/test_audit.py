"""Fields that would give wrong densities or derivatives, and their harmless neighbours."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.jit._script import script  # torch 2.16 has dropped the public name
from torch.nn import functional as F

import cnf
from benchmarks import networks
from tests.calculus.test_soundness import KeepsIntermediate, SavesOutput, detached_gradient
from tests.devices import OperationCounter
from tests.flows import FIXED, Wrapped, mlp, points
from tests.oracle import assert_close, assert_same_gradients, central_difference

pytestmark = pytest.mark.filterwarnings("ignore:Jets")

DIRECT = cnf.Solver("rk4", steps=1, adjoint="direct")


def partly_without_grad(t, z):
    with torch.no_grad():
        bent = z.tanh()
    return bent - z


CUTS = {
    "detached potential": lambda t, z: detached_gradient(z) / 10,
    "gradient without a graph": lambda t, z: torch.autograd.grad(z.sin().sum(), z)[0],
    "numpy": lambda t, z: torch.from_numpy(np.sin(z.detach().numpy())),
    "no_grad": partly_without_grad,
    "zero at the end": lambda t, z: (1 - t) * z.detach(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("field", CUTS.values(), ids=CUTS)
def test_a_field_that_cuts_the_graph_is_refused(field, dtype):
    flow = cnf.CNF(field, 2, solver=FIXED, trace=cnf.Hutchinson())
    for method in (flow, flow.log_prob, flow.derivatives):
        for mode in (torch.enable_grad, torch.no_grad):
            with mode(), pytest.raises(ValueError, match="autograd does not see"):
                method(torch.randn(3, 2, dtype=dtype))


def test_a_cut_field_serves_what_needs_no_graph():
    class Outside(nn.Module):
        def forward(self, t, z):
            return torch.from_numpy(0.5 * z.detach().numpy())

        def divergence(self, t, z):
            return z.new_ones(len(z))

    flow, x = cnf.CNF(Outside(), 2), torch.tensor([[1.0, 2.0]])
    assert flow.sample(2).isfinite().all()
    with torch.no_grad():
        assert_close(flow.log_prob(x), [-3.757576], 1e-4)
        with pytest.raises(ValueError, match="autograd does not see"):
            flow.score(x)


def test_a_detached_shift_that_cancels_is_harmless():
    def by_hand(t, z):
        weights = (z - z.amax(1, keepdim=True).detach()).exp()
        return weights / weights.sum(1, keepdim=True)

    x = points(5, 3)
    found, expected = (
        cnf.CNF(field, 3, solver=FIXED).derivatives(x).log_prob_laplacian
        for field in (by_hand, lambda t, z: z.softmax(1))
    )
    assert_close(found, expected)


def test_a_custom_function_needs_a_differentiable_backward_pass():
    def laplacian(fn):
        return cnf.CNF(lambda t, z: fn(z), 2, solver=DIRECT).derivatives(x).log_prob_laplacian

    x = points(3, 2)
    assert_close(laplacian(SavesOutput.apply), laplacian(torch.sigmoid))
    with pytest.raises(ValueError, match="backward pass of KeepsIntermediate"):
        laplacian(KeepsIntermediate.apply)


def early(function):
    return lambda t, z: function(z) if t < 0.4 else z.sin()


KINKS = {
    "a 1-norm": lambda t, z: z * z.norm(1, -1, keepdim=True),
    "a inf-norm": lambda t, z: z * torch.linalg.vector_norm(z, torch.inf, -1, keepdim=True),
    "the norm of one number": lambda t, z: z[..., None].norm(dim=-1),
    "huber_loss": lambda t, z: F.huber_loss(z, 0 * z, reduction="none"),
    "relu": early(torch.relu),
    "maximum": early(lambda z: torch.maximum(z, z.flip(1))),
    "abs": early(lambda z: torch.zeros_like(z).copy_(z).abs()),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_is_refused_wherever_the_solve_meets_it(name):
    flow, x = cnf.CNF(KINKS[name], 2, solver=FIXED), points(3, 2)
    assert flow.log_prob(x).isfinite().all()
    for method in (flow.score, flow.derivatives, lambda z: flow.transport(z, [1.0])):
        with pytest.raises(ValueError, match=f"kink in {name}"):
            method(x)


def warnings_of(field):
    flow, x = cnf.CNF(field, 2, solver=FIXED), points(3, 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        flow.score(x), flow.derivatives(x), flow(x)
    return [warning for warning in caught if "compares" in str(warning.message)]


@pytest.mark.parametrize(
    "field",
    [
        lambda t, z: torch.where(z > 0, z, 0.1 * z),
        lambda t, z: z * (z > 0),
        lambda t, z: z * (z.detach() > 0).to(z.dtype),
        lambda t, z: z.masked_fill(~z.sin().lt(0), 0),
    ],
)
def test_a_comparison_on_the_points_path_warns_once(field):
    assert len(warnings_of(field)) == 1


@pytest.mark.parametrize(
    "field",
    [
        lambda t, z: F.normalize(z, dim=-1) + F.gelu(z, approximate="tanh"),
        lambda t, z: z * z.norm(dim=-1, keepdim=True),
        lambda t, z: torch.where(t.expand_as(z) > 0.5, z, -z),
        lambda t, z: z[:, z.new_tensor([1, 0], dtype=torch.long)],
        lambda t, z: torch.distributions.Gamma(2.0, 1.0).log_prob(z.sigmoid()),
    ],
)
def test_other_comparisons_do_not_warn(field):
    assert not warnings_of(field)


@pytest.mark.parametrize("field", [lambda t, z: z.erf(), lambda t, z: z.sin() + 0 * z.detach()])
def test_the_checks_read_nothing_on_the_host_within_steps(field):
    def reads(steps):
        with OperationCounter() as counter:
            cnf.CNF(field, 2, solver=cnf.Solver("euler", steps=steps)).derivatives(x)
        return counter.host_reads

    x = points(3, 2)
    assert reads(1) == reads(3)


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_is_refused_in_training_mode_alone(norm):
    flow = cnf.CNF(nn.Sequential(norm(nn.Linear(2, 2)), nn.Tanh()), 2, solver=FIXED)
    with pytest.raises(ValueError, match="spectral_norm"):
        flow.log_prob(torch.randn(3, 2))
    flow.eval().log_prob(torch.randn(3, 2)).sum().backward()


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()

    def forward(self, t, z):
        return self.network(networks.with_time(t, z)).erf()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("method", ["log_prob", "score", "from_base"])
def test_a_freshly_scripted_field_has_checkpointed_gradients(method):
    field, x = Small(), points(3, 2)
    found, expected = (
        getattr(cnf.CNF(each, 2, solver=FIXED), method)(x).sum() for each in (script(field), field)
    )
    assert_same_gradients(found, expected, list(field.parameters()))


def test_torch_func_and_forward_mode_pass_through_a_users_field():
    log_prob, x, v = cnf.CNF(Small(), 2, solver=DIRECT).log_prob, points(3, 2), points(3, 2)
    expected = central_difference(log_prob, x, v)
    assert_close(torch.func.jvp(log_prob, (x,), (v,))[1], expected, 1e-6)
    assert_close((torch.func.grad(lambda u: log_prob(u).sum())(x) * v).sum(1), expected, 1e-6)
    assert_close(torch.vmap(log_prob)(x), log_prob(x))
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(log_prob(forward_ad.make_dual(x, v))).tangent
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("wrap", [lambda field: field, Wrapped])
@pytest.mark.parametrize("batch", [2, 3])
def test_an_mlp_on_an_event_shape_gives_each_sample_its_time_and_context(batch, wrap):
    flow = cnf.CNF(wrap(mlp(2, context_dim=1, affine=True)), (3, 2), solver=FIXED)
    x, t, context = points(batch, 3, 2), points(batch).sigmoid(), points(batch, 1)
    alone = [flow.log_prob(x[i], t=t[i], context=context[i]) for i in range(batch)]
    assert_close(flow.log_prob(x, t=t, context=context), torch.stack(alone))


@pytest.mark.parametrize(("batch", "budget"), [(5000, None), (8, 1000)])
def test_a_closure_over_the_whole_batch_is_told_to_use_context(batch, budget):
    rates = points(batch, 2)
    flow = cnf.CNF(lambda t, z: rates * z, 2, solver=FIXED, memory_budget=budget)
    with pytest.raises(RuntimeError, match="pass that as context="):
        flow.log_prob(rates)


def test_a_field_may_close_over_an_inference_tensor():
    with torch.inference_mode():
        rate, x = torch.tensor([0.5, 0.5]), torch.tensor([[1.0, 2.0]])
        found = cnf.CNF(lambda t, z: rate * z, 2).derivatives(x)
    assert_close(found.log_prob_laplacian, [-0.735759], 1e-4)


@pytest.mark.parametrize("trace", ["exact", cnf.Hutchinson()])
def test_a_flow_without_variables_gives_results_without_a_graph(trace):
    flow, x = cnf.CNF(lambda t, z: -z.erf(), 2, solver=FIXED, trace=trace), points(3, 2)
    results = [flow.log_prob(x), *flow(x), *flow.derivatives(x), *flow.transport(x, [1.0])[:3]]
    assert not any(result.requires_grad for result in results)
