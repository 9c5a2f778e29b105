"""What a user would write without the toolkit: nested autograd through torchdiffeq."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torchdiffeq import odeint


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
