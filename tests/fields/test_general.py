import warnings

import pytest
import torch
from torch import nn
from torch.jit._script import script  # torch 2.16 has dropped the public name
from torch.nn import functional as F

import cnf
from benchmarks import networks
from tests import oracle
from tests.flows import FIXED, TIGHT, points
from tests.oracle import assert_close, assert_same_gradients, central_difference, weight_difference

pytestmark = pytest.mark.filterwarnings("ignore:Jets")


class NormedUntraceable(networks.Normed):
    def forward(self, t, z):
        return super().forward(t, torch.zeros_like(z).copy_(z))


class MostlyWithRules(networks.Residual):
    """Its operation without a rule is small enough for jets to go on around it."""

    def forward(self, t, z):
        return super().forward(t, z).tanh().cumprod(-1)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Linear(5, 1, bias=False))

    def forward(self, t, z):
        with torch.enable_grad():
            z = z if z.requires_grad else z.requires_grad_()
            return torch.autograd.grad(self.energy(z).sum(), z, create_graph=True)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.leave = nn.GRU(1, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, t, z):
        return self.leave(self.cell(z[..., None])[0])[..., 0]


FIELDS = {
    "residual": (lambda: networks.Residual(3, 5), (3,)),
    "gated": (lambda: networks.Gated(3, 5), (3,)),
    "layer-normed": (lambda: networks.Normed(3, 5), (3,)),
    "convolutional": (lambda: networks.Convolutional(2), (1, 2, 2)),
    "without a rule": (lambda: networks.WithoutRule(3, 5), (3,)),
    "mostly with rules": (lambda: MostlyWithRules(3, 12), (3,)),
    "untraceable": (lambda: networks.Untraceable(3, 5), (3,)),
    "untraceable and normed": (lambda: NormedUntraceable(3, 5), (3,)),
    "gradient of a potential": (Potential, (3,)),
    "recurrent": (Recurrent, (2,)),
}


@pytest.mark.parametrize("name", FIELDS)
def test_field_matches_nested_autograd_and_finite_differences(name):
    make, event = FIELDS[name]
    field, x = make().double(), points(2, *event).requires_grad_()
    flow = cnf.CNF(field, event, solver=cnf.Solver("rk4", steps=1))
    expected = oracle.flow_derivatives(getattr(field, "decomposed", field), x, 1)
    found = flow.derivatives(x)
    assert_close(flow.log_prob(x), expected.log_prob)
    assert_close(found.score.flatten(1), expected.score)
    assert_close(found.log_prob_laplacian, expected.laplacian)
    with torch.no_grad():
        assert_close(flow.log_prob_hessian(x), expected.hessian)
    loss = found.log_prob_laplacian.square().sum()
    assert_same_gradients(loss, expected.laplacian.square().sum(), [x, *field.parameters()])

    units = torch.eye(x[0].numel()).double().reshape(-1, *event)
    slopes = [(central_difference(flow.score, x, unit) * unit).flatten(1).sum(1) for unit in units]
    assert_close(found.log_prob_laplacian, sum(slopes), 1e-6)
    assert_close(
        *weight_difference(lambda: flow.derivatives(x).log_prob_laplacian.sum(), flow), 1e-6
    )


@pytest.mark.parametrize("name", ["layer-normed", "without a rule", "untraceable"])
def test_backsolve_serves_every_route(name):
    field, x = FIELDS[name][0]().double(), points(2, 3)
    losses = [
        cnf.CNF(field, 3, solver=cnf.Solver(rtol=1e-7, atol=1e-7, adjoint=adjoint))
        .derivatives(x)
        .log_prob_laplacian.sum()
        for adjoint in ("backsolve", "direct")
    ]
    assert_same_gradients(*losses, list(field.parameters()), 1e-4)


def test_a_transformer_layer_matches_finite_differences():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0, activation="gelu", batch_first=True)
    flow = cnf.CNF(
        nn.Sequential(layer).double().eval(), (1, 4), solver=cnf.Solver("euler", steps=1), t1=0.2
    )
    x, v = points(2, 1, 4), points(1, 1, 4)
    slope = central_difference(flow.log_prob, x, v)
    assert_close((flow.score(x) * v).sum((1, 2)), slope, 1e-6)
    bend = (central_difference(flow.score, x, v) * v).sum((1, 2))
    assert_close(flow.log_prob_curvature(x, v), bend, 1e-6)


def test_a_field_that_calls_torch_func():
    energy = Potential().double()

    def field(t, z):
        return torch.func.grad(lambda u: energy.energy(u).sum())(z)

    x = points(2, 3)
    flow = cnf.CNF(field, 3, solver=cnf.Solver("rk4", steps=1, adjoint="direct"))
    assert_close(
        flow.derivatives(x).log_prob_laplacian, oracle.flow_derivatives(energy, x, 1).laplacian
    )


