"""One step of the optimiser, on a gradient that all processes share."""

import math

import torch
from torch import Tensor

from cnf._torch_compat import foreach_mul_, foreach_norm
from cnf.errors import InputError
from cnf.experiment import processes
from cnf.experiment.checkpoints import State
from cnf.experiment.optimizers import Optimizer
from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from cnf.objectives.distributed import PeerError, ProcessGroup
from solvers import AdjointError, SolverError

_GRADIENT_NORM_LIMIT = 10.0


class BadBatchError(Exception):
    """A batch that gave no usable gradient. Every process of a team raises it, or none does."""


class Descent:
    def __init__(
        self,
        flow: CNF,
        objective: Objective,
        optimizer: Optimizer,
        generator: torch.Generator,
        team: ProcessGroup,
    ) -> None:
        self.flow, self.objective, self.team = flow, objective, team
        self.weights = optimizer.weights
        self._optimizer, self._generator = optimizer, generator

    def step(self, learning_rate: float, spent: float) -> float:
        """Move the weights and return the batch's loss, or leave them and raise."""
        loss, gradients = self.differentiate(spent)
        value = clip(loss, gradients)
        self._optimizer.step(gradients, learning_rate)
        return value

    def differentiate(self, spent: float) -> tuple[Tensor, list[Tensor]]:
        """Return a whole batch's loss, and its gradient in each weight.

        The sum over processes is explicit, since most objectives never call the flow's `forward`.
        """
        for weight in self.weights:
            weight.grad = None
        try:
            loss = self.objective.loss(self.flow, self._generator, spent, self.team)
            loss.backward()
            self.team.confirm(loss, failed=False)
        except SolverError as error:
            self.team.confirm(self.weights[0], failed=True)
            self._draw_in_step()
            raise BadBatchError(f"the solver failed ({type(error).__name__})") from None
        except PeerError:
            self._draw_in_step()
            raise BadBatchError("the solver failed in another process") from None
        except AdjointError as error:
            raise InputError(f"solver.adjoint does not suit this training. {error}") from None
        loss = loss.detach()
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        processes.add_up(self.team, [loss, *gradients])
        return loss, gradients

    def forget(self) -> None:
        """Drop what the optimiser has learnt of the gradients."""
        self._optimizer.reset()

    def state_dict(self) -> State:
        return {
            "weights": self.flow.state_dict(),
            "optimizer": {"steps": self._optimizer.steps, "moments": self._optimizer.moments},
            "generator": self._generator.get_state(),
            "objective": self.objective.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.flow.load_state_dict(state["weights"])
        self._optimizer.steps, device = state["optimizer"]["steps"], self.weights[0].device
        self._optimizer.moments = [
            {name: value.to(device) for name, value in moments.items()}
            for moments in state["optimizer"]["moments"]
        ]
        self._generator.set_state(state["generator"])
        self.objective.load_state_dict(state["objective"])

    def _draw_in_step(self) -> None:
        """A process that failed early has made fewer random draws than the others."""
        self._generator.set_state(processes.from_leader(self.team, self._generator.get_state))


def clip(loss: Tensor, gradients: list[Tensor]) -> float:
    """Limit the gradient's norm and return the loss as a number, if both are finite."""
    norm = torch.stack(foreach_norm(gradients)).norm()
    value, size = torch.stack([loss, norm]).tolist()  # the step's one host read
    if not math.isfinite(value):
        raise BadBatchError("the loss was not finite")
    if not math.isfinite(size):
        raise BadBatchError("the gradient was not finite")
    if size > _GRADIENT_NORM_LIMIT:
        foreach_mul_(gradients, _GRADIENT_NORM_LIMIT / size)
    return value
