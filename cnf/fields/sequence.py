"""A recurrent encoder that turns a sequence into a flow's context."""

from typing import Literal

import torch
from torch import Tensor, nn

from solvers import scan
from solvers.checks import whole_number

Carry = Tensor | tuple[Tensor, Tensor]

_CELLS = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}


class SequenceEncoder(nn.Module):
    """A recurrent network that summarises sequences as a flow's contexts.

    Each call also returns its carry. Passing it to the next call continues the sequence, with
    gradients that reach the earlier chunks unless the carry is detached.

    Args:
        input_dim: The number of features of each step.
        context_dim: The size of the hidden state, which is the context.
        cell: `"gru"` or `"lstm"`.
        checkpoint: Whether to keep only each step's carry for the backward pass.

    Examples:
        >>> import cnf, torch
        >>> encoder = cnf.SequenceEncoder(3, 8)
        >>> context, carry = encoder(torch.zeros(5, 10, 3))
        >>> context.shape
        torch.Size([5, 8])
    """

    def __init__(
        self, input_dim: int, context_dim: int, *, cell: str = "gru", checkpoint: bool = False
    ) -> None:
        super().__init__()
        if cell not in _CELLS:
            raise ValueError(f"cell must be one of {list(_CELLS)}, got {cell!r}.")
        self.input_dim = whole_number("input_dim", input_dim)
        self.context_dim = whole_number("context_dim", context_dim)
        self.cell = _CELLS[cell](self.input_dim, self.context_dim)
        self.checkpoint = checkpoint

    def forward(self, sequence: Tensor, carry: Carry | None = None) -> tuple[Tensor, Carry]:
        """Return the context after the last step, `(..., context_dim)`, and the carry.

        Args:
            sequence: Steps `(..., steps, input_dim)`.
            carry: What the call on the previous chunk returned, if there was one.
        """
        carry, _ = self._scan(sequence, carry, "last")
        return _output(carry), carry

    def contexts(self, sequence: Tensor, carry: Carry | None = None) -> tuple[Tensor, Carry]:
        """Return the context before each step, `(..., steps, context_dim)`, and the carry.

        `flow.log_prob(sequence, context=contexts)` is then each step's density given its past.

        Args:
            sequence: Steps `(..., steps, input_dim)`.
            carry: What the call on the previous chunk returned, if there was one.
        """
        carry, outputs = self._scan(sequence, carry, "all")
        if not sequence.shape[-2]:
            return sequence.new_zeros(*sequence.shape[:-1], self.context_dim), carry
        return outputs.movedim(0, -2), carry

    def _scan(
        self, sequence: Tensor, carry: Carry | None, keep: Literal["all", "last"]
    ) -> tuple[Carry, Tensor]:
        if sequence.ndim < 2 or sequence.shape[-1] != self.input_dim:
            raise ValueError(
                f"The sequence must be (..., steps, {self.input_dim}), got {tuple(sequence.shape)}."
            )
        shape = (*sequence.shape[:-2], self.context_dim)
        paired = isinstance(self.cell, nn.LSTMCell)
        if carry is None:
            zeros = sequence.new_zeros(shape)
            carry = (zeros, zeros) if paired else zeros
        shapes = [tuple(part.shape) for part in ([carry] if isinstance(carry, Tensor) else carry)]
        if shapes != [shape] * (2 if paired else 1):
            raise ValueError(
                f"The carry has shapes {shapes}, but these sequences need {shape}; "
                "pass the one that the encoder returned for their previous chunk."
            )
        step = _Step(self.cell)
        return scan(step, carry, sequence.movedim(-2, 0), keep=keep, checkpoint=self.checkpoint)


class _Step(nn.Module):
    """One step of a cell on any leading axes, whose output is the context before it."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, carry: Carry, x: Tensor) -> tuple[Carry, Tensor]:
        before = _output(carry)
        if isinstance(carry, Tensor):
            return self.cell(_rows(x), _rows(carry)).reshape(before.shape), before
        output, memory = self.cell(_rows(x), tuple(map(_rows, carry)))
        return (output.reshape(before.shape), memory.reshape(before.shape)), before


def _rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(0, -2)


def _output(carry: Carry) -> Tensor:
    return carry if isinstance(carry, Tensor) else carry[0]
