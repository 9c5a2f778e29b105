"""Fields as users write them, for the benchmarks and the tests."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def with_time(t: Tensor, z: Tensor) -> Tensor:
    return torch.cat([z, t.expand(len(z), 1)], dim=1)


class Residual(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(dim + 1, width), nn.Linear(width, dim)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        h = self.enter(with_time(t, z))
        for block in self.blocks:
            h = h + block(h)
        return self.leave(h)


class Gated(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(dim + 1, 2 * width), nn.Linear(width, dim)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        signal, gate = self.enter(with_time(t, z)).chunk(2, dim=-1)
        return self.leave(torch.tanh(signal) * torch.sigmoid(gate))


class Normed(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(dim + 1, width), nn.Linear(width, dim)
        self.norm = nn.LayerNorm(width)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.leave(F.gelu(self.norm(self.enter(with_time(t, z)))))

    def decomposed(self, t: Tensor, z: Tensor) -> Tensor:
        """The same, for nested autograd, which is wrong through torch's own layer norm."""
        h = self.enter(with_time(t, z))
        h = h - h.mean(-1, keepdim=True)
        h = h / (h.square().mean(-1, keepdim=True) + self.norm.eps).sqrt()
        return self.leave(F.gelu(h * self.norm.weight + self.norm.bias))


class Convolutional(nn.Module):
    """For events `(1, height, width)`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = nn.Conv2d(1, channels, 3, padding=1)
        self.leave = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.leave(F.softplus(self.enter(z) + t.reshape(-1, 1, 1, 1)))


class WithoutRule(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(dim + 1, width), nn.Linear(width, dim)
        self.middle = nn.Linear(width, width)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        h = self.middle(self.enter(with_time(t, z)).tanh()).tanh()
        return self.leave(torch.atan2(h, 2 + h.flip(-1)))


class Untraceable(Gated):
    """Writes into a tensor of its own, which jets cannot follow."""

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        velocity = torch.zeros_like(z)
        velocity[:] = super().forward(t, z)
        return velocity
