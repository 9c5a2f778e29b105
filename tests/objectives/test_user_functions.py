"""Functions of the user's that write to their arguments, call autograd or take only one time."""

import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as D

import cnf
from tests.flows import FIXED, mlp, points
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Jets")


def seeded():
    return torch.Generator().manual_seed(1)


def careless(function, spoil):
    """Return the same function, which works in its arguments' memory and leaves it spoilt."""

    def wrapped(*arguments):
        result = function(*(argument.mul_(2).clone() / 2 for argument in arguments))
        for argument in arguments:
            spoil(argument)
        return result

    return wrapped


class Stretch(D.Transform):
    domain = codomain = D.constraints.real
    bijective = True

    def __init__(self, wrap):
        super().__init__()
        self._call, self._inverse = wrap(lambda y: y.sinh()), wrap(lambda x: x.asinh())
        self.log_abs_det_jacobian = wrap(lambda y, x: y.cosh().log() + 0 * x)


def everything(wrap):
    """Return each of the library's uses of a user's function, with all those functions wrapped."""
    torch.manual_seed(0)
    net, x, context, times = mlp(2, (4,)), points(5, 2), points(5, 1), torch.rand(5).double()
    base = D.Normal(points(2), 1.0)
    base.log_prob = wrap(base.log_prob)
    timed, conditioned = wrap(net), wrap(lambda t, z, c: net(t, z) * c)
    flow = cnf.CNF(lambda t, z: timed(t, z), 2, base=base, transform=Stretch(wrap), solver=FIXED)
    drift, diffusion = wrap(lambda t, x: t - x.sin()), wrap(lambda t, x: 1 + t + x.tanh() ** 2)
    bowl = wrap(lambda x: (x - 1).square().sum(-1) + x[:, 0].sin())

    def trained(equation, **options):
        loss = equation.loss(flow, 4, generator=seeded(), **options)
        return loss, torch.autograd.grad(loss, list(net.parameters()))

    def evolving(**options):
        return cnf.FokkerPlanck(drift, diffusion, time_points=1, **options)

    def given_context(solver):
        flow = cnf.CNF(lambda t, z, c: conditioned(t, z, c), 2, solver=solver)
        return flow.log_prob(x, t=times, context=context)

    uses = {
        "reverse KL": lambda: trained(cnf.ReverseKL(bowl), beta=0.5),
        "evidence": lambda: cnf.ReverseKL(bowl).evidence(flow, 8, generator=seeded())[:1],
        "ground state": lambda: trained(cnf.Schrodinger(bowl)),
        "local energy": lambda: cnf.Schrodinger(bowl).local_energy(flow, x),
        "matching": lambda: trained(evolving()),
        "stationary": lambda: trained(evolving(stationary=True)),
        "residual": lambda: evolving().residual(flow, x, times),
        "simulate": lambda: evolving().simulate(x, [0.1], generator=seeded()),
        "derivatives": lambda: tuple(flow.derivatives(x, t=times)),
        "samples": lambda: flow.rsample_and_log_prob(3, generator=seeded()),
        "transport": lambda: flow.transport(x, [0.5])[:3],
        "context": lambda: [given_context(solver) for solver in (FIXED, cnf.Solver())],
        "laplacian": lambda: cnf.laplacian(bowl, x),
        "diagonal": lambda: cnf.jacobian_diagonal(wrap(torch.sin), x),
    }
    return uses, [x, context, times]


SPOILERS = [lambda x: x.sub_(1), lambda x: x.mul_(-3), lambda x: x.__setitem__(..., 7.0)]


@pytest.mark.parametrize("use", everything(lambda function: function)[0])
@settings(max_examples=3)
@given(st.sampled_from(SPOILERS))
def test_writing_to_arguments_changes_nothing(use, spoil):
    (clean, before), (spoilt, after) = map(everything, (lambda f: f, lambda f: careless(f, spoil)))
    torch.testing.assert_close(spoilt[use](), clean[use]())
    torch.testing.assert_close(after, before)


