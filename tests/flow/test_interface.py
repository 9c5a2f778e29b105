import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call

import cnf
from tests import oracle
from tests.flows import FIXED, TIGHT, Scaling, Wrapped, mlp, points
from tests.oracle import assert_close, assert_same_gradients, central_difference

both_routes = pytest.mark.parametrize(
    "route", [lambda field: field, Wrapped], ids=["closed", "general"]
)


@both_routes
@given(lead=st.lists(st.integers(0, 3), max_size=2))
def test_points_may_have_any_leading_axes(route, lead):
    flow = cnf.CNF(route(mlp(2, (4,), context_dim=1)), 2, solver=cnf.Solver("euler", steps=1))
    x, given = points(*lead, 2), {"context": points(1)}
    found = flow.derivatives(x, **given)
    assert [part.shape for part in found] == [x.shape[:-1], x.shape, x.shape[:-1], x.shape[:-1]]
    assert found.prob_laplacian.shape == flow(x, **given).jacobian_norm.shape == x.shape[:-1]
    assert flow.log_prob_hessian(x, **given).shape == (*x.shape, 2)
    assert flow.to_base(x, **given).shape == found.prob_gradient.shape == x.shape
    assert_close(found.log_prob.flatten(), flow.log_prob(x.reshape(-1, 2), **given))


def test_samples_follow_the_context_and_the_generator():
    flow, context = cnf.CNF(mlp(context_dim=2), 3, solver=FIXED), points(4, 2)

    def draw(method):
        return method(5, context=context, generator=torch.Generator().manual_seed(1))

    state = torch.get_rng_state()
    x, log_prob = draw(flow.rsample_and_log_prob)
    assert (x.shape, log_prob.shape) == ((5, 4, 3), (5, 4))
    assert_close(draw(flow.sample), x)
    assert draw(flow.rsample).requires_grad
    assert not draw(flow.sample).requires_grad
    assert torch.equal(state, torch.get_rng_state())


def test_sampling_and_density_are_inverse():
    flow = cnf.CNF([mlp(), mlp()], 3, t1=1.5, solver=TIGHT)
    with torch.no_grad():
        x, log_prob = flow.rsample_and_log_prob(4, t=1.2)
        assert_close(flow.log_prob(x, t=1.2), log_prob, 1e-7)
        assert_close(flow.from_base(flow.to_base(x)), x, 1e-7)


@both_routes
def test_blocks_share_the_span_and_see_global_time(route):
    early, late, x = mlp(2), mlp(2), points(3, 2)
    flow = cnf.CNF([route(early), route(late)], 2, t1=2.0, solver=FIXED)
    first_half = cnf.CNF(early, 2, solver=FIXED)
    second_half = cnf.CNF(
        lambda t, z: late(t + 1, z), 2, base=first_half.distribution(), solver=FIXED
    )
    assert_close(flow.log_prob(x), second_half.log_prob(x))
    torch.testing.assert_close(flow.derivatives(x), second_half.derivatives(x))
    torch.testing.assert_close(flow.derivatives(x, t=1.0), first_half.derivatives(x))
    assert_close(flow.velocity(x, t=1.0), early(1.0, x))
    assert_close(flow.velocity(x, t=1.01), late(1.01, x))


@both_routes
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_each_sample_may_have_its_own_time(route, shape):
    blocks = [route(mlp(2, affine=True, time_degree=2)) for _ in range(2)]
    flow, x, times = cnf.CNF(blocks, 2, solver=FIXED), points(4, 2), [0.0, 0.3, 0.5, 0.9]
    together = flow.derivatives(x, t=torch.tensor(times, dtype=torch.float64).reshape(shape))
    for row, t in enumerate(times):
        alone = flow.derivatives(x[row], t=t)
        torch.testing.assert_close([part[row] for part in together], list(alone))