class OwnDivergence(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
        self.asked = 0

    def forward(self, t, z):
        return self.rate * t * z.sin()

    def divergence(self, t, z):
        self.asked += 1
        return (self.rate * t * z.cos()).flatten(1).sum(1)


def test_a_fields_own_divergence_is_used():
    field, x = OwnDivergence(), points(3, 2, 2)
    flow = cnf.CNF(field, (2, 2), solver=FIXED)
    expected = oracle.flow_derivatives(field, x, 2)
    assert_close(flow.log_prob(x), expected.log_prob)
    assert field.asked == 8
    found = flow.derivatives(x).log_prob_laplacian
    assert_close(found, expected.laplacian)
    assert_same_gradients(found.sum(), expected.laplacian.sum(), [field.rate])


def around(layer):
    return nn.Sequential(nn.Linear(2, 6), layer, nn.Linear(6, 2)).double()


@pytest.mark.parametrize(
    ("field", "name"),
    [
        (around(nn.ReLU()), r"field.1 \(ReLU\)"),
        (around(nn.ReLU(inplace=True)), r"field.1 \(ReLU\)"),
        (around(nn.ELU()), r"field.1 \(ELU\)"),
        (around(nn.LeakyReLU()), r"field.1 \(LeakyReLU\)"),
        (around(nn.PReLU()), r"field.1 \(PReLU\)"),
        (around(nn.Hardtanh()), r"field.1 \(Hardtanh\)"),
        (around(nn.Softplus(threshold=1)), r"field.1 \(Softplus\)"),
        (lambda t, z: z.abs(), "abs"),
        (lambda t, z: F.relu(z), "relu"),
        (lambda t, z: z.clamp(min=0), "clamp"),
    ],
)
def test_a_kink_refuses_derivatives_by_name_and_warns_once_in_training(field, name):
    flow, x = cnf.CNF(field, 2, solver=FIXED), points(3, 2)
    for method in (flow.derivatives, flow.score, lambda x: cnf.laplacian(flow.log_prob, x)):
        with pytest.raises(ValueError, match=f"kink in {name}"):
            method(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        call = field if not isinstance(field, nn.Module) else lambda t, z: field(z)
        assert_close(flow.log_prob(x), oracle.flow_log_prob(call, x, 2))
        assert flow.sample(2).isfinite().all()
        assert not [warning for warning in caught if "kink" in str(warning.message)]
        flow(x), flow(x)
    assert len([warning for warning in caught if "kink" in str(warning.message)]) == 1


def test_differentiating_log_prob_through_a_kink_warns():
    log_prob = cnf.CNF(around(nn.ReLU()), 2, solver=FIXED).log_prob(points(2))
    with pytest.warns(UserWarning, match="kink"):
        log_prob.backward()


def test_a_kink_off_the_points_path_is_harmless():
    encoder, context = around(nn.ReLU()), points(2).requires_grad_()
    flow = cnf.CNF(lambda t, z, c: encoder(c) + t.abs() * 0 * z, 2, solver=TIGHT)
    assert_close(flow.derivatives(points(2), context=context).log_prob_laplacian, -2)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (around(nn.Dropout()), r"field.1 \(Dropout\)"),
        (around(nn.BatchNorm1d(6)), r"field.1 \(BatchNorm1d\)"),
        (around(nn.BatchNorm1d(6, track_running_stats=False)).eval(), "BatchNorm1d"),
        (lambda t, z: z + torch.randn_like(z), "chance"),
        (lambda t, z: z - z.mean(0), "rest of the batch"),
        (lambda t, z: F.dropout(z), "(?i)dropout"),
    ],
)
def test_chance_and_neighbours_are_refused(field, message):
    flow = cnf.CNF(field, 2, solver=FIXED)
    for method in (flow, flow.log_prob, flow.derivatives, flow.from_base):
        with pytest.raises(ValueError, match=message):
            method(points(3, 2))


def test_dropout_is_refused_even_when_two_of_its_masks_agree():
    flow = cnf.CNF(lambda t, z: F.dropout(z), 1, solver=FIXED)
    for seed in range(20):
        torch.manual_seed(seed)
        with pytest.raises(ValueError, match="dropout"):
            flow.from_base(points(3, 1))


def test_dropout_and_batch_norm_work_in_eval_mode():
    field, x = (
        around(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh())).eval(),
        points(3, 2),
    )
    found = cnf.CNF(field, 2, solver=FIXED).derivatives(x).log_prob_laplacian
    assert_close(found, oracle.flow_derivatives(lambda t, z: field(z), x, 2).laplacian)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_layer_norm_that_cannot_be_decomposed_is_refused():
    flow = cnf.CNF(script(around(nn.LayerNorm(6))), 2, solver=FIXED)
    with pytest.raises(ValueError, match="NativeLayerNorm"):
        flow.derivatives(points(3, 2))


@pytest.mark.parametrize("solver", [FIXED, TIGHT])
def test_the_zero_diagonal_of_pair_distances_is_explained(solver):
    flow = cnf.CNF(
        lambda t, z: z / (1 + torch.cdist(z, z).sum(-1, keepdim=True)), (3, 2), solver=solver
    )
    x = points(2, 3, 2)
    assert flow.log_prob(x).isfinite().all()
    with pytest.raises((ValueError, RuntimeError), match="triu_indices"):
        flow.derivatives(x)


def test_the_field_is_never_called_outside_its_span():
    seen = [[], []]
    blocks = [lambda t, z, log=log: (log.extend(t.flatten().tolist()), z.sin())[1] for log in seen]
    flow = cnf.CNF([lambda t, z, f=f: f(t, z) for f in blocks], 1, t1=0.6)
    flow.derivatives(points(2, 1), t=torch.tensor([0.1, 0.6], dtype=torch.float64))
    flow.from_base(points(2, 1))
    assert 0 <= min(seen[0]) <= max(seen[0]) <= 0.3 <= min(seen[1]) <= max(seen[1]) <= 0.6
