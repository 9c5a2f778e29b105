import copy

import pytest
import torch

import cnf
from tests.devices import fake_meta_device


def drift(t, x):
    return x - t * x**3


def bowl(x):
    return x.square().sum(-1)


def varying(t, x):
    return x[:, :, None] * x[:, None]


def fokker_planck(diffusion=0.5, **options):
    return lambda: cnf.FokkerPlanck(drift, diffusion, time_points=1, **options)


OBJECTIVES = {
    "matching": fokker_planck(),
    "residual": fokker_planck([[1.0, 0.5], [0.5, 1.0]], residual_weight=1),
    "random directions": fokker_planck([1.0, 0.5], residual_weight=1, directions=1),
    "varying diffusion": fokker_planck(varying, residual_weight=1, directions=1),
    "stationary": fokker_planck(stationary=True),
    "ground state": lambda: cnf.Schrodinger(bowl, masses=[1.0, 2.0]),
    "reverse KL": lambda: cnf.ReverseKL(lambda x: -bowl(x)),
}


def make_flow():
    blocks = [cnf.MLP(2, (4, 4), affine=True) for _ in range(2)]
    return cnf.CNF(blocks, 2, solver=cnf.Solver("midpoint", steps=1))


def with_gradients(objective, flow):
    loss = objective.loss(flow, 5)
    return loss, *torch.autograd.grad(loss, list(flow.parameters()))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_loss_runs_on_the_meta_device(name):
    with fake_meta_device() as device:
        with device:
            flow = make_flow()
        assert {part.device for part in with_gradients(OBJECTIVES[name](), flow)} == {device}


@pytest.mark.gpu
@pytest.mark.parametrize("name", OBJECTIVES)
def test_cuda_matches_the_cpu(name, monkeypatch):
    # The two devices' generators differ, so both take their draws from the CPU's.
    for method in ("normal_", "uniform_", "bernoulli_"):

        def on_the_host(tensor, *args, draw=getattr(torch.Tensor, method), **kwargs):  # noqa: B008
            return tensor.copy_(draw(torch.empty_like(tensor, device="cpu"), *args, **kwargs))

        monkeypatch.setattr(torch.Tensor, method, on_the_host)
    flow, results = make_flow().double(), []
    for each in (copy.deepcopy(flow).cuda(), flow):
        torch.manual_seed(0)
        results.append(with_gradients(OBJECTIVES[name](), each))
    assert results[0][0].is_cuda
    torch.testing.assert_close(*results, check_device=False)
