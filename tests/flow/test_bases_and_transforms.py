import copy
import math
import pickle

import pytest
import torch
from torch import distributions as D
from torch import nn

import cnf
from tests import oracle
from tests.flows import FIXED, TIGHT, mlp, points, zero_field
from tests.oracle import assert_close, assert_same_gradients, central_difference

INF = math.inf


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def columns(whiten, upper=0, warp=False):
    data = torch.stack([points(20).exp() + 1, torch.rand(20).double() * 3, -points(20).exp()], 1)
    bounds = {"lower": [1, -1, -INF], "upper": [INF, 3, upper]}
    return cnf.ColumnTransform.fit(data, **bounds, whiten=whiten, warp=warp)


TRANSFORMS = {
    "standardising": lambda: cnf.ColumnTransform.fit(points(9, 3) * double(0.1, 1, 30) + 5),
    "bounded columns": lambda: columns(False),
    "whitened bounded columns": lambda: columns(True),
    "warped": lambda: cnf.ColumnTransform.fit(points(40, 3).exp(), warp=True),
    "warped beside bounded columns": lambda: columns(True, upper=INF, warp=True),
    "affine": lambda: D.AffineTransform(double(1, 2, 3), double(0.5, -2, 3)),
    "exp": D.ExpTransform,
    "interval": lambda: D.ComposeTransform(
        [D.SigmoidTransform(), D.AffineTransform(-1.0, 4.0, event_dim=1)]
    ),
    "by column": lambda: D.CatTransform([D.SoftplusTransform(), D.TanhTransform()], -1, [2, 1]),
}
BASES = {
    "normal": lambda: D.Normal(double(0, 1, 2), double(1, 2, 3)),
    "scalar": lambda: D.StudentT(double(4)[0]),
    "correlated": lambda: D.MultivariateNormal(double(0, 1, 2), torch.eye(3).double() + 0.5),
    "mixture": lambda: D.MixtureSameFamily(
        D.Categorical(double(0.3, 0.7)), D.Independent(D.Normal(points(2, 3), 0.8), 1)
    ),
}


def assert_derivatives_match(flow, log_prob, x):
    expected, found = oracle.derivatives_of(log_prob, x.requires_grad_()), flow.derivatives(x)
    assert_close(flow.log_prob(x), expected.log_prob)
    assert_close(found.log_prob, expected.log_prob)
    assert_close(found.score, expected.score)
    assert_close(found.log_prob_laplacian, expected.laplacian)
    assert_close(flow.log_prob_hessian(x), expected.hessian)
    tensors = [x, *flow.parameters()]
    assert_same_gradients(found.log_prob_laplacian.sum(), expected.laplacian.sum(), tensors, 1e-8)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_include_the_transform(name):
    field, transform = mlp(), TRANSFORMS[name]()
    flow = cnf.CNF(field, 3, transform=transform, solver=FIXED)

    def log_prob(x):
        y = transform.inv(x)
        return oracle.flow_log_prob(field, y, 2) + oracle.jacobian(y, x).det().abs().log()

    assert_derivatives_match(flow, log_prob, transform(points(4, 3) / 2))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_sampling_velocity_and_rate_include_the_transform(name):
    flow = cnf.CNF(mlp(), 3, transform=TRANSFORMS[name](), solver=TIGHT).requires_grad_(False)
    x, log_prob = flow.rsample_and_log_prob(3, t=0.5)
    found, z = flow.derivatives(x, t=0.5), flow.to_base(x, t=0.5)
    assert_close(found.log_prob, log_prob, 1e-7)
    assert_close(
        found.log_prob_dt, central_difference(lambda t: flow.log_prob(x, t=t), 0.5, 1), 1e-5
    )
    moved = central_difference(lambda t: flow.from_base(z, t=t), 0.5, 1)
    assert_close(flow.velocity(x, t=0.5), moved, 1e-5)


