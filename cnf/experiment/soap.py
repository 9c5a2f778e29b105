"""SOAP: Adam in the eigenbases of each weight matrix's gradient statistics.

After Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024). Losses whose noise
vanishes at the solution, as those of PDEs do, are limited by conditioning, which this repairs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

# A short memory lets the steps keep their size while the gradients fall by orders of magnitude.
_MEMORY = 0.95
_REFRESH_EVERY = 20
_LONGEST_SIDE = 256  # A longer side keeps its own axes: its eigenvectors would cost too much.


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: ParamsT, lr: float, momentum: float = 0.9) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    gradient = weight.grad.reshape(len(weight) if weight.ndim else 1, -1)
                    update = _update(self.state[weight], gradient, group["momentum"])
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update.reshape(weight.shape), alpha=-group["lr"])


def _update(state: dict[str, Any], gradient: Tensor, momentum: float) -> Tensor:
    if not state:
        sides = [side for side in (0, 1) if 1 < gradient.shape[side] <= _LONGEST_SIDE]
        state["statistics"] = {s: gradient.new_zeros([gradient.shape[s]] * 2) for s in sides}
        state.update(step=0, bases={}, mean=torch.zeros_like(gradient))
        state["square"] = torch.zeros_like(gradient)
    state["step"] = step = state["step"] + 1
    rotated = _rotate(gradient, state["bases"])
    state["mean"].lerp_(rotated, 1 - momentum)
    state["square"].lerp_(rotated.square(), 1 - _MEMORY)
    correction = (1 - _MEMORY**step) ** 0.5 / (1 - momentum**step)
    scaled = state["mean"] / (state["square"].sqrt() + 1e-12)
    update = _rotate(scaled.mul_(correction), state["bases"], back=True)
    for side, statistic in state["statistics"].items():
        rows = gradient.T if side else gradient
        statistic.addmm_(rows, rows.T, beta=_MEMORY, alpha=1 - _MEMORY)
    if step % _REFRESH_EVERY == 0:
        _refresh(state)
    return update


def _refresh(state: dict[str, Any]) -> None:
    """Move to new eigenbases, and carry Adam's moments over to them."""
    changes = {}
    for side, statistic in state["statistics"].items():
        size = statistic.trace().clamp(min=torch.finfo(statistic.dtype).tiny)
        ridge = torch.eye(len(statistic), dtype=statistic.dtype, device=statistic.device) * 1e-7
        basis = torch.linalg.eigh(statistic / size + ridge).eigenvectors
        changes[side] = state["bases"][side].T @ basis if side in state["bases"] else basis
        state["bases"][side] = basis
    state["mean"] = _rotate(state["mean"], changes)
    state["square"] = _rotate(state["square"], {s: c.square() for s, c in changes.items()})


def _rotate(matrix: Tensor, bases: dict[int, Tensor], *, back: bool = False) -> Tensor:
    if 0 in bases:
        matrix = (bases[0] if back else bases[0].T) @ matrix
    if 1 in bases:
        matrix = matrix @ (bases[1].T if back else bases[1])
    return matrix
