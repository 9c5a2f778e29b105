"""Small flows that several tests share."""

import torch
from torch import nn

import cnf

FIXED = cnf.Solver("rk4", steps=2)
TIGHT = cnf.Solver(rtol=1e-10, atol=1e-10)


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mlp(dim=3, hidden=(6, 5), **options):
    """A float64 MLP with weights large enough to bend the density, its affine term included."""
    field = cnf.MLP(dim, hidden, **options).double()
    for weight in field.parameters():
        nn.init.normal_(weight, std=0.45)
    return field


class Scaling(nn.Module):
    def __init__(self, rate=0.5):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(rate, dtype=torch.float64))

    def forward(self, t, z):
        return self.rate * z


def zero_field(t, z):
    return torch.zeros_like(z)


class Wrapped(nn.Module):
    """Hides an MLP from the closed form."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, t, z, context=None):
        return self.inner(t, z, context)
