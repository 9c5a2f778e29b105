import contextlib
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.testing import assert_close

from solvers import AdjointError, Solver, SolverWarning, solve
from tests.solvers.cases import (
    ADJOINTS,
    Network,
    adaptive_families,
    decay,
    double,
    every_adjoint,
    exact_adjoints,
    finite_difference,
    tight,
)


@pytest.mark.parametrize(
    ("per_sample", "methods"),
    [
        (False, {"tsit5": None, "rk4": 60, "torchdiffeq:dopri5": None, "torchdiffeq:rk4": 60}),
        (True, {"tsit5": None, "dopri5": 24}),
    ],
)
def test_adjoints_agree_with_finite_differences_in_every_input(per_sample, methods):
    field = Network()
    y0, context = (torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    t0 = double([0.1, 1.2] if per_sample else 0.1, grad=True)
    t1 = double([0.9, -0.1] if per_sample else 0.9, grad=True)
    save_at = double([0.7, 0.25], grad=True)
    inputs = [y0, context, t0, t1, save_at, field.inner.bias]

    def loss(solver):
        solution = solve(field, y0, t0, t1, solver, args=(context,), save_at=save_at)
        return solution.y.square().sum() + solution.saved.cumsum(0).sin().sum()

    expected = [finite_difference(lambda: loss(Solver(steps=40)), x) for x in inputs]
    for (method, steps), adjoint in itertools.product(methods.items(), ADJOINTS):
        solver = tight(method, adjoint, steps=steps)
        found = list(torch.autograd.grad(loss(solver), inputs))
        assert_close(found, expected, rtol=1e-5, atol=2e-6, msg=lambda m, s=solver: f"{s}: {m}")


@exact_adjoints
@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4", "bosh3", "tsit5", "dopri5"])
def test_the_derivatives_are_exactly_those_of_the_steps_taken(method, adjoint):
    def outputs(y0, w, t1, save_at):
        solver = Solver(method, steps=2, adjoint=adjoint)
        solution = solve(lambda t, y: torch.sin(w * y + t), y0, 0, t1, solver, save_at=save_at)
        return solution.y, solution.saved

    inputs = [double(x, grad=True) for x in ([[0.3], [-1.0]], 1.5, [1.0, 2.0], [0.7])]
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(outputs, inputs, fast_mode=True)


@exact_adjoints
@adaptive_families
def test_mixed_derivatives_up_to_the_third(method, adjoint):
    y0, w = double([0.8], grad=True), double([1.3], grad=True)
    found = solve(lambda t, y: -w * y**3, y0, 0, 1, tight(method, adjoint, 1e-10)).y
    expected = y0 / torch.sqrt(1 + 2 * w * y0**2)
    for variable in (y0, w, y0):
        found, expected = (
            torch.autograd.grad(x, variable, create_graph=True)[0] for x in (found, expected)
        )
        assert_close(found, expected, rtol=1e-6, atol=0)


@every_adjoint
@given(data=st.data())
def test_any_direction_shape_and_save_times(adjoint, data):
    """y' = w cos(t) y, against its closed form, in value and in every gradient."""
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    batch = data.draw(st.integers(1, 3))
    events = data.draw(st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=1, max_size=3))
    y0 = tuple(torch.randn(batch, *e, dtype=torch.float64, requires_grad=True) for e in events)
    w = double(0.7, grad=True)
    shape = data.draw(st.sampled_from([(), (batch,)]))
    t0 = torch.randn(shape, dtype=torch.float64)
    t1 = t0 + torch.randn(shape, dtype=torch.float64).sign() * (0.2 + torch.rand(shape))
    fractions = data.draw(st.lists(st.sampled_from([0, 0.2, 0.5, 0.9, 1]), max_size=3))
    save_at = t0 + double(fractions).reshape(-1, *[1] * len(shape)) * (t1 - t0)
    moving = [t.requires_grad_() for t in (t0, t1, save_at) if data.draw(st.booleans())]
    solver = tight("tsit5", adjoint, steps=data.draw(st.sampled_from([None, 24])))

    def rows(t, part):
        return t.reshape(-1, *[1] * (part.ndim - 1))

    def f(t, y, w):
        assert t.shape == ((batch, 1) if shape else ())
        return tuple(w * rows(t, part).cos() * part for part in y)

    def exact(t):
        return [part * rows(w * (t.sin() - t0.sin()), part).exp() for part in y0]

    solution = solve(f, y0, t0, t1, solver, args=(w,), save_at=save_at)
    found = [*solution.y, *(part[i] for i in range(len(fractions)) for part in solution.saved)]
    expected = [part for t in (t1, *save_at) for part in exact(t)]
    assert_close(found, expected, rtol=1e-6, atol=1e-7)
    assert [part.shape for part in solution.saved] == [(len(fractions), *part.shape) for part in y0]

    cotangents = [torch.randn_like(part) for part in expected]
    found, expected = (
        torch.autograd.grad(x, [*y0, w, *moving], cotangents, materialize_grads=True)
        for x in (found, expected)
    )
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


@every_adjoint
@adaptive_families
def test_an_empty_span_still_has_gradients_in_time(method, adjoint):
    y0, t0, t1 = double([2.0, 3.0], grad=True), double([0.5, 0.0], grad=True), double(0.5)
    y1 = solve(decay, y0, t0, t1, tight(method, adjoint)).y
    y1.sum().backward()
    assert y1[0].item() == pytest.approx(2, abs=1e-13)
    assert_close(t0.grad, y1.detach())
    assert_close(y0.grad, double([1, math.exp(-0.5)]))


