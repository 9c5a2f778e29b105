"""Other libraries' flows with their usual settings, and one training loop for them all."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torchdiffeq
import zuko
from torch import Tensor, nn
from torch.nn import functional

_BATCH = 256
_VALIDATION_SHARE = 0.1  # of the time, at most
_CLOSEST_VALIDATIONS = 10  # steps


class ZukoSpline(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.flow = zuko.flows.NSF(dim, transforms=3, hidden_features=(128, 128))

    def forward(self, x: Tensor) -> Tensor:
        return self.flow().log_prob(x)


class ZukoCNF(nn.Module):
    """It trains with Hutchinson's estimate, which gets further in the time than its exact trace."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.flow = zuko.flows.CNF(dim, hidden_features=(128, 128))

    def forward(self, x: Tensor) -> Tensor:
        self.flow.transform.exact = not self.training
        return self.flow().log_prob(x)


class Ffjord(nn.Module):
    """Grathwohl et al. (2019): torchdiffeq's adjoint, dopri5, and one probe for each solve."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dynamics = _FfjordDynamics(dim)

    def forward(self, x: Tensor) -> Tensor:
        axes = torch.eye(x.shape[1])[:, None].expand(-1, *x.shape)
        self.dynamics.probes = torch.randint_like(x, 2)[None] * 2 - 1 if self.training else axes
        start, span = (x, x.new_zeros(len(x))), torch.tensor([0.0, 1.0])
        z, change = torchdiffeq.odeint_adjoint(
            self.dynamics, start, span, method="dopri5", rtol=1e-5, atol=1e-5
        )
        return change[-1] - (z[-1].square() + math.log(2 * math.pi)).sum(1) / 2


class _FfjordDynamics(nn.Module):
    """Two hidden "concatsquash" layers with softplus, and the sum of v' Df v over `probes`."""

    probes: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        shapes = list(pairwise((dim, 128, 128, dim)))
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in shapes)
        self.gates = nn.ModuleList(nn.Linear(1, width) for _, width in shapes)
        self.shifts = nn.ModuleList(nn.Linear(1, width, bias=False) for _, width in shapes)

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        recording, t = torch.is_grad_enabled(), t.reshape(1)
        with torch.enable_grad():
            h = z = state[0] if state[0].requires_grad else state[0].detach().requires_grad_()
            for layer, gate, shift in zip(self.layers, self.gates, self.shifts, strict=True):
                h = layer(h if h is z else functional.softplus(h)) * gate(t).sigmoid() + shift(t)
            products = [
                torch.autograd.grad(h, z, probe, retain_graph=True, create_graph=recording)[0]
                for probe in self.probes
            ]
        return h if recording else h.detach(), (torch.stack(products) * self.probes).sum((0, 2))


class Peer(NamedTuple):
    title: str
    build: Callable[[int], nn.Module]
    """Returns a module that maps rows to log p: exact in `eval()`, and maybe estimated if not."""
    learning_rate: float


PEERS = {
    "zuko-cnf": Peer("zuko CNF", ZukoCNF, 1e-2),
    "ffjord": Peer("FFJORD recipe", Ffjord, 1e-2),
    "zuko-spline": Peer("zuko spline flow", ZukoSpline, 3e-3),
}


def fit(
    peer: Peer, training: Tensor, validation: Tensor, marks: Sequence[float]
) -> list[nn.Module]:
    """Return the best model by validation at each of the times `marks`.

    Adam's rate falls along a cosine until the last one. Validating counts as time.
    """
    torch.manual_seed(0)
    model = peer.build(training.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), peer.learning_rate, fused=True)
    best, best_score, kept = copy.deepcopy(model), -math.inf, []
    began, next_validation, steps = time.monotonic(), 0.0, 0
    for mark in marks:
        while (now := time.monotonic() - began) < mark:
            fall = (1 + math.cos(math.pi * now / marks[-1])) / 2
            optimizer.param_groups[0]["lr"] = peer.learning_rate * fall
            optimizer.zero_grad()
            model.train()(training[torch.randperm(len(training))[:_BATCH]]).mean().neg().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            optimizer.step()
            steps, now = steps + 1, time.monotonic() - began
            if now >= mark or (now >= next_validation and steps >= _CLOSEST_VALIDATIONS):
                if (score := mean_log_prob(model, validation)) > best_score:
                    best_score = score
                    best.load_state_dict(model.state_dict())
                took = time.monotonic() - began - now
                next_validation, steps = now + took / _VALIDATION_SHARE, 0
        kept.append(copy.deepcopy(best))
    return kept


@torch.no_grad()
def mean_log_prob(model: nn.Module, x: Tensor) -> float:
    return float(model.eval()(x).mean())
