"""The user's own loss(flow, batch), as an objective on rows of data or on the flow alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.user_functions import blamed
from cnf.errors import FunctionError
from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.objectives.base import Batch, Equation
from cnf.objectives.distributed import SINGLE_PROCESS, ProcessGroup
from cnf.objectives.minibatches import Redraw, RowObjective, Rows
from cnf.seeds import seed_from, seeded

# What the loss solves is not known. These say whether the flow's back end builds quickly.
_JOBS = (Job("log_prob", gradients=True),)
_FEWEST_VALIDATION_BATCHES = 4  # for a standard error


@dataclass(frozen=True)
class OwnBatch:
    """The batch that the user's loss gets. Among several processes, it is this one's share."""

    size: int
    generator: torch.Generator
    progress: float
    """The fraction of the training that is over, and 1 in validation."""
    x: Tensor | None = None
    context: Tensor | None = None
    weights: Tensor | None = None
    t: Tensor | None = None


class OwnLoss(Equation):
    """The user's loss(flow, batch). If it is a module, the flow holds it as `flow.loss`."""

    def __init__(self, function: Callable[[CNF, OwnBatch], Tensor], batch_size: int) -> None:
        self.function, self.batch_size = function, batch_size

    def __call__(self, flow: CNF, batch: Batch, rows: Rows | None = None) -> Tensor:
        """Return this process's mean loss, on its share of the batch's `rows`.

        Torch's global generator is seeded for the call, so a loss that draws from it repeats too.
        """
        assert batch.generator is not None
        own, device = batch.group.rows(batch.size), batch.generator.device
        seed, given = _next_seed(batch.generator, batch.group.rank), dict[str, Any]()
        if rows is not None:
            x, context, _, weights, t = (None if u is None else u[own].clone() for u in rows)
            weights = rows.x.new_ones(batch.share_size) if weights is None else weights
            given = {"x": x, "context": context, "weights": weights, "t": t}
        generator = torch.Generator(device).manual_seed(seed)
        share = OwnBatch(batch.share_size, generator, batch.progress, **given)
        # Even validation records, for a loss that calls autograd itself.
        with seeded(seed ^ 1, device), torch.enable_grad(), blamed("objective.loss(flow, batch)"):
            loss = getattr(flow, "loss", self.function)(flow, share)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            got = type(loss).__name__
            got = f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else got
            raise FunctionError(
                f"objective.loss returned {got}; make it return a scalar tensor, such as a mean."
            )
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise FunctionError(
                "objective.loss has no gradient in the flow's weights; compute it from the flow "
                "that it is given, by rsample or from_base rather than sample, and detach less."
            )
        return loss.reshape(()).to(next(flow.parameters()).dtype)

    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        return self(flow, batch).expand(batch.share_size)

    def _validation_losses(self, flow: CNF, n: int, generator: torch.Generator) -> Tensor:
        """Return the loss of each of enough batches to hold n samples."""
        count = max(math.ceil(n / self.batch_size), _FEWEST_VALIDATION_BATCHES)
        batch = Batch(self.batch_size, generator)
        return torch.stack([self(flow, batch).detach() for _ in range(count)])

    def _jobs(self, *, training: bool) -> tuple[Job, ...]:
        return _JOBS

    def _loss_scale(self, loss: float) -> float:
        return max(1.0, abs(loss) / 100)


class OwnRowLoss(RowObjective):
    """The user's loss on rows in the table's units, which are drawn evenly with their weights."""

    margin, warm_up, draws_by_weight = 1.0, 0.0, False
    loss_jobs = validation_jobs = _JOBS

    def __init__(
        self,
        training: Rows,
        validation: Rows,
        batch_size: int,
        redraw: Redraw | None = None,
        *,
        loss: Callable[[CNF, OwnBatch], Tensor],
    ) -> None:
        super().__init__(training, validation, batch_size, redraw)
        self.own = OwnLoss(loss, self.batch_size)

    def loss(
        self,
        flow: CNF,
        generator: torch.Generator,
        progress: float,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Tensor:
        batch = Batch(self.batch_size, generator, group, progress=progress)
        return self.own(flow, batch, self.batch(generator)) * (batch.share_size / batch.size)

    def validation_losses(self, flow: CNF) -> Tensor:
        return self.batch_losses(flow, self.validation)

    def batch_losses(self, flow: CNF, rows: Rows) -> Tensor:
        """Return the loss of each batch of these rows, with the same random numbers every time."""
        total, generator = len(rows.x), torch.Generator(rows.x.device).manual_seed(0)
        count = math.ceil(total / self.batch_size)
        losses = []
        for part in torch.arange(total, device=rows.x.device).tensor_split(count):
            loss = self.own(flow, Batch(len(part), generator), rows.take(part))
            losses.append(loss.detach() * (len(part) * count / total))
        return torch.stack(losses)

    def ignores_weights(self, flow: CNF) -> bool:
        """Whether the loss of a batch stays the same when its rows' weights change."""
        rows = self.training.take(slice(self.batch_size))
        ramp = torch.linspace(0.1, 1.9, len(rows.x)).to(rows.x)
        return torch.equal(
            *(self.batch_losses(flow, rows._replace(weights=each)) for each in (ramp, None))
        )

    def loss_scale(self, loss: float) -> float:
        return self.own._loss_scale(loss)


def _next_seed(generator: torch.Generator, rank: int) -> int:
    """Return a seed for this process, and move the generator on. No device is waited for."""
    # The last bit is flipped for the global generator's seed, so ranks are two apart.
    seed = seed_from(generator.get_state()) + 2 * rank
    torch.rand(1, generator=generator, device=generator.device)
    return seed
