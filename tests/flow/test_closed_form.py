import pytest
import torch
from torch import nn

import cnf
from cnf.fields import own_block
from tests import oracle
from tests.flows import FIXED, mlp, points
from tests.oracle import assert_close, assert_same_gradients

ACTIVATIONS = ["tanh", "softplus", "silu", "gelu", "sigmoid", "sine"]


def has_closed_form(field, event):
    return own_block(field, event, divergence=True) is not None


def assert_matches_oracle(flow, field, x, **given):
    x.requires_grad_()
    expected = oracle.flow_derivatives(field, x, flow.solver.steps)
    found = flow.derivatives(x, **given)
    assert_close(flow.log_prob(x, **given), expected.log_prob)
    assert_close(found.log_prob, expected.log_prob)
    assert_close(found.score, expected.score)
    assert_close(found.log_prob_laplacian, expected.laplacian)
    assert_close(flow.score(x, **given), expected.score)
    assert_close(flow.log_prob_hessian_diagonal(x, **given), expected.diagonal)
    assert_close(flow.log_prob_hessian(x, **given), expected.hessian)
    assert_same_gradients(
        found.log_prob_laplacian.square().sum(),
        expected.laplacian.square().sum(),
        [x, *given.values(), *flow.parameters()],
    )


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.parametrize("time", ["none", "concat", "gate"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp_matches_nested_autograd(activation, time, depth):
    field = mlp(2, (5, 4, 3, 4)[:depth], activation=activation, time=time)
    assert has_closed_form(field, (2,))
    assert_matches_oracle(cnf.CNF(field, 2, solver=cnf.Solver("rk4", steps=1)), field, points(3, 2))


@pytest.mark.parametrize("time", ["none", "concat", "gate"])
@pytest.mark.parametrize("hidden", [(5,), (5, 4), (4, 5, 3)])
def test_context_affine_term_and_time_polynomials(time, hidden):
    field = mlp(3, hidden, time=time, context_dim=2, affine=True, time_degree=3)
    context = points(4, 2).requires_grad_()
    flow = cnf.CNF(field, 3, solver=FIXED)
    assert_matches_oracle(flow, lambda t, z: field(t, z, context), points(4, 3), context=context)


def test_an_mlp_without_hidden_layers_is_linear():
    field = mlp(3, (), affine=True)
    assert_matches_oracle(cnf.CNF(field, 3, solver=FIXED), field, points(4, 3))


SEQUENTIALS = {
    "plain": lambda: [nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3)],
    "mixed": lambda: [
        nn.Linear(3, 6, bias=False),
        nn.GELU("tanh"),
        nn.Linear(6, 4),
        nn.Softplus(beta=2, threshold=40),
        nn.Linear(4, 3),
    ],
    "activation at both ends": lambda: [nn.SiLU(), nn.Linear(3, 3), nn.Sigmoid()],
    "doubled layers": lambda: [nn.Linear(3, 4), nn.Linear(4, 3), nn.Tanh(), nn.GELU()],
    "nested": lambda: [nn.Sequential(nn.Linear(3, 5), nn.Tanh()), nn.Identity(), nn.Linear(5, 3)],
    "shared layer": lambda: [nn.Linear(3, 3), nn.Tanh()] * 2,
    "linear": lambda: [nn.Linear(3, 3)],
}


@pytest.mark.parametrize("name", SEQUENTIALS)
def test_sequential_matches_nested_autograd(name):
    network = nn.Sequential(*SEQUENTIALS[name]()).double()
    assert has_closed_form(network, (3,))
    assert_matches_oracle(cnf.CNF(network, 3, solver=FIXED), lambda t, z: network(z), points(4, 3))


class Doubled(nn.Linear):
    def forward(self, z):
        return 2 * super().forward(z)


@pytest.mark.parametrize("change", ["hook", "pre-hook", "subclass", "patched", "parametrized"])
def test_a_changed_layer_leaves_the_closed_form(change):
    network = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
    if change == "hook":
        network[1].register_forward_hook(lambda layer, inputs, output: output**2)
    elif change == "pre-hook":
        network.register_forward_pre_hook(lambda layer, inputs: inputs[0].sin())
    elif change == "subclass":
        network[0] = Doubled(2, 4)
    elif change == "patched":
        network[1].forward = torch.cos
    else:
        nn.utils.parametrizations.weight_norm(network[0])
    network.double()
    assert not has_closed_form(network, (2,))
    assert_matches_oracle(cnf.CNF(network, 2, solver=FIXED), lambda t, z: network(z), points(3, 2))


@pytest.mark.parametrize("name", ["activation", "layers.1"])
def test_an_mlp_with_a_layer_of_the_other_kind_leaves_the_closed_form(name):
    field, (owner, _, attribute) = mlp(2, (4, 4)), name.rpartition(".")
    layer = nn.Linear(4, 4).double() if name == "activation" else nn.Tanh()
    setattr(field.get_submodule(owner), attribute, layer)
    assert not has_closed_form(field, (2,))
    assert_matches_oracle(cnf.CNF(field, 2, solver=FIXED), field, points(3, 2))


def test_a_hook_added_later_is_seen():
    field, x = mlp(2), points(3, 2)
    flow = cnf.CNF(field, 2, solver=FIXED)
    flow.log_prob(x)
    field.layers[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    assert_matches_oracle(flow, field, x)


@pytest.mark.parametrize("shape", [(10, 2), (2,)])
@pytest.mark.parametrize("adjoint", ["direct", "checkpoint"])
def test_small_tanh_network_under_tsit5_batched_or_not(shape, adjoint):
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    solver = cnf.Solver("tsit5", adjoint=adjoint)
    flow = cnf.CNF(network, 2, solver=solver, trace=cnf.Hutchinson())
    x, probe = torch.randn(shape), torch.randn(shape)

    result = flow(x, probe=probe)
    assert [part.shape for part in result] == [shape[:-1]] * 3
    assert torch.equal(result.log_prob, flow(x, probe=probe).log_prob)

    diagonal = flow.log_prob_hessian_diagonal(x)
    expected = oracle.flow_derivatives(lambda t, z: network(z), x.reshape(-1, 2), 12).diagonal
    assert_close(diagonal, expected.reshape(shape), 1e-4)
    weights = list(network.parameters())
    assert_same_gradients(diagonal.square().sum(), expected.square().sum(), weights, 1e-3)