def test_the_rate_in_time_is_the_derivative_of_log_prob_in_t():
    flow, x = cnf.CNF([mlp(2), mlp(2)], 2, solver=TIGHT), points(4, 2)
    t = torch.tensor([0.2, 0.5, 0.7, 1.0], dtype=torch.float64, requires_grad=True)
    found = flow.derivatives(x, t=t)
    assert_close(found.log_prob_dt, torch.autograd.grad(found.log_prob.sum(), t)[0], 1e-7)


def test_every_derivative_is_differentiable_in_time():
    flow, x = cnf.CNF(mlp(2), 2, solver=FIXED), points(3, 2)
    t = torch.tensor([0.2, 0.5, 0.7], dtype=torch.float64, requires_grad=True)

    def combined(t):
        found = flow.derivatives(x, t=t)
        return found.log_prob_laplacian + found.log_prob_dt + found.score.sum(1)

    assert_close(
        torch.autograd.grad(combined(t).sum(), t)[0], central_difference(combined, t, 1), 1e-7
    )


@both_routes
def test_curvature_along_shared_or_own_directions(route):
    flow, x = cnf.CNF(route(mlp()), 3, solver=FIXED), points(4, 3)
    hessian, shared = flow.log_prob_hessian(x), points(2, 3)
    own = points(5, 4, 3).requires_grad_()
    assert_close(
        flow.log_prob_curvature(x, shared), torch.einsum("ki,bij,kj->b", shared, hessian, shared)
    )
    found, expected = (
        flow.log_prob_curvature(x, own),
        torch.einsum("kbi,bij,kbj->b", own, hessian, own),
    )
    assert_close(found, expected)
    assert_same_gradients(found.sum(), expected.sum(), [own, *flow.parameters()])
    assert_close(flow.log_prob_curvature(x, torch.zeros(1, 3)), [0] * 4)


@both_routes
def test_directional_derivatives_are_those_of_the_score_and_the_hessian(route):
    flow, x, v = cnf.CNF(route(mlp()), 3, solver=FIXED), points(2, 4, 3), points(2, 3)
    expected, hessian = flow.derivatives(x), flow.log_prob_hessian(x)
    products = torch.einsum("ki,...ij,lj->...kl", v, hessian, v)
    each = products.diagonal(0, -2, -1)
    pairs = products[..., *torch.triu_indices(2, 2)]
    for curvature, second in {"sum": each.sum(-1, True), "each": each, "pairs": pairs}.items():
        found = flow.directional_derivatives(x, v, curvature=curvature)
        torch.testing.assert_close(found, (expected.log_prob, expected.score @ v.T, second, None))
    along_axes = flow.directional_derivatives(x, curvature="each")
    assert_close(along_axes.second, hessian.diagonal(0, -2, -1))
    assert_close(along_axes.log_prob_dt, expected.log_prob_dt)


@both_routes
def test_the_velocity_and_its_divergence_obey_the_continuity_equation(route):
    transform = cnf.ColumnTransform.fit(points(9, 3).exp(), lower=[0, 0, 0], whiten=True)
    flow = cnf.CNF([route(mlp()), mlp()], 3, transform=transform, solver=FIXED)
    x, t = points(2, 4, 3).exp(), torch.rand(4, dtype=torch.float64)
    x[0, 0, 0] = -1  # Outside the support, all of them are zero.
    (velocity, divergence), found = flow.velocity_and_divergence(x, t=t), flow.derivatives(x, t=t)
    assert_close(velocity, flow.velocity(x, t=t))
    assert_close(-divergence - (velocity * found.score).sum(-1), found.log_prob_dt)


def test_base_samples_are_those_that_sampling_starts_from():
    mean = points(3).requires_grad_()
    flow = cnf.CNF(mlp(context_dim=2), 3, base=torch.distributions.Normal(mean, 1), solver=FIXED)
    context = points(4, 2)
    z, x = (
        draw(5, context=context, generator=torch.Generator().manual_seed(1))
        for draw in (flow.base_samples, flow.sample)
    )
    assert_close(flow.from_base(z, context=context), x)
    assert_close(torch.autograd.grad(z.sum(), mean)[0], [20] * 3)


