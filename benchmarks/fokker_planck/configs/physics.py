"""The drifts and diffusions that the configs beside this file name."""

import torch
from torch import Tensor

_NOISE = torch.randn(10, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROTATION = torch.linalg.matrix_exp(_NOISE - _NOISE.T)


def duffing(t: Tensor, x: Tensor) -> Tensor:
    position, speed = x.unbind(-1)
    return torch.stack([speed, position - 0.4 * speed - 0.1 * position**3], -1)


def ring(t: Tensor, x: Tensor) -> Tensor:
    turn = torch.cat([x[:, 1:2], -x[:, :1], torch.zeros_like(x[:, 2:])], 1)
    return turn - 4 * x * (x.square().sum(1, keepdim=True) - 1)


def ten_wells(t: Tensor, x: Tensor) -> Tensor:
    rotation = ROTATION.to(x.device, x.dtype)
    y = x @ rotation.T
    return (y - y**3) @ rotation


def reverting(t: Tensor, x: Tensor) -> Tensor:
    return 1 - x


def proportional(t: Tensor, x: Tensor) -> Tensor:
    return 0.32 * x
