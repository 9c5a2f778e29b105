"""Events: where a function g(t, y) of each sample first crosses zero, and the gradient of that."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvers.errors import AdjointError
from solvers.problem import Field, Stats
from solvers.state import State, combine, detached, inner_product, select, true_indices
from solvers.structure import Structure
from solvers.trusted import LimitedOrder, detach

_MOST_ITERATIONS = 200
# Patterns of rounding errors, as waves along a sample's numbers. Few sums cancel in all of them.
_FREQUENCIES = (0.0, 1.0, 2.4, 3.1)
_SECOND_ONLY = "The time and the state at an event have derivatives up to the second only."


class Event:
    """The user's g on the solver's state, and the side of zero that each sample set out from.

    `side` is zero for a sample whose g has been zero so far, give or take the rounding of its
    start. `begun` marks those that have taken a step. Both last from one jump to the next.
    """

    def __init__(
        self, g: Callable[..., Any], args: tuple[Any, ...], structure: Structure, y0: State
    ) -> None:
        self._g, self._args, self._structure = g, args, structure
        self.side = self._rounding = y0[0].new_zeros(len(y0[0]), 1)
        self.begun = self.side != 0

    def __call__(self, t: Tensor, y: State) -> Tensor:
        """The value for each sample, with shape (batch, 1)."""
        structure, batch = self._structure, len(y[0])
        given = structure.nest(structure.for_user(y))
        value = self._g(structure.time(t.to(y[0].dtype)), given, *self._args)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"event must return real numbers that change sign at the event, not {found}."
            )
        if value.numel() != batch:
            raise ValueError(
                f"event returned shape {tuple(value.shape)} for {batch} samples: return one number "
                "a sample. The first axis of y0 is the batch, and t has shape (batch, 1)."
            )
        return value.reshape(batch, 1).to(y[0].dtype)

    def begin(self, t: Tensor, y: State, first: Tensor) -> None:
        """Note by how much the rounding of t and y may change g, for samples at their start."""
        eps, value = 2 * torch.finfo(self._structure.dtype).eps, self(t, y)
        inputs = (t.expand(len(value), 1), *y)
        sizes = [part[0].numel() for part in inputs]
        index = torch.arange(sum(sizes), dtype=value.dtype, device=value.device)
        for frequency in _FREQUENCIES:
            waves = zip(inputs, (eps * (frequency * index).cos()).split(sizes), strict=True)
            time, *parts = (x + x * wave.reshape(x.shape[1:]) for x, wave in waves)
            change = (self(time, tuple(parts)) - value).abs().nan_to_num(0.0, 0.0)
            self._rounding = self._rounding.maximum(torch.where(first, change, 0.0))
        self.begun = self.begun | first

    def take_sides(self, value: Tensor, moving: Tensor) -> None:
        """Give a side to those of the `moving` samples that have just come clear of zero."""
        clear = moving & (self.side == 0) & (value.abs() > self._rounding)
        self.side = torch.where(clear, value.sign(), self.side)

    def has_crossed(self, value: Tensor, moving: Tensor) -> Tensor:
        """Whether each of the `moving` samples is at zero, past it or NaN."""
        crossed = ((self.side * value <= 0) & (self.side != 0)) | value.isnan()
        self.take_sides(value, moving)
        return crossed & moving


def find_crossing(
    height: Callable[[Tensor], tuple[Tensor, State]], low: Tensor, high: Tensor
) -> tuple[Tensor, State, Tensor]:
    """Find the root of each sample's `height`, by the Illinois rule with bisection.

    The height is positive at `low` and not at `high`. It gives the place, the state there, and
    whether the height turned to NaN instead. The state is never past zero, so that a ball which
    bounces there does not start below the floor.
    """
    (above, state), (below, beyond) = height(low), height(high)
    resolution, reached = 2 * torch.finfo(above.dtype).eps, below
    rose, width = torch.zeros_like(above, dtype=torch.bool), high - low
    for iteration in range(_MOST_ITERATIONS):
        margin = resolution * high.clamp(min=resolution)
        if not (searching := high - low > 2 * margin).any():
            break
        fraction = (above / (above - below)).nan_to_num(0.5).clamp(0, 1)
        if iteration % 3 == 0:  # Bisect unless the last three have done as much.
            fraction, width = torch.where(high - low > width / 2, 0.5, fraction), high - low
        trial = (low + fraction * (high - low)).clamp(low + margin, high - margin)
        value, here = height(torch.where(searching, trial, low))
        rises, falls = searching & (value > 0), searching & ~(value > 0)
        above = torch.where(rises, value, torch.where(rose, above, above / 2))
        below = torch.where(falls, value, torch.where(rose, below / 2, below))
        low, high, rose = torch.where(rises, trial, low), torch.where(falls, trial, high), rises
        state, beyond = select(rises, here, state), select(falls, here, beyond)
        reached = torch.where(falls, value, reached)
    exact = reached == 0
    return torch.where(exact, high, low), select(exact, beyond, state), reached.isnan()


def with_gradients(
    event: Event, field: Field, t: Tensor, y: State, stopped: Tensor, stats: Stats
) -> tuple[Tensor, State]:
    """The time and the state, which for the `stopped` samples get the crossing's derivatives.

    They come in as differentiable at a fixed time. Each of Newton's steps on g changes no value,
    and makes one more order of derivatives right, whichever adjoint gave those that came in.
    """

    def height(t: Tensor, y: State) -> Tensor:
        # Where another sample ended, g may have no derivative, and zero times NaN is NaN.
        t, *parts = select(stopped, (t, *y), detached((t, *y)))
        return event(t, tuple(parts))

    if not (torch.is_grad_enabled() and stopped.any() and (value := height(t, y)).requires_grad):
        return t, y

    def velocity(t: Tensor, y: State) -> State:
        stats.evaluations += 1
        return field(t.to(y[0].dtype), y)

    def moved(shift: Tensor) -> State:
        return combine(y, [velocity(t + shift / 2, combine(y, [first], [0.5], shift))], [1], shift)

    def newton(value: Tensor) -> Tensor:
        return torch.where(stopped, detach(value) - value, 0.0) / rate

    first = velocity(t, y)
    rate = torch.where(stopped, _rate(event, t, y, first), 1.0)
    if flat := true_indices(~((rate != 0) & (rate.abs() < math.inf))[:, 0]):
        raise AdjointError(
            f"The event of sample {flat[0]} does not cross zero at a finite rate, so its time has "
            "no derivative: give a smooth event, or solve under torch.no_grad()."
        )
    shift = newton(value)
    shift = LimitedOrder.apply(2, _SECOND_ONLY, shift + newton(height(t + shift, moved(shift))))
    return t + shift, select(stopped, moved(shift), y)


def _rate(event: Event, t: Tensor, y: State, velocity: State) -> Tensor:
    """dg/dt along the solution."""
    t, *parts = inputs = [x.requires_grad_() for x in detached((t, *y))]
    value = event(t, tuple(parts))
    if not value.requires_grad:
        return torch.zeros_like(value)
    rate, *gradient = torch.autograd.grad(value.sum(), inputs, materialize_grads=True)
    return detach(rate.to(value.dtype) + inner_product(tuple(gradient), velocity, len(t))[:, None])