def test_random_directions_estimate_the_laplacian_without_bias():
    flow, x = cnf.CNF(mlp(), 3, solver=FIXED), points(3)
    with torch.no_grad():
        estimates = flow.log_prob_curvature(x.expand(4000, 3), points(2, 4000, 3)) / 2
        error = estimates.mean() - flow.derivatives(x).log_prob_laplacian
    assert error.abs() < 4 * estimates.std() / 4000**0.5


@both_routes
def test_operators_on_log_prob_agree_with_derivatives(route):
    flow, x = cnf.CNF(route(mlp()), 3, solver=FIXED), points(4, 3).requires_grad_()
    expected = flow.derivatives(x)
    found = cnf.laplacian(flow.log_prob, x)
    assert_close(found, expected.log_prob_laplacian)
    assert_same_gradients(found.sum(), expected.log_prob_laplacian.sum(), [x, *flow.parameters()])
    assert_close(cnf.laplacian(lambda x: flow.log_prob(x).exp(), x), expected.prob_laplacian)
    assert_close(cnf.hessian_diagonal(flow.log_prob, x), flow.log_prob_hessian_diagonal(x))


@both_routes
@pytest.mark.parametrize("adjoint", ["direct", "checkpoint"])
def test_nested_autograd_through_log_prob_is_right(route, adjoint):
    flow = cnf.CNF(route(mlp(2)), 2, solver=cnf.Solver("rk4", steps=2, adjoint=adjoint))
    x = points(3, 2)
    assert_close(oracle.derivatives_of(flow.log_prob, x).hessian, flow.log_prob_hessian(x))


@both_routes
@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_memory_budget_changes_no_result(route, budget):
    transform = cnf.ColumnTransform.fit(points(9, 3).exp(), lower=[0, 0, 0], whiten=True)
    flow = cnf.CNF(
        route(mlp(context_dim=2)), 3, transform=transform, solver=cnf.Solver("euler", steps=2)
    )
    x, probe = points(5, 3).exp(), points(2, 5, 3)
    given = {"t": torch.rand(5, dtype=torch.float64), "context": points(5, 2)}

    def everything():
        return (
            flow.derivatives(x, **given),
            flow.log_prob_hessian(x, **given),
            flow.log_prob_hessian_diagonal(x, **given),
            flow.log_prob_curvature(x, probe, **given),
            flow(x, probe=probe, **given),
        )

    expected = everything()
    flow.memory_budget = budget
    torch.testing.assert_close(everything(), expected)


@both_routes
@pytest.mark.parametrize("adjoint", ["direct", "checkpoint", "backsolve"])
def test_functional_call_differentiates_the_weights_passed(route, adjoint):
    solver = cnf.Solver(adjoint=adjoint)
    flow, other = (cnf.CNF(route(mlp()), 3, solver=solver) for _ in range(2))
    x = points(4, 3)
    found = functional_call(flow, dict(other.named_parameters()), (x,))
    assert_same_gradients(sum(found).sum(), sum(other(x)).sum(), list(other.parameters()))


def test_torch_func_gives_per_sample_gradients():
    flow = cnf.CNF(mlp(), 3, solver=cnf.Solver("rk4", steps=2, adjoint="direct"))
    x = points(4, 3)
    assert_close(torch.vmap(torch.func.grad(flow.log_prob))(x), flow.score(x))