@pytest.mark.parametrize("name", BASES)
def test_any_base(name):
    base, field = BASES[name](), mlp()
    flow, normal = (cnf.CNF(field, 3, base=each, solver=FIXED) for each in (base, None))

    def log_prob(x):
        z = normal.to_base(x)
        swap = base.log_prob(z).reshape(len(x), -1).sum(1) - D.Normal(0, 1).log_prob(z).sum(1)
        return oracle.flow_log_prob(field, x, 2) + swap

    assert_derivatives_match(flow, log_prob, points(4, 3))
    state = torch.get_rng_state()
    samples = [flow.sample(5, generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
    assert samples[0].shape == (5, 3)
    assert torch.equal(samples[0], samples[1])
    assert not torch.equal(samples[0], samples[2])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "transform",
    [
        D.SigmoidTransform(),
        D.ComposeTransform([D.SigmoidTransform(), D.AffineTransform(0.0, 1.0)]),
        cnf.ColumnTransform(1, lower=[0], upper=[1]).double(),
    ],
)
def test_a_point_outside_the_support_has_no_density_and_spoils_no_gradient(transform):
    field = mlp(1)
    nn.init.zeros_(field.layers[-1].weight)
    nn.init.zeros_(field.layers[-1].bias)
    flow = cnf.CNF(field, 1, transform=transform)
    x = double(0.5, 1.5, 0.0, -INF)[:, None].requires_grad_()
    found = flow.derivatives(x)
    for log_prob in (found.log_prob, flow.log_prob(x), flow(x).log_prob):
        assert_close(log_prob, [0.467356, -INF, -INF, -INF], 1e-6)
    assert found.prob_laplacian[1:].tolist() == found.prob_gradient[1:, 0].tolist() == [0, 0, 0]
    loss = found.log_prob[0] + found.prob_laplacian.sum() + flow.log_prob(x)[0]
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, [x, *flow.parameters()]))


def test_nan_is_not_mistaken_for_a_point_outside():
    flow = cnf.CNF(zero_field, 1, transform=D.ExpTransform(), solver=FIXED)
    assert flow.log_prob(double(math.nan)).isnan()
    assert (
        cnf.CNF(zero_field, 1, base=D.Exponential(1.0), solver=FIXED)
        .log_prob(torch.tensor([math.nan]))
        .isnan()
    )


def test_a_base_with_bounded_support():
    flow = cnf.CNF(zero_field, 1, base=D.Gamma(double(3), double(1)), solver=FIXED)
    found = flow.derivatives(double(2, -1)[:, None])
    assert_close(found.log_prob, [math.log(2) - 2, -INF])
    assert_close(found.log_prob_laplacian, [-0.5, 0])


def test_base_and_transform_move_with_the_flow_and_leave_the_originals():
    base = D.Independent(D.Normal(torch.ones(3), 2.0), 1)
    transform = D.ComposeTransform(
        [D.AffineTransform(torch.ones(3), 2.0), D.ExpTransform().inv.inv]
    )
    flow, x = cnf.CNF(cnf.MLP(3, (4,)), 3, base=base, transform=transform), torch.rand(4, 3) + 1
    before = flow.log_prob(x)
    assert_close(flow.double().log_prob(x.double()), before.double(), 1e-4)
    assert flow.sample(2).dtype == flow.base.mean.dtype == torch.float64
    assert flow.transform.parts[0].loc.dtype == torch.float64
    assert base.mean.dtype == transform.parts[0].loc.dtype == torch.float32


def test_a_learnt_base_gets_gradients():
    mean = nn.Parameter(torch.zeros(2))
    flow = cnf.CNF(zero_field, 2, base=D.Normal(mean, 1.0), solver=FIXED)
    flow.derivatives(torch.ones(2)).score.sum().backward()
    assert mean.grad.tolist() == [1, 1]


