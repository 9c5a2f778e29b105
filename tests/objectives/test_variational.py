import math

import pytest
import torch
from torch import distributions as D

import cnf
from cnf.objectives.reverse_kl import evidence_of, tail_index
from cnf.objectives.tempering import tempered_samples
from cnf.problems.catalog import Harmonic, Hooke
from tests.flows import FIXED, TIGHT, Scaling, points, zero_field
from tests.oracle import assert_close

ACCURATE = cnf.Solver("tsit5", steps=6)


def test_an_exact_ground_state_has_one_local_energy_for_any_masses():
    masses = torch.tensor([1.0, 4.0, 0.3], dtype=torch.float64)
    rates = -(4 * masses).log() / 4  # The variance is 1 / (2 sqrt(m)).
    flow = cnf.CNF(lambda t, z: rates * z, 3, solver=TIGHT)
    found = cnf.Schrodinger(Harmonic(), masses=masses).local_energy(flow, points(2, 4, 3))
    assert_close(found, torch.full((2, 4), Harmonic().ground_energy(masses)).double(), 1e-7)


class HookeGroundState(D.Distribution):
    """The square of (1 + r12 / 2) exp(-(r1^2 + r2^2) / 4), unnormalised."""

    def __init__(self):
        super().__init__(event_shape=torch.Size([6]), validate_args=False)

    def log_prob(self, x):
        return 2 * (1 + (x[:, :3] - x[:, 3:]).norm(dim=1) / 2).log() - x.square().sum(1) / 2


def test_hookes_atom_has_energy_two_everywhere():
    flow = cnf.CNF(zero_field, 6, base=HookeGroundState(), solver=FIXED)
    assert_close(cnf.Schrodinger(Hooke()).local_energy(flow, points(5, 6)), [2] * 5)


def test_masses_broadcast_against_particles():
    atom = cnf.Schrodinger(lambda x: 0 * x.sum((1, 2)), masses=[[1.0], [2.0]])
    flow = cnf.CNF(zero_field, (2, 3), solver=FIXED)
    assert_close(atom.local_energy(flow, torch.zeros(2, 3).double()), 3 / 4 + 3 / 8)
    with pytest.raises(ValueError, match="does not broadcast"):
        atom.local_energy(cnf.CNF(zero_field, 3), points(3))


def value_and_slope(objective, rate, n, **options):
    flow = cnf.CNF(Scaling(rate), 1, solver=ACCURATE)
    loss = objective.loss(flow, n, **options)
    return loss.item(), torch.autograd.grad(loss, flow.field.rate)[0].item()


def test_the_loss_is_the_energy_and_has_its_gradient():
    variance = math.exp(0.2)
    energy, slope = value_and_slope(cnf.Schrodinger(Harmonic()), 0.1, 100_000)
    assert energy == pytest.approx(1 / (8 * variance) + variance / 2, abs=0.01)
    assert slope == pytest.approx(variance - 1 / (4 * variance), abs=0.04)


def test_the_energys_gradient_has_no_variance_at_the_solution():
    found = value_and_slope(cnf.Schrodinger(Harmonic()), -math.log(2) / 2, 3)
    assert found == pytest.approx((0.5, 0), abs=1e-8)


def wide_normal(x):
    return 3 - x.square().sum(-1) / 8


def test_reverse_kl_has_its_value_and_gradient():
    variance, log_z = math.exp(0.2), 3 + math.log(8 * math.pi) / 2
    loss, slope = value_and_slope(cnf.ReverseKL(wide_normal), 0.1, 100_000)
    assert loss == pytest.approx((variance / 4 - 1 - math.log(variance / 4)) / 2 - log_z, abs=0.01)
    assert slope == pytest.approx(variance / 4 - 1, abs=0.02)


@pytest.mark.parametrize("beta", [1.0, 0.4, 0.0])
def test_reverse_kl_has_no_gradient_noise_at_its_aim(beta):
    rate = -math.log(1 - beta + beta / 4) / 2
    assert value_and_slope(cnf.ReverseKL(wide_normal), rate, 3, beta=beta)[1] == pytest.approx(
        0, abs=1e-7
    )


def test_evidence_gives_log_z_and_the_effective_sample_size():
    fit, log_z = cnf.ReverseKL(wide_normal), 3 + math.log(8 * math.pi) / 2
    exact = fit.evidence(cnf.CNF(Scaling(math.log(2)), 1, solver=TIGHT), 50)
    assert exact == pytest.approx((log_z, 0, 50, 50), abs=1e-7)
    rough = fit.evidence(cnf.CNF(Scaling(math.log(4)), 1, solver=ACCURATE), 20_000)
    assert abs(rough.log_z - log_z) < 4 * rough.standard_error < 0.03
    assert rough.effective_sample_size / 20_000 == pytest.approx(7**0.5 / 4, abs=0.02)


def test_the_tail_index_is_that_of_pareto_weights():
    assert tail_index(0.7 * torch.empty(100_000).exponential_()) == pytest.approx(0.7, abs=0.07)


@pytest.mark.parametrize("dim", [1, 10])
def test_an_error_bar_on_log_z_holds_or_is_withheld(dim):
    """Standard normal samples weigh for a normal target of another mean and scale, with Z = 1."""
    misses, given = [], {}
    for mean in (0.0, 0.3, 1.0, 4.0):
        for scale in (0.05, 0.7, 1.1, 1.5, 3.0):
            z = torch.randn(10, 4096, dim)
            log_weights = (D.Normal(mean, scale).log_prob(z) - D.Normal(0, 1).log_prob(z)).sum(-1)
            found = [evidence_of(row) for row in log_weights]
            misses += [abs(e.log_z) / e.standard_error for e in found]
            given[mean, scale] = sum(math.isfinite(e.standard_error) for e in found)
    assert max(misses) < 4
    assert given[0.0, 1.1] == 10
    assert given[4.0, 0.7] == given[0.0, 3.0] == 0


@pytest.mark.parametrize("offset", [0.0, -1e18, 1e30])
def test_a_constant_in_the_log_weights_leaves_their_effective_number(offset):
    log_weights = torch.tensor([0.0, -math.inf]).repeat(200) + offset
    assert evidence_of(log_weights).effective_sample_size == pytest.approx(200)


def test_tempering_finds_log_z_and_the_shares_of_far_modes():
    modes = D.Normal(torch.tensor([[-6.0], [6.0]]).expand(2, 4), 0.5)

    def log_density(x):  # The masses are 1 and 3.
        return (modes.log_prob(x[:, None]).sum(-1) + torch.tensor([1, 3]).log()).logsumexp(1)

    generator = torch.Generator().manual_seed(0)
    x, log_z = tempered_samples(log_density, torch.zeros(4), torch.full((4,), 6.0), 4096, generator)
    assert log_z == pytest.approx(math.log(4), abs=0.2)
    assert (x[:, 0] > 0).float().mean() == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize("objective", [cnf.Schrodinger(torch.sin), cnf.ReverseKL(torch.sin)])
def test_a_function_of_the_wrong_shape_is_named(objective):
    with pytest.raises(ValueError, match=r"must return a tensor of shape \(4,\)"):
        objective.loss(cnf.CNF(Scaling(), 2, solver=FIXED), 4)