@both_routes
def test_pickle_and_deepcopy_keep_the_density(route):
    transform = cnf.ColumnTransform.fit(points(9, 3))
    base = torch.distributions.StudentT(torch.tensor(5.0, dtype=torch.float64))
    flow, x = cnf.CNF(route(mlp()), 3, base=base, transform=transform, solver=FIXED), points(4, 3)
    expected = flow.derivatives(x)
    for twin in (copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        torch.testing.assert_close(twin.derivatives(x), expected)


@both_routes
def test_autocast_is_ignored(route):
    flow, x = cnf.CNF(route(cnf.MLP(3, (8, 8))), 3, solver=FIXED), torch.randn(4, 3)
    with torch.autocast("cpu"):
        found = flow.derivatives(x).log_prob_laplacian
    expected = flow.derivatives(x).log_prob_laplacian
    assert torch.equal(found, expected)
    assert_same_gradients(found.sum(), expected.sum(), list(flow.parameters()))


def test_the_distribution_speaks_torch():
    flow, context = cnf.CNF(mlp(context_dim=2), 3, solver=FIXED), points(4, 2)
    distribution = flow.distribution(context, t=0.5)
    assert (distribution.batch_shape, distribution.event_shape) == ((4,), (3,))
    x = distribution.rsample((2, 5))
    assert x.shape == (2, 5, 4, 3)
    assert x.requires_grad
    assert distribution.support.check(x).shape == (2, 5, 4)
    assert_close(distribution.log_prob(x), flow.log_prob(x, t=0.5, context=context))
    assert distribution.expand((6, 4)).sample().shape == (6, 4, 3)
    assert cnf.CNF(Scaling(), 2).distribution().sample().shape == (2,)


def conditional():
    return cnf.CNF(mlp(context_dim=2), 3)


def plain():
    return cnf.CNF(mlp(), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plain().log_prob(points(4, 2)), r"shape \(4, 2\).*\(3,\)"),
        (lambda: plain().log_prob(torch.zeros(4, 3)), "float32.*float64"),
        (lambda: plain().log_prob([1.0, 2.0, 3.0]), "must be a tensor"),
        (lambda: plain().log_prob(points(3), t=1.5), r"\[0, 1.0\], got 1.5"),
        (lambda: plain().log_prob(points(2, 3), t=torch.tensor([0.5, -1.0])), "got -1.0"),
        (lambda: plain().log_prob(points(2, 3), t=torch.zeros(3)), "t has shape"),
        (lambda: plain().log_prob(points(3), context=points(2)), "takes none"),
        (lambda: plain()(points(4, 3), probe=points(5, 3)), "probe"),
        (lambda: plain().log_prob_curvature(points(4, 3), points(3)), r"\(k, 3\) or \(k, 4, 3\)"),
        (lambda: plain().directional_derivatives(points(3), curvature="all"), "curvature must"),
        (lambda: plain().sample(-1), "n must be"),
        (lambda: conditional().log_prob(points(3)), "context_dim=2 but got none"),
        (lambda: conditional().log_prob(points(3), context=points(5)), "context_dim=2"),
        (lambda: conditional().log_prob(points(4, 3), context=points(5, 2)), "context has shape"),
        (lambda: conditional().sample(1, context=torch.zeros(2)), "context is torch.float32"),
        (lambda: cnf.CNF(mlp(), 2).log_prob(points(2)), "dim=2"),
        (lambda: cnf.CNF(lambda t, z: z[:, :1], 2).log_prob(points(2)), "shaped like z"),
        (lambda: cnf.CNF(lambda t, z, c: z, 2).log_prob(points(2)), "no context="),
        (lambda: cnf.CNF(mlp(), 3, trace="hutchinson"), "trace must be"),
        (lambda: cnf.CNF(mlp(), 3, solver="tsit5"), "solver must be"),
        (lambda: cnf.CNF(mlp(), 3, t1=0), "t1 must be"),
        (lambda: cnf.CNF(mlp(), 3, memory_budget=0), "memory_budget must be"),
        (lambda: cnf.CNF([], 3), "field must be"),
        (lambda: cnf.MLP(2, activation="relu"), "activation must be one of"),
        (lambda: cnf.MLP(2, 64), "hidden must list"),
        (lambda: cnf.HutchPlusPlus(1), "at least 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_importing_is_lazy_and_names_a_file_that_hides_the_solvers(tmp_path):
    def run(code):
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert run("import cnf, sys; print('torch' in sys.modules)").stdout == "False\n"
    (tmp_path / "solvers.py").touch()
    assert f"{tmp_path / 'solvers.py'} hides" in run("import cnf").stderr
