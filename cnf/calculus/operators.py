"""Laplacians and diagonals of any function that treats each sample of a batch by itself."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from cnf.calculus.diagnostics import require_floating
from cnf.calculus.directions import as_jet, axes, require_defined
from cnf.calculus.jet import Curvature, Frame, Jet, Value, plain
from cnf.calculus.memory import Widest, how_many_fit
from cnf.calculus.propagation import push_forward, try_rules_watched
from cnf.calculus.soundness import Function, require_sound
from cnf.calculus.tape import non_inference, outside_inference_mode
from cnf.calculus.user_functions import isolated
from solvers.checkpoint import Checkpoints
from solvers.trusted import detach


def laplacian(fn: Function, x: Tensor, *, memory_budget: int | None = None) -> Tensor:
    """Return the Laplacian of a scalar function at each sample: the trace of its Hessian.

    Args:
        fn: Maps `(batch, *event)` to `(batch,)` or `(batch, 1)`, each sample by itself.
        x: The points, `(batch, *event)`.
        memory_budget: About how many bytes each chunk of directions may take; 256 MiB by default.

    Returns:
        A tensor of shape `(batch,)`, differentiable in `x` and in the function's parameters.

    Raises:
        DerivativeError: If the result does not exist, or would come out wrong.

    Examples:
        >>> import cnf, torch
        >>> cnf.laplacian(lambda x: x.square().sum(-1), torch.ones(2, 3))
        tensor([6., 6.])
    """
    chunks = _over_axes(fn, x, "sum", _scalar, _second, memory_budget)
    return chunks.sum(0)


def hessian_diagonal(fn: Function, x: Tensor, *, memory_budget: int | None = None) -> Tensor:
    """Return the diagonal of a scalar function's Hessian at each sample.

    Args:
        fn: Maps `(batch, *event)` to `(batch,)` or `(batch, 1)`, each sample by itself.
        x: The points, `(batch, *event)`.
        memory_budget: About how many bytes each chunk of directions may take; 256 MiB by default.

    Returns:
        The second derivative in each entry of `x`, shaped like `x`.

    Raises:
        DerivativeError: If the result does not exist, or would come out wrong.

    Examples:
        >>> import cnf, torch
        >>> cnf.hessian_diagonal(lambda x: x.pow(3).sum(-1), torch.tensor([[1.0, 2.0]]))
        tensor([[ 6., 12.]])
    """
    rows = _over_axes(fn, x, "each", _scalar, _second, memory_budget)
    return rows.T.reshape(x.shape)


def jacobian_diagonal(
    fn: Function, x: Tensor, order: int = 1, *, memory_budget: int | None = None
) -> Tensor:
    """Return the diagonal of a function's Jacobian at each sample.

    Args:
        fn: Gives one output for each entry of its input, and treats each sample by itself.
        x: The points, `(batch, *event)`.
        order: 1, or 2 for the second derivative of each output in its own entry.
        memory_budget: About how many bytes each chunk of directions may take; 256 MiB by default.

    Returns:
        The derivative of each output in its own entry of `x`, shaped like `x`.

    Raises:
        DerivativeError: If the result does not exist, or would come out wrong.

    Examples:
        >>> import cnf, torch
        >>> cnf.jacobian_diagonal(lambda x: x * x.flip(-1), torch.tensor([[1.0, 2.0]]))
        tensor([[2., 1.]])
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}.")

    def diagonal(y: Jet, chosen: range) -> Value:
        rows = y.first if order == 1 else _second(y, chosen)
        return rows.diagonal(chosen.start, 0, 2).T

    curvature: Curvature = "none" if order == 1 else "each"
    return _over_axes(fn, x, curvature, _like_input, diagonal, memory_budget).T.reshape(x.shape)


def _over_axes(
    fn: Function,
    x: Value,
    curvature: Curvature,
    check: Callable[[Value, Value], Value],
    read: Callable[[Jet, range], Value],
    budget: int | None,
) -> Value:
    """Return what `read` takes from the jets of `fn` along all axes, as rows `(rows, batch)`."""
    require_floating(plain(x))
    if x.ndim < 2:
        raise ValueError(
            f"x must be (batch, *event), got {tuple(x.shape)}; add an axis with x[None]."
        )

    doubtful = False

    def outputs(u: Value) -> list[Value]:
        return [check(isolated(fn, u), u)]

    def along(chosen: range, inputs: tuple[Value, ...], again: bool) -> tuple[Value, tuple]:
        nonlocal doubtful
        frame = Frame(curvature)
        seed = Jet(inputs[0], axes(x, chosen), None, frame)
        by_rules, in_doubt = try_rules_watched(outputs, seed)
        doubtful |= in_doubt
        (y,) = by_rules or push_forward(outputs, [seed], scalars=[0] if check is _scalar else [])
        rows = read(as_jet(y, frame, len(chosen)), chosen)
        return rows, (rows,)

    with outside_inference_mode():
        x = non_inference(x) if isinstance(x, Tensor) else x
        point = plain(x).clone()
        with Widest(point) as widest:
            value = detach(outputs(point)[0])
        size, step = math.prod(x.shape[1:]), how_many_fit(widest.elements, point, budget)
        jobs = [partial(along, range(size)[i : i + step]) for i in range(0, size, step)]
        # Recomputing each chunk keeps the backward pass within the budget too.
        chain = None
        if len(jobs) > 1 and isinstance(x, Tensor):
            chain = Checkpoints.if_useful([fn] if isinstance(fn, nn.Module) else [], x.device)
        rows = torch.cat([chain.run(job, (x,)) if chain else job((x,), False)[0] for job in jobs])
        if doubtful:
            require_sound(lambda u: outputs(u)[0], point)
    require_defined(value, rows)
    return rows


def _second(y: Jet, chosen: range) -> Value:
    return y.rows()[1]


def _scalar(y: Value, x: Value) -> Value:
    if tuple(y.shape) not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"fn must give one scalar a sample, ({len(x)},), but gave shape {tuple(y.shape)}."
        )
    return y.reshape(len(x))


def _like_input(y: Value, x: Value) -> Value:
    if y.shape[:1] != x.shape[:1] or y.numel() != x.numel():
        raise ValueError(
            f"fn must give one output for each input, {tuple(x.shape)}, but gave {tuple(y.shape)}."
        )
    return y.flatten(1) if y.ndim > 1 else y[:, None]
