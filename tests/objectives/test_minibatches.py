"""Flow matching, and the batches that it shares with likelihood."""

from itertools import permutations

import pytest
import torch
from torch import distributions as D

import cnf
from cnf.objectives.distributed import ProcessGroup
from cnf.objectives.flow_matching import FlowMatching, nearest_pairing
from cnf.objectives.likelihood import Likelihood
from cnf.objectives.minibatches import Rows
from tests.flows import FIXED, mlp, points
from tests.oracle import assert_close


def rows_of(x, context=None):
    return Rows(x, context, x.new_zeros(len(x)))


def seeded():
    return torch.Generator().manual_seed(0)


def test_the_matching_loss_is_least_at_the_known_field_between_two_gaussians():
    start, end, t1 = D.Normal(points(1) * 0 - 1, 0.5), D.Normal(2.0, 1.5), 2.0
    offsets = torch.zeros(2, dtype=torch.float64, requires_grad=True)

    def field(t, y):
        """The field that moves and stretches a Gaussian along the arc, plus a departure."""
        cos, sin = torch.cos(t / t1 * torch.pi / 2), torch.sin(t / t1 * torch.pi / 2)
        variance = cos**2 * start.variance + sin**2 * end.variance
        slope = cos * sin * (end.variance - start.variance) / variance
        centred = y - cos * start.mean - sin * end.mean
        velocity = (cos * end.mean - sin * start.mean + slope * centred) * torch.pi / 2 / t1
        return velocity + offsets[0] + offsets[1] * centred

    flow = cnf.CNF(field, 1, base=start, t1=t1)
    x = end.sample((200_000, 1)).double()
    assert_close(flow.log_prob(x[:9]).detach(), end.log_prob(x[:9, 0]), 1e-3)
    FlowMatching(rows_of(x), rows_of(x), len(x)).loss(flow, seeded(), 0).backward()
    assert offsets.grad.abs().max() < 0.05  # An offset of 0.1 would give 0.8.


def test_the_pairing_is_the_cheapest_that_keeps_each_context_apart():
    x, z, context = points(6, 2), points(6, 2), torch.tensor([[0.0], [1], [0], [1], [0], [2]])
    orders = [list(order) for order in permutations(range(6))]
    allowed = [order for order in orders if torch.equal(context[order], context)]
    for given, choices in ((None, orders), (context, allowed)):
        cheapest = min(choices, key=lambda order: (x - z[order]).square().sum())
        assert nearest_pairing(x, z, given).tolist() == cheapest


def test_a_large_batch_is_paired_in_parts_and_keeps_every_base_sample():
    x, z = points(700, 1), points(700, 1)
    order = nearest_pairing(x, z, None)
    assert order.sort().values.tolist() == list(range(700))
    assert (x - z[order]).square().mean() < 0.1


def test_noise_keeps_the_spread_and_fades_to_none():
    x = points(20_000, 1).sign()
    objective = Likelihood(rows_of(x), rows_of(x), len(x), noise=0.6)
    blurred = objective.batch(seeded(), 0.6).x
    assert float(blurred.var()) == pytest.approx(1, abs=0.02)
    assert float(blurred.pow(4).mean()) == pytest.approx(3 - 2 * 0.8**4, abs=0.1)
    flow = cnf.CNF(mlp(1), 1, solver=FIXED)
    plain = -flow.log_prob(x).mean()
    assert_close(objective.loss(flow, seeded(), 1.0), plain)
    assert (objective.loss(flow, seeded(), 0.0) - plain).abs() > 1e-3


@pytest.mark.parametrize("spent", [0.1, 0.7], ids=["warm start", "likelihood"])
def test_the_parts_of_three_processes_add_up_to_the_loss_of_one(spent):
    rows = rows_of(points(30, 3), points(30, 1).sign())
    flow = cnf.CNF([mlp(context_dim=1), mlp(context_dim=1)], 3, solver=FIXED)
    flow.trace = cnf.Hutchinson(2)
    options = {"noise": 0.3, "warm_start": 0.5, "pairing": "optimal_transport", "kinetic": 0.1}

    def loss(group):
        return Likelihood(rows, rows, 20, **options).loss(flow, seeded(), spent, group)

    assert_close(sum(loss(ProcessGroup(rank, 3)) for rank in range(3)), loss(ProcessGroup()))
