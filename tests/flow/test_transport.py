from itertools import pairwise

import pytest
import torch
from torch import distributions as D

import cnf
from tests.flows import FIXED, Wrapped, mlp, points
from tests.oracle import assert_close, assert_same_gradients, weight_difference

SOLVER = cnf.Solver(rtol=1e-9, atol=1e-9)
FLOWS = {
    "plain": lambda: cnf.CNF(mlp(2), 2, solver=SOLVER),
    "blocks": lambda: cnf.CNF([mlp(2, (3, 3, 3), affine=True), Wrapped(mlp(2))], 2, solver=SOLVER),
    "base and transform": lambda: cnf.CNF(
        mlp(2),
        2,
        base=D.StudentT(torch.tensor(5.0, dtype=torch.float64)),
        transform=cnf.ColumnTransform.fit(points(9, 2).exp(), lower=[0, -5], whiten=True),
        solver=SOLVER,
    ),
    "nine dimensions": lambda: cnf.CNF(mlp(9, (3,)), 9, solver=SOLVER, memory_budget=30_000),
}


@pytest.mark.parametrize("name", FLOWS)
@pytest.mark.parametrize("hessian", [False, True])
@torch.no_grad()
def test_transport_agrees_with_derivatives(name, hessian):
    flow, times = FLOWS[name](), [0.8, 0.0, 0.5, 0.3]
    z = points(3, *flow.event_shape)
    path = flow.transport(z, times, hessian=hessian)
    t = torch.tensor(times, dtype=torch.float64)[:, None]
    expected = flow.derivatives(path.x, t=t)
    assert_close(path.x, flow.from_base(z.expand_as(path.x), t=t), 1e-6)
    assert_close(path.log_prob, expected.log_prob, 1e-6)
    assert_close(path.score, expected.score, 1e-6)
    if hessian:
        assert_close(path.hessian, flow.log_prob_hessian(path.x, t=t), 1e-6)
    else:
        assert path.hessian is None


@pytest.mark.parametrize("hessian", [False, True])
def test_transport_is_differentiable_in_weights_context_and_times(hessian):
    flow = cnf.CNF([mlp(2, context_dim=1) for _ in range(2)], 2, solver=FIXED)
    z, context = points(3, 2), points(3, 1)
    times = torch.tensor([0.2, 0.9], dtype=torch.float64)

    def loss(times=times, context=context):
        path = flow.transport(z, times, hessian=hessian, context=context)
        return sum(part.square().sum() for part in path if part is not None)

    assert_close(*weight_difference(loss, flow), 1e-6)
    assert torch.autograd.gradcheck(
        loss, (times.clone().requires_grad_(), context.requires_grad_())
    )


def test_fixed_steps_land_on_a_matrix_of_times():
    early, late, z = mlp(2), mlp(2), points(3, 2)
    flow = cnf.CNF([early, late], 2, solver=cnf.Solver("euler", steps=2))
    times = torch.tensor([[0.1, 0.4], [0.6, 0.9]], dtype=torch.float64, requires_grad=True)
    x, expected, knots = z, [], [0.0, *times[0], 0.5, *times[1]]
    for (start, stop), field in zip(pairwise(knots), [early] * 3 + [late] * 2, strict=True):
        x = x + (stop - start) * field(start, x)
        expected.append(x)
    found, expected = flow.transport(z, times).x, torch.stack(expected[:2] + expected[3:])
    assert_close(found, expected)
    assert_same_gradients(found.square().sum(), expected.square().sum(), [times])


@pytest.mark.parametrize(
    "times", [[[0.4, 0.1], [0.6, 0.9]], [[0.6], [0.9]], [[0.1], [1.1]], [[], []]]
)
def test_a_matrix_of_times_must_rise_within_each_block(times):
    with pytest.raises(ValueError, match="one row for each of the flow's 2 blocks"):
        cnf.CNF([mlp(2), mlp(2)], 2, solver=FIXED).transport(points(2), torch.tensor(times))


def test_every_adjoint_serves_transport():
    field, z = mlp(2), points(3, 2)
    solvers = [cnf.Solver(rtol=1e-8, atol=1e-8, adjoint=name) for name in ("backsolve", "direct")]
    losses = [cnf.CNF(field, 2, solver=s).transport(z, [0.4, 1]).score.sum() for s in solvers]
    assert_same_gradients(*losses, list(field.parameters()), 1e-5)


@pytest.mark.parametrize("times", [[], 0.5, [0.5, 2.0], torch.zeros(2, 2)])
def test_bad_times_are_named(times):
    with pytest.raises(ValueError, match=r"t(imes)? must"):
        cnf.CNF(mlp(2), 2).transport(points(2), times)