@every_adjoint
@adaptive_families
def test_a_parameter_used_in_only_part_of_the_span(method, adjoint):
    """At w = 0 the state rests, and only the limit on recorded steps resolves the gradient."""
    w = double(0.0, grad=True)

    def f(t, y):
        return w * torch.sin(4 * math.pi * t).pow(4).expand(1) if t > 0.5 else torch.zeros_like(y)

    y1 = solve(f, double([1.0]), 0, 1, tight(method, adjoint), params=[w]).y
    assert torch.autograd.grad(y1, w)[0].item() == pytest.approx(3 / 16, rel=1e-2)


@every_adjoint
def test_backward_after_functional_call_has_returned(adjoint):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.field = Network()

        def forward(self, y0):
            return solve(self.field, y0, 0, 1, tight(adjoint=adjoint)).y.square().sum()

    model, other, y0 = Model(), Model(), torch.randn(3, 2, dtype=torch.float64)
    loss = torch.func.functional_call(model, dict(other.named_parameters()), y0)
    found, expected = (torch.autograd.grad(x, list(other.parameters())) for x in (loss, other(y0)))
    assert_close(found, expected)


@every_adjoint
def test_backward_after_autocast_has_ended(adjoint):
    field, y0 = Network(torch.float32), torch.randn(3, 2)
    solver = Solver("rk4", steps=10, adjoint=adjoint)
    with torch.autocast("cpu", torch.bfloat16):
        rough = solve(field, y0, 0, 1, solver).y
    assert rough.dtype == torch.float32
    found, expected = (
        torch.autograd.grad(y.sum(), field.outer.weight)
        for y in (rough, solve(field, y0, 0, 1, solver).y)
    )
    assert_close(found, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("adjoint", "evaluations", "accepted"),
    [("direct", 0, 0), ("checkpoint", 40, 0), ("backsolve", 41, 10)],
)
def test_backward_statistics(adjoint, evaluations, accepted):
    calls, y0 = [], double([1.0], grad=True)

    def f(t, y):
        calls.append(t)
        return -y * y

    solution = solve(f, y0, 0, 1, Solver("rk4", steps=10, adjoint=adjoint))
    forward = len(calls)
    assert solution.backward_stats.evaluations == 0
    solution.y.backward()
    assert (solution.stats.evaluations, solution.stats.accepted) == (forward, 10)
    assert solution.backward_stats.evaluations == len(calls) - forward == evaluations
    assert solution.backward_stats.accepted == accepted


def cubic(y0, solver):
    return solve(lambda t, y: -(y**3), y0, 0, 1, solver).y.sum()


def cubic_exact(y0):
    return (y0 / torch.sqrt(1 + 2 * y0**2)).sum()


def by_dual_numbers(function):
    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return derivative


TRANSFORMS = {
    "grad": torch.func.grad,
    "jacfwd": torch.func.jacfwd,
    "hessian": torch.func.hessian,
    "vmap of grad": lambda function: torch.vmap(torch.func.grad(function)),
    "dual numbers": by_dual_numbers,
}
every_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


@every_transform
def test_transforms_work_with_fixed_steps(transform):
    y0 = double([0.8, -0.3])
    expected = transform(cubic_exact)(y0)
    assert_close(transform(lambda y: cubic(y, Solver(steps=20, adjoint="direct")))(y0), expected)
    with pytest.warns(SolverWarning, match="whole graph is kept"):
        assert_close(transform(lambda y: cubic(y, Solver(steps=20)))(y0), expected)


@every_transform
@every_adjoint
@pytest.mark.filterwarnings("ignore::solvers.SolverWarning")
@pytest.mark.parametrize(
    ("method", "steps"),
    [("tsit5", None), ("torchdiffeq:dopri5", None), ("torchdiffeq:rk4", 30), ("scipy:RK45", None)],
)
def test_transforms_are_otherwise_right_or_raise(transform, adjoint, method, steps):
    y0 = double([0.8, -0.3])
    vmapped = transform is TRANSFORMS["vmap of grad"]
    if adjoint == "backsolve":
        outcome = pytest.raises(AdjointError, match="'backsolve' does not work under torch")
    elif method == "scipy:RK45":
        outcome = pytest.raises(AdjointError, match="SciPy's methods do not work under torch")
    elif vmapped:
        outcome = pytest.raises(ValueError, match="on the host, which cannot be done under vmap")
    elif method == "torchdiffeq:dopri5":
        outcome = pytest.raises(AdjointError, match="dopri5' does not work under torch")
    else:
        outcome = contextlib.nullcontext()
    with outcome:
        found = transform(lambda y: cubic(y, tight(method, adjoint, steps=steps)))(y0)
        assert_close(found, transform(cubic_exact)(y0), rtol=1e-5, atol=1e-6)


def test_vmap_over_a_parameter_that_reaches_only_one_part():
    def position(stiffness):
        def spring(t, y):
            return y[1], -stiffness * y[0]

        y0, solver = (double([1.0]), double([0.0])), Solver(steps=20, adjoint="direct")
        return solve(spring, y0, 0, 1, solver, save_at=double([0.5])).saved[0][0, 0]

    assert_close(torch.vmap(position)(double([1.0, 4.0])), double([0.5, 1.0]).cos())


@exact_adjoints
def test_a_vectorised_jacobian(adjoint):
    def final(y0):
        return solve(lambda t, y: -(y**3), y0, 0, 1, tight(adjoint=adjoint)).y

    y0 = double([0.8, -0.3])
    found = torch.autograd.functional.jacobian(final, y0, vectorize=True)
    assert_close(found, torch.func.grad(cubic_exact)(y0).diag())

    y1 = final(y0.requires_grad_())
    rows = torch.vmap(lambda row: torch.autograd.grad(y1, y0, row)[0])(torch.eye(2).double())
    assert_close(rows, found)
