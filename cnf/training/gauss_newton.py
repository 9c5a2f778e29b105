"""Levenberg-Marquardt steps on per-sample Jacobians, and what the trainers that take them share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from cnf.calculus.weight_jacobian import Matrices
from cnf.config.root import Config
from cnf.fields.box import closed_axes
from cnf.fields.embedding import Embedding
from cnf.fields.taped_mlp import TapedMLP, initial_weights, widened, widths_of
from cnf.flow.model import CNF
from cnf.objectives.distributed import SINGLE_PROCESS, ProcessGroup
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.progress import Report
from cnf.training import distributed
from cnf.training.base import CheckpointHook, Status, Trainer, restore_generator
from cnf.training.fused_mlp import FusedMLP
from cnf.training.schedule import Budget

Residuals = Callable[[TapedMLP], Tensor]
"""Gives a field's residuals, `(batch, m)`, on this process's share of a batch."""

# The work at `train.effort: 1`, in the units of `step_cost`. Beyond a few dimensions, it grows.
_WORK, _FEW_DIMENSIONS = 45.0, 6
_TRIALS = 6
_GROWTH, _MOST_WEIGHTS = 1.3, 3000


class GaussNewtonTrainer(Trainer):
    """Fits a `TapedMLP` to a Fokker-Planck equation, in rounds of a few damped steps.

    Its budget is an amount of work that is counted, not timed, so that a seed repeats. A subclass
    does one round in `_round`, and names the attributes that a checkpoint holds in `_STATE`.
    """

    _STATE: ClassVar[tuple[str, ...]] = (
        *("step", "finished", "log", "weights", "damping", "solver_steps", "work"),
    )
    weights: Matrices
    embedding: Embedding | None = None
    """In a box, the curves of the chart that is being fitted in."""

    def __init__(
        self, pde: FokkerPlanck, start: CNF, config: Config, budget: Budget, group: ProcessGroup
    ) -> None:
        """`start` is a flow with the problem's base, bounds and span."""
        super().__init__(budget, group)
        self.pde, self.start, self.config = pde, start, config
        self.like = next(start.parameters()).new_empty(0, *start.event_shape)
        self.generator = torch.Generator(self.like.device).manual_seed(config.seed)
        model, space = config.model, start.space
        inputs = self.like.shape[1] + (0 if space is None else sum(space.periodic))
        first = model.hidden, model.time_degree, self.like, inputs
        self.damping, self.solver_steps, self.work = 1e-2, 1, 0.0
        self._clocked_from = budget.elapsed, 0.0
        with torch.no_grad():
            self._initial_loss = float(pde.loss(start, 16, generator=self.generator))
        self.weights = initial_weights(*first, self.generator)

    @abstractmethod
    def _round(self, work_left: float) -> bool:
        """Do the next round, and say whether the training is over."""

    @abstractmethod
    def _cauchy_scale(self, usual: float) -> float:
        """Return the size beyond which residuals lose their pull, from their typical one."""

    @abstractmethod
    def _progress(self) -> tuple[float, str]:
        """Return the fraction that is done, and a few words for the progress bar."""

    def fit(
        self, report: Report, checkpoint: CheckpointHook, must_stop: Callable[[], bool]
    ) -> Status:
        self._clocked_from = self.budget.elapsed, self.work
        try:
            while not self.finished:
                report(*self._progress())
                left, stop = distributed.agree(
                    self.group, self._work_left(), must_stop(), self.like.device
                )
                if stop:
                    checkpoint(self, now=True)
                    return "interrupted"
                self.finished = self._round(left)
                checkpoint(self, now=self.finished)
        except KeyboardInterrupt:
            if self.group.size > 1:
                raise  # The others are in the middle of an exchange.
            return "interrupted"  # within a round, so the last checkpoint has to do
        return "finished"

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STATE} | {
            "generator": self.generator.get_state(),
            "budget": self.budget.state_dict(),
            "limits": self._limits(),
            "initial_loss": self.initial_loss(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["finished"] and state["limits"] != self._limits():
            return  # The work was shared out for the old budget, so a new one starts again.
        for name in self._STATE:
            setattr(self, name, _on_device(state[name], self.like.device))
        restore_generator(self.generator, state["generator"])
        self.budget.load_state_dict(state["budget"])

    def initial_loss(self, state: dict[str, Any] | None = None) -> float:
        return state["initial_loss"] if state else self._initial_loss

    def limit_reached(self) -> str:
        return "seconds" if self.budget.seconds else "steps" if self.budget.steps else "effort"

    def field(self, weights: Matrices, *, recording: bool = False) -> TapedMLP:
        return (FusedMLP if self._fused else TapedMLP)(weights, self.embedding, recording=recording)

    def step_cost(self, weights: Matrices, batch: int, outputs: int, rows: float = 1) -> float:
        """Return about how many seconds of one core a step takes, with `rows` for each point."""
        count, passes = count_weights(weights), (4 * self.solver_steps + 1) * (1 + outputs)
        space = self.start.space
        a_pass = 9e-4 + 4.3e-8 * batch * rows * sum(widths_of(weights))
        solves = passes * a_pass * (1 + (len(closed_axes(space)) / 2 if space else 0))
        if self._fused:  # Putting the Jacobian together then takes as long as its solves.
            solves = min(solves, solves / 2.5 + 1e-2 + 1.5e-8 * batch * outputs * count)
        return solves + (2e-11 * batch * outputs + 2.5e-11 * count) * count**2

    def wider(self) -> Matrices | None:
        """Return the same field with more hidden units, unless it has enough weights."""
        widths = [math.ceil(_GROWTH * width) for width in widths_of(self.weights)]
        grown = widened(self.weights, widths, self.generator)
        most = _MOST_WEIGHTS * self.config.train.effort**0.5
        return grown if count_weights(grown) <= most else None

    def least_squares_step(
        self, residuals: Residuals, null_space_move: Matrices | None = None
    ) -> float:
        """Take one step on the Cauchy loss of some residuals, and return that loss afterwards."""
        field = self.field(self.weights, recording=True)
        errors = residuals(field)
        sizes = errors.detach().norm(dim=1)
        sound = sizes.isfinite()
        scale = self._cauchy_scale(geometric_mean(sizes, self.group))
        factors = (1 + (sizes / scale).square()).rsqrt().where(sound, 0)[:, None]

        def loss(errors: Tensor) -> float:
            return self.mean(cauchy(errors.detach().norm(dim=1).where(sound, 0), scale))

        reached = self.damped_step(
            field.tape.jacobian(errors * factors),
            errors.detach() * factors,
            loss(errors),
            lambda weights: loss(residuals(self.field(weights))),
            null_space_move,
        )
        # Less damping than this would fit the batch, and not the problem.
        self.damping = max(self.damping, reached / 300, 1e-12)
        return reached

    def damped_step(
        self,
        jacobian: Tensor,
        errors: Tensor,
        loss: float,
        loss_at: Callable[[Matrices], float],
        null_space_move: Matrices | None = None,
    ) -> float:
        """Move by -(J'J + damping)^-1 J'r, with the least damping that lowers the loss.

        Some matrices also make the `null_space_move`, as far as the residuals do not mind.
        """
        sound = (jacobian.sum((1, 2)) + errors.sum(1)).isfinite()
        if not sound.all():
            jacobian, errors = jacobian[sound], errors[sound]
        rows = jacobian.flatten(0, 1)
        sums = [_lower_gram(rows), errors.flatten() @ rows, rows.new_full((), len(sound))]
        distributed.all_reduce(self.group, sums)
        gram, gradient = (part.double() / sums[2] for part in sums[:2])
        if null_space_move:
            moves = [null_space_move.get(name, 0 * w).flatten() for name, w in self.weights.items()]
            gradient = gradient - self.damping * torch.cat(moves)
        self.step += 1
        for _ in range(_TRIALS):
            root, failed = torch.linalg.cholesky_ex(
                gram.diagonal_scatter(gram.diag() + self.damping)
            )
            move = torch.cholesky_solve(gradient[:, None], root)[:, 0].to(self.like)
            move = move.masked_fill(failed > 0, math.nan)
            distributed.broadcast(self.group, [move])  # Unlike machines round differently.
            parts = move.split([w.numel() for w in self.weights.values()])
            pairs = zip(self.weights.items(), parts, strict=True)
            trial = {name: w - part.view_as(w) for (name, w), part in pairs}
            if move.isfinite().all():
                with torch.no_grad():
                    reached = loss_at(trial)
                if reached < loss:
                    self.weights, self.damping = trial, self.damping / 4
                    return reached
            self.damping = min(5 * self.damping, 1e12)
        return loss

    def losses_of(self, sizes: Tensor) -> list[float]:
        """Return the Cauchy loss of each row of sizes, on that row's own scale."""
        return [
            float(cauchy(row.double(), self._cauchy_scale(geometric_mean(row))).mean())
            for row in sizes
        ]

    def mean(self, values: Tensor) -> float:
        """Return the mean over all processes."""
        return float(self.group.mean(values.detach().double()))

    def pick(self, rows: int, count: int) -> Tensor:
        """Draw a whole batch of row numbers, and return this process's share."""
        order = torch.randperm(rows, generator=self.generator, device=self.like.device)
        return self.group.share(order[:count])

    def log_round(
        self, training: float | None, validation: float, gap: float, **more: float
    ) -> None:
        """Add a row to the log."""
        self.record(
            {
                "step": self.step,
                "seconds": round(self.budget.elapsed, 3),
                "learning_rate": None,
                "training_loss": training,
                "validation_loss": validation,
                "solver_gap": gap,
                "solver_steps": self.solver_steps,
                "skipped_steps": 0,
                "weights": count_weights(self.weights),
                **more,
            }
        )

    @property
    def _fused(self) -> bool:
        return self.compiled and self.like.is_cpu

    def _limits(self) -> list[float | None]:
        return [self.budget.steps, self.budget.seconds, self.config.train.effort]

    def _work_left(self) -> float:
        """Return what the effort leaves, or less if the steps or the seconds run out first."""
        # More dimensions make each step dearer, and need more steps.
        growth = max(self.like.shape[1] / _FEW_DIMENSIONS, 1) ** 2
        allowed = _WORK * self.config.train.effort * growth
        budget, lefts = self.budget, [allowed - self.work]
        if budget.steps is not None:
            lefts.append((budget.steps - self.step) * (self.work + 0.05) / (self.step + 1))
        if budget.seconds is not None:
            began, done = self._clocked_from
            speed = (self.work - done + 1) / (budget.elapsed - began + 1)
            lefts.append((budget.seconds - budget.elapsed) * speed)
        return min(lefts)


def count_weights(weights: Matrices) -> int:
    return sum(matrix.numel() for matrix in weights.values())


def geometric_mean(sizes: Tensor, group: ProcessGroup = SINGLE_PROCESS) -> float:
    """Return the geometric mean of the finite, positive sizes. A few huge ones hardly move it."""
    logs = sizes.detach().double().log()
    counted = logs.isfinite()
    total, share = group.mean(logs.where(counted, 0)), group.mean(counted.double())
    return math.exp(float(total / share)) if share else 1.0


def cauchy(sizes: Tensor, scale: float) -> Tensor:
    """Return the squares of sizes under the scale. Beyond it, they grow as a logarithm."""
    return scale**2 * (sizes / scale).square().log1p()


def _lower_gram(rows: Tensor) -> Tensor:
    """Return J'J on and below the diagonal, which is all that a Cholesky factorisation reads."""
    count = rows.shape[1]
    gram, width = rows.new_zeros(count, count), max(-(-count // 4), 128)
    for start in range(0, count, width):
        gram[start:, start : start + width] = rows[:, start:].T @ rows[:, start : start + width]
    return gram


def _on_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _on_device(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_device(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
