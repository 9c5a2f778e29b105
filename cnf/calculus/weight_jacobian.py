"""Per-sample Jacobians in a network's weights, as Gauss-Newton and natural gradients need them.

A matrix that is used as `u @ W.T` gets from each sample the outer product of that use's cotangent
and input. So one backward pass gives every sample's gradient of one output, and all uses of a
matrix, over all of a solve's stages, are summed by one batched product.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.calculus.jet import Jet, Value

Matrices = dict[str, Tensor]


class _Use(NamedTuple):
    inputs: Tensor
    outputs: Tensor
    transposed: bool


class _Whole(NamedTuple):
    outputs: tuple[Tensor, ...]
    pullback: Callable[[tuple[Tensor, ...]], Matrices]


class WeightTape:
    """Applies named matrices to batches and, if `recording`, notes each use.

    The weights must enter a computation through `linear` and `record` alone, and its samples must
    not mix.

    Args:
        weights: The matrices.
        derive: Gives further matrices that depend on the weights alone. The chain rule through
            them is taken once, however often they are used.
        recording: Whether `jacobian` will be called.
    """

    def __init__(
        self,
        weights: Matrices,
        derive: Callable[[Matrices], Matrices] = lambda weights: {},
        *,
        recording: bool = False,
    ) -> None:
        self._weights = {k: w.detach().requires_grad_(recording) for k, w in weights.items()}
        self._derived = derive(self._weights)
        self.matrices = {k: w.detach() for k, w in (self._weights | self._derived).items()}
        self._uses: dict[str, list[_Use]] = {name: [] for name in self.matrices}
        self._wholes: list[_Whole] = []
        self.recording = recording

    def linear(self, u: Value, name: str, *, transposed: bool = False) -> Value:
        """Return `u @ W.T`, or `u @ W`, for a tensor or a jet `(..., batch, features)`."""
        if isinstance(u, Jet):
            first, *second = (self.linear(r, name, transposed=transposed) for r in u.rows())
            value = self.linear(u.value, name, transposed=transposed)
            return Jet(value, first, second[0] if second else None, u.frame)
        matrix = self.matrices[name]
        outputs = u @ (matrix if transposed else matrix.T)
        if self.recording:
            self._uses[name].append(_Use(u.detach(), outputs.requires_grad_(), transposed))
        return outputs

    def record(
        self, outputs: tuple[Tensor, ...], pullback: Callable[[tuple[Tensor, ...]], Matrices]
    ) -> None:
        """Note results that were computed elsewhere from `matrices` and constants.

        `pullback` maps their cotangents to each sample's gradient of some of the matrices.
        """
        self._wholes.append(_Whole(tuple(part.requires_grad_() for part in outputs), pullback))

    def jacobian(self, outputs: Tensor) -> Tensor:
        """Return the derivatives of `outputs`, `(batch, m)`, as `(batch, m, weights)`.

        The weights are flattened in their order. It takes m backward passes.
        """
        batch, m = outputs.shape
        taps = [use.outputs for uses in self._uses.values() for use in uses]
        linear_taps = len(taps)
        taps += [part for whole in self._wholes for part in whole.outputs]
        passes = [
            torch.autograd.grad(column.sum(), taps, retain_graph=True, materialize_grads=True)
            for column in outputs.unbind(1)
        ]
        cotangents = (torch.stack(each, -2) for each in zip(*passes, strict=True))
        found = {}
        for name, uses in self._uses.items():
            left, right = [], []
            for use in uses:
                cotangent = next(cotangents).flatten(-3, -2)
                inputs = use.inputs if m == 1 else use.inputs.repeat_interleave(m, -2)
                pair = [part.reshape(-1, *part.shape[-2:]) for part in (cotangent, inputs)]
                left.append(pair[use.transposed])
                right.append(pair[not use.transposed])
            if uses:
                found[name] = torch.cat(left).permute(1, 2, 0) @ torch.cat(right).transpose(0, 1)
            else:
                found[name] = outputs.new_zeros(batch * m, *self.matrices[name].shape)
        for column, each in enumerate(passes):
            rest = iter(each[linear_taps:])
            for parts, pullback in self._wholes:
                for name, gradient in pullback(tuple(next(rest) for _ in parts)).items():
                    found[name][column::m] += gradient
        if self._derived:
            chained = torch.autograd.grad(
                list(self._derived.values()),
                list(self._weights.values()),
                [found[name] for name in self._derived],
                retain_graph=True,
                allow_unused=True,
                is_grads_batched=True,
            )
            for name, part in zip(self._weights, chained, strict=True):
                if part is not None:
                    found[name] += part
        return torch.cat([found[name].flatten(1) for name in self._weights], 1).view(batch, m, -1)