def test_a_function_may_reuse_the_memory_of_its_result():
    x, buffer = points(50, 1), torch.empty(10**5, 1, dtype=torch.float64)

    def reusing(t, x):
        result = -x + t
        return result if result.requires_grad else buffer[: len(x)].copy_(result)

    found, expected = (
        (
            cnf.CNF(function, 1, solver=FIXED).from_base(x),
            cnf.FokkerPlanck(function, 1.0).simulate(x, [0.5], generator=seeded()),
        )
        for function in (reusing, lambda t, x: -x + t)
    )
    torch.testing.assert_close(found, expected)


def downhill(t, x):
    return -torch.autograd.grad(x.cos().sum(), x, create_graph=True)[0]


def downhill_from_a_leaf(t, x):
    return downhill(t, x.requires_grad_())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [downhill, downhill_from_a_leaf])
def test_a_function_may_call_autograd_in_any_mode(function, mode):
    x, other = points(4, 2), cnf.CNF(mlp(2), 2, solver=FIXED)

    def results(function):
        flow, pde = cnf.CNF(function, 2, solver=FIXED).double(), cnf.FokkerPlanck(function, 0.5)
        atom = cnf.Schrodinger(lambda x: function(0, x).sum(1))
        return (
            *(flow.sample(3, generator=seeded()), flow.from_base(x), flow.velocity(x)),
            *(flow.log_prob(x), flow.score(x), atom.loss(other, 4, generator=seeded())),
            *(pde.loss(other, 4, generator=seeded()), pde.residual(other, x)),
            pde.simulate(x, [0.1], generator=seeded()),
        )

    with mode():
        torch.testing.assert_close(results(function), results(lambda t, x: x.sin()))
        adaptive = cnf.CNF(function, 2).from_base(x.sigmoid())
    assert_close(adaptive, 2 * ((x.sigmoid() / 2).tan() * math.e).atan(), 1e-4)


def test_a_field_that_calls_autograd_has_the_gradient_of_its_samples():
    scale, z = torch.tensor(0.7, dtype=torch.float64, requires_grad=True), points(4, 2)

    def field(t, z):
        return torch.autograd.grad(scale * z.square().sum() / 2, z, create_graph=True)[0]

    for adjoint in ("direct", "checkpoint"):
        x = cnf.CNF(field, 2, solver=cnf.Solver(rtol=1e-9, atol=1e-9, adjoint=adjoint)).from_base(z)
        assert_close(torch.autograd.grad(x.sum(), scale)[0], math.exp(0.7) * z.sum(), 1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x: x * t.view(1, 1),
        lambda t, x: x * math.sin(t),
        lambda t, x: x * 2 if t > 0.5 else x * 3,
        lambda t, x: x * t.expand(len(x))[:, None],
    ],
)
def test_a_function_of_one_shared_time_is_told_of_the_times(function):
    plain, flow = cnf.FokkerPlanck(lambda t, x: -x, 1.0), cnf.CNF(mlp(2), 2, solver=FIXED)
    own = cnf.CNF(function, 2, solver=FIXED).double()
    assert own.log_prob(points(3, 2)).isfinite().all()
    for name, pde, used in [
        ("field", plain, own),
        ("drift", cnf.FokkerPlanck(function, 1.0), flow),
        ("diffusion", cnf.FokkerPlanck(plain.drift, function), flow),
    ]:
        with pytest.raises(ValueError, match=f"The {name} takes only one shared t, .* own times"):
            pde.loss(used, 3)


@pytest.mark.parametrize("one", [torch.mean, torch.max, lambda t: t.flatten()[0]])
def test_a_field_that_takes_one_time_for_all_is_refused_only_where_they_differ(one):
    flow, x = cnf.CNF(lambda t, z: one(t) * z, 2), points(3, 2)
    assert_close(flow.log_prob(x, t=torch.full((3,), 0.5)), flow.log_prob(x, t=0.5), 1e-4)
    with pytest.raises(ValueError, match="the other points' times"):
        flow.log_prob(x, t=torch.tensor([0.9, 0.2, 0.5]))


