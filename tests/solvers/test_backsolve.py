import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from solvers import AdjointError, Backsolve, Solver, SolverWarning, solve
from tests.solvers.cases import Network, decay, double, tight

BACKSOLVE = tight(adjoint="backsolve")


def final(f, solver=BACKSOLVE, **options):
    return solve(f, double([1.0]), 0, 1, solver, **options).y


@pytest.mark.parametrize("kind", ["leaf", "derived", "late", "returned", "module"])
def test_undeclared_tensors_are_refused(kind):
    w, other, layer = double([0.3], grad=True), double([0.1], grad=True), nn.Linear(1, 1).double()
    derived = 2 * w
    fields = {
        "leaf": lambda t, y: w * other * y,
        "derived": lambda t, y: derived * y,
        "late": lambda t, y: (other if 0.4 < t < 0.9 else w) * y,
        "returned": lambda t, y: other,
        "module": lambda t, y: layer(y),
    }
    with pytest.raises(AdjointError, match="args or params"):
        final(fields[kind], params=[w])


def test_a_leaf_that_f_makes_and_keeps_for_itself_is_not_refused():
    kept, w = [], double(0.5, grad=True)

    def force(t, y, w):
        y = y if y.requires_grad else y.detach().requires_grad_()
        kept.append(y)
        return torch.autograd.grad((w * y * y).sum(), y, create_graph=True)[0]

    final(force, args=(w,)).backward()
    assert w.grad.item() == pytest.approx(2 * math.e)


@pytest.mark.parametrize("route", ["params", "args", "both", "repeated"])
def test_sources_that_depend_on_each_other_are_counted_once(route):
    w = double(0.5, grad=True)
    square = w * w
    if route == "params":
        y1 = final(lambda t, y: (w + square) * y, params=[w, square])
    elif route == "args":
        y1 = final(lambda t, y, a, b: (a + b["x"][0]) * y, args=(w, {"x": [square]}))
    elif route == "both":
        y1 = final(lambda t, y, b: (w + (b + square) / 2) * y, args=(square,), params=[w])
    else:
        y1 = final(lambda t, y, a, b: (a + b * w) * y, args=(w, w), params=[w, w])
    in_w, in_square = torch.autograd.grad(y1, [w, square], materialize_grads=True)
    assert in_w.item() == pytest.approx(2 * math.exp(0.75))
    assert in_square.item() == pytest.approx(0 if route == "repeated" else math.exp(0.75))


def test_sources_that_come_from_one_node():
    w = double([0.5, 0.25], grad=True)
    a, b = w.unbind()
    final(lambda t, y: a * b * w[0] * y, params=[a, b, w]).backward()
    assert_close(w.grad, double([0.25, 0.25]) * math.exp(1 / 16))


def test_a_hook_on_a_parameter_runs_once():
    field, calls = Network(), []
    field.inner.bias.register_hook(calls.append)
    solve(field, torch.randn(2, 2).double(), 0, 1, BACKSOLVE).y.sum().backward()
    assert len(calls) == 1


def test_methods_and_arguments_that_are_modules_are_served():
    field, y0 = Network(), torch.randn(2, 2).double()
    results = [
        solve(field, y0, 0, 1, tight()),
        solve(field.forward, y0, 0, 1, BACKSOLVE),
        solve(lambda t, y, net, _: net(t, y), y0, 0, 1, BACKSOLVE, args=(field, None)),
    ]
    expected, *found = (torch.autograd.grad(s.y.sum(), field.inner.weight) for s in results)
    assert_close(found, [expected] * 2)


@pytest.mark.parametrize("variable", ["y0", "w", "t1", "cotangent"])
def test_every_second_derivative_is_refused_even_with_another_path(variable):
    x = {name: double([0.7], grad=True) for name in ("y0", "w", "t1", "cotangent")}
    y1 = solve(lambda t, y, w: -w * y**2, x["y0"], 0, x["t1"], BACKSOLVE, args=(x["w"],)).y
    (first,) = torch.autograd.grad(y1, x["y0"], x["cotangent"], create_graph=True)
    with pytest.raises(AdjointError, match="first derivatives only"):
        torch.autograd.grad(first + x[variable], x[variable])


def backward_steps(adjoint, scale=1.0):
    w = double(1.0, grad=True)
    solver = Solver(adjoint=adjoint)
    solution = solve(
        lambda t, y, w: (w - 1) * torch.cos(60 * t) - y, double([0.0]), 0, 1, solver, args=(w,)
    )
    (scale * solution.y).backward()
    exact = (math.cos(60) + 60 * math.sin(60) - math.exp(-1)) / 3601
    return solution.backward_stats.accepted, abs(w.grad.item() / scale - exact)


def test_without_the_seminorm_the_parameter_integral_is_controlled():
    (few, _), (many, error) = backward_steps("backsolve"), backward_steps(Backsolve(seminorm=False))
    assert few < many
    assert error < 1e-5


def test_the_backward_solve_has_tolerances_of_its_own():
    assert backward_steps(Backsolve(1e-10, 1e-10, seminorm=False))[1] < 1e-9


def test_accuracy_does_not_depend_on_the_scale_of_the_loss():
    options = Backsolve(seminorm=False)
    assert backward_steps(options, 1e-12) == pytest.approx(backward_steps(options), rel=1e-3)


def test_drift_warns_before_it_raises():
    y0 = double([0.0], grad=True)
    solver = Solver("rk4", steps=20, adjoint="backsolve")
    y1 = solve(lambda t, y: -10 * (y - t.cos()), y0, 0, 1, solver).y
    with pytest.warns(SolverWarning, match="drifted"):
        y1.backward()


def test_an_ordinary_solve_is_silent_and_can_be_differentiated_twice_over():
    y0 = torch.randn(20, 2, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        loss = solve(Network(torch.float32), y0, 0, 3, Solver(adjoint="backsolve")).y.sum()
        assert_close(*(torch.autograd.grad(loss, y0, retain_graph=True) for _ in range(2)))


def test_nothing_to_differentiate_gives_no_graph():
    assert not final(decay).requires_grad


@pytest.mark.filterwarnings("ignore::solvers.SolverWarning")
def test_a_random_field_is_refused():
    y0 = torch.ones(5, requires_grad=True)
    y1 = solve(lambda t, y: torch.rand(5) * y, y0, 0, 1, Solver(steps=3, adjoint="backsolve")).y
    with pytest.raises(RuntimeError, match="different result"):
        y1.sum().backward()