@pytest.mark.parametrize("whiten", [False, True])
def test_a_fitted_transform_standardises_and_is_part_of_the_state(whiten):
    data = (points(50, 2) @ points(2, 2)).exp()
    options = {"lower": [0, -INF], "whiten": whiten}
    flow = cnf.CNF(zero_field, 2, transform=cnf.ColumnTransform.fit(data, **options))
    y = flow.transform.inv(data)
    assert_close(y.mean(0), [0, 0])
    assert_close(y.std(0, correction=0), [1, 1])
    assert (y.T.corrcoef()[0, 1].abs() < 1e-9) == whiten
    twin = cnf.CNF(zero_field, 2, transform=cnf.ColumnTransform(2, **options)).double()
    twin.load_state_dict(flow.state_dict())
    assert torch.equal(twin.log_prob(data), flow.log_prob(data))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1, 2], [3, 2]], {}, "Column 1 is constant"),
        ([[0, 2], [3, 1]], {"lower": [0, 0]}, "Column 0 has values that are not strictly inside"),
        ([[1, 2], [2, 4], [4, 8]], {"whiten": True}, "Column 1 is a combination"),
        ([[1, 2], [3, 1]], {"lower": [0]}, "one bound for each of 2"),
    ],
)
def test_data_without_a_density_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        cnf.ColumnTransform.fit(double(*data), **options)


def test_a_trainable_base_without_rsample_refuses_differentiable_samples():
    means = nn.Parameter(double(-1, 1))
    base = D.MixtureSameFamily(D.Categorical(double(1, 1)), D.Normal(means, 1.0))
    flow = cnf.CNF(zero_field, 1, base=base, solver=FIXED)
    for method in (flow.rsample, flow.rsample_and_log_prob):
        with pytest.raises(ValueError, match="MixtureSameFamily has no rsample"):
            method(3)
    assert torch.autograd.grad(flow.log_prob(flow.sample(3)).sum(), means)[0].all()


@pytest.mark.parametrize(
    "options",
    [
        {"transform": cnf.ColumnTransform(2).double()},
        {"transform": D.AffineTransform(double(1, 2), 2.0, event_dim=1)},
        {"base": D.MultivariateNormal(double(0, 0), torch.eye(2).double())},
        {"base": D.Independent(D.Normal(double(0, 0), 1.0), 1)},
    ],
)
def test_an_empty_batch_gives_empty_results(options):
    flow, x = cnf.CNF(mlp(2), 2, solver=FIXED, **options), points(0, 2)
    results = [*flow(x), *flow.derivatives(x), *flow.rsample_and_log_prob(0), flow.velocity(x)]
    assert [len(result) for result in results] == [0] * 10
    assert flow.transport(x, [1.0], hessian=True).hessian.shape == (1, 0, 2, 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "make",
    [
        lambda: D.AffineTransform(double(1, 2), 2.0).inv,
        lambda: D.ComposeTransform([D.ExpTransform(), D.SoftplusTransform().inv]),
        lambda: cnf.ColumnTransform.fit(points(9, 2)).inv,
        lambda: D.TanhTransform(cache_size=1),
    ],
)
def test_inverse_and_caching_transforms_survive_copying(make, duplicate):
    flow = cnf.CNF(mlp(2), 2, transform=make(), solver=FIXED)
    x = flow.sample(3)
    expected = flow.derivatives(x).score
    assert_close(duplicate(duplicate(flow)).score(x), expected)
    flow.rsample(3)
    assert_close(duplicate(flow).score(x), expected)


@pytest.mark.parametrize(
    "options",
    [{"transform": D.AffineTransform(0.0, 2.0)}, {"base": D.Normal(double(0), double(2))}],
)
def test_a_log_prob_that_overflows_keeps_its_derivatives(options):
    found = cnf.CNF(zero_field, 1, solver=FIXED, **options).derivatives(double(1e200)[None])
    assert found.log_prob.item() == -INF
    assert_close(found.score, [[-2.5e199]])
    assert_close(found.log_prob_laplacian, [-0.25])
