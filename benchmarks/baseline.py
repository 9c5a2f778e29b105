"""What a user would write without the toolkit, and a fair way to time it beside the toolkit."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torchdiffeq import odeint

HEADER = "| Case | Job | Toolkit, ms | Nested autograd, ms | Speed-up |\n" + "| --- " * 5 + "|"


def diagonal(y: Tensor, x: Tensor, *, create_graph: bool) -> Tensor:
    """Sum each output's derivative in its own input, with one reverse pass for each."""
    total = x.new_zeros(len(x))
    for index, column in enumerate(y.flatten(1).unbind(1)):
        (row,) = torch.autograd.grad(column.sum(), x, retain_graph=True, create_graph=create_graph)
        total = total + row.flatten(1)[:, index]
    return total


def nested_laplacian(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        return diagonal(gradient, x, create_graph=create_graph)


def nested_log_prob(field: Callable[[Tensor, Tensor], Tensor], x: Tensor, steps: int) -> Tensor:
    """A flow's log-density through torchdiffeq's RK4, for an x that requires gradients."""

    def dynamics(t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        velocity = field(t, state[0])
        return velocity, diagonal(velocity, state[0], create_graph=True)

    times = torch.linspace(1, 0, steps + 1, device=x.device)
    z, change = odeint(dynamics, (x, x.new_zeros(len(x))), times, method="rk4")
    return change[-1] - (z[-1].square() + math.log(2 * math.pi)).flatten(1).sum(1) / 2


def best_times(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that a busy spell on the machine slows them alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(map(sum, rounds)) < 2:
        rounds.append([])
        for job in jobs:
            start = time.perf_counter()
            job()
            rounds[-1].append(time.perf_counter() - start)
    return [min(times) for times in zip(*rounds, strict=True)]


def compare(case: str, module: nn.Module, *contenders: Callable[[], Tensor]) -> None:
    """Print rows for the toolkit's Laplacians and nested autograd's, if they agree."""

    def value(laplacians: Callable[[], Tensor]) -> Tensor:
        with torch.no_grad():
            return laplacians()

    def train(laplacians: Callable[[], Tensor]) -> Tensor:
        loss = laplacians().square().mean()
        return torch.autograd.grad(loss, list(module.parameters()), allow_unused=True)[0]

    for job in (value, train):
        found, expected = map(job, contenders)
        if not (found - expected).norm() <= 2e-3 * expected.norm():
            raise SystemExit(f"The toolkit and nested autograd disagree on {case}, {job.__name__}.")
        ours, theirs = best_times(*(partial(job, each) for each in contenders))
        times = f"{ours * 1e3:.0f} | {theirs * 1e3:.0f} | {theirs / ours:.1f}"
        print(f"| {case} | {job.__name__} | {times} |", flush=True)