@pytest.mark.parametrize(
    "hidden",
    [
        lambda t, x: 2 + x.detach().sin(),
        lambda t, x: torch.from_numpy(2 + x.detach().numpy() ** 2),
        lambda t, x: 2 + torch.autograd.grad(x.requires_grad_().cos().sum(), x)[0],
    ],
)
def test_coefficients_that_hide_their_derivatives_give_no_residual(hidden):
    flow, x = cnf.CNF(mlp(2), 2, solver=FIXED), points(5, 2)
    for name, pde in [
        ("drift", cnf.FokkerPlanck(hidden, 1.0)),
        ("diffusion", cnf.FokkerPlanck(lambda t, x: -x, hidden)),
    ]:
        with pytest.raises(cnf.DerivativeError, match=f"The {name} changes with its input"):
            pde.residual(flow, x)


def assert_gradient_of_differences(equation_of, dim):
    flow, value = cnf.CNF(mlp(dim, (3,)), dim, solver=FIXED), points(2).abs() + 0.5

    def loss(parameters):
        return equation_of(*parameters).loss(flow, 6, generator=seeded())

    differences = [(loss(value + h) - loss(value - h)) / 2e-6 for h in 1e-6 * torch.eye(2).double()]
    weights = list(flow.parameters())
    expected = torch.autograd.grad(loss(value), weights)
    gradient, *found = torch.autograd.grad(loss(value.requires_grad_()), [value, *weights])
    assert_close(gradient, torch.stack(differences).detach(), 1e-6)
    torch.testing.assert_close(found, list(expected))


@pytest.mark.parametrize("stationary", [True, False])
@pytest.mark.parametrize("varying", [True, False])
@pytest.mark.parametrize(
    ("dim", "options"),
    [(2, {}), (2, {"robust": False}), (2, {"residual_weight": 2}), (9, {"residual_weight": 1})],
)
def test_a_drift_and_a_diffusion_get_their_gradients(dim, options, varying, stationary):
    def equation_of(rate, level):
        return cnf.FokkerPlanck(
            lambda t, x: -(rate * x).sin(),
            (lambda t, x: 2 + (level * x).sin()) if varying else level,
            stationary=stationary,
            time_points=1,
            **options,
        )

    assert_gradient_of_differences(equation_of, dim)


def test_a_stationary_drift_gets_its_gradient_with_random_directions():
    def equation_of(rate, shift):
        return cnf.FokkerPlanck(lambda t, x: shift - rate * x, 1.0, stationary=True, directions=2)

    assert_gradient_of_differences(equation_of, 3)


def test_a_potential_and_masses_get_their_gradients():
    def equation_of(stiffness, mass):
        return cnf.Schrodinger(lambda x: stiffness * x.square().sum(1), masses=mass)

    assert_gradient_of_differences(equation_of, 2)


def test_ones_own_loop_sees_a_nan_and_an_exception_as_they_are():
    flow = cnf.CNF(mlp(2), 2, solver=FIXED)
    assert cnf.Schrodinger(lambda x: x.sum(1) * math.nan).loss(flow, 4).isnan()
    with pytest.raises(ZeroDivisionError):
        cnf.ReverseKL(lambda x: 1 / 0).loss(flow, 4)


@pytest.mark.parametrize("labels", [torch.arange(5), torch.arange(5.0)])
@pytest.mark.parametrize(
    "field",
    [
        cnf.MLP(2, (4,), context_dim=1),
        lambda t, z, c: torch.cat([z, c], 1) @ torch.ones(3, 2),
        lambda t, z, c: z * torch.ones(5, 2)[c],
    ],
)
def test_labels_without_an_axis_of_features_are_named(field, labels):
    with pytest.raises(ValueError, match=r"context has shape \(5,\).*context\[..., None\]"):
        cnf.CNF(field, 2).log_prob(torch.randn(5, 2), context=labels)


def test_labels_that_pass_for_features_warn_and_one_hot_labels_serve():
    flow, x, labels = (
        cnf.CNF(cnf.MLP(2, (4,), context_dim=3), 2),
        torch.randn(3, 2),
        torch.arange(3),
    )
    with warnings.catch_warnings(action="error"):
        found = flow.log_prob(x, context=torch.nn.functional.one_hot(labels))
    assert torch.equal(found, flow.log_prob(x, context=torch.eye(3)))
    with pytest.warns(UserWarning, match="last axis counts as features"):
        flow.log_prob(x, context=labels)
