"""Jets of any function by reverse-mode autodiff: slower than the rules, but general.

Forward mode is avoided, since torch's is silently wrong at second order for several operations.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from cnf.calculus.errors import DerivativeError
from cnf.calculus.frame import Frame
from cnf.calculus.gradients import Tape, graph_nodes, ordinary
from cnf.calculus.jet import Jet, Value, newest_frame, parts, zero_rows
from cnf.calculus.spelling import spelt_out

_FUSED_NORMS = ("NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm")


def push_forward(
    fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Value], *, scalars: Collection[int] = ()
) -> list[Value]:
    """Return the jets of the outputs of `fn(*inputs)`, calling it on plain tensors.

    `scalars` lists the outputs that are one number for each sample, which take fewer passes.
    """
    frame = newest_frame(inputs)
    if frame is None:
        return list(fn(*inputs))
    split = [parts(u, frame) for u in inputs]
    varying = [i for i, (_, first, _) in enumerate(split) if first is not None]
    flat = [value for value, _, _ in split] + [split[i][1] for i in varying]
    if frame.order == 2:
        rows = frame.rows(len(flat[-1]))
        flat += [
            zero_rows(rows, value) if second is None else second
            for value, _, second in (split[i] for i in varying)
        ]

    def with_derivatives(*flat: Tensor) -> list[Tensor]:
        with Tape() as tape:
            values = [
                tape.watch(x) if i in varying else ordinary(x)
                for i, x in enumerate(flat[: len(inputs)])
            ]
            given = [ordinary(x) for x in flat[len(inputs) :]]
            with spelt_out():
                outputs = fn(*values)
            watched = [values[i] for i in varying]
            for x in watched:
                refuse_unsound_graph(outputs, x)
            firsts, seconds = given[: len(varying)], given[len(varying) :]
            results = []
            for i, y in enumerate(outputs):
                results += [y, *_derive(tape, frame, y, watched, firsts, seconds, i in scalars)]
        return [tape.result(y) for y in results]

    # The parts may be jets of an older frame, which then pass through the differentiation too.
    results, stride = push_forward(with_derivatives, flat), frame.order + 1
    groups = [results[i : i + stride] for i in range(0, len(results), stride)]
    return [
        Jet(value, first, second[0] if second else None, frame)
        if value.dtype.is_floating_point
        else value
        for value, first, *second in groups
    ]


def _derive(
    tape: Tape,
    frame: Frame,
    y: Tensor,
    inputs: list[Tensor],
    firsts: list[Tensor],
    seconds: list[Tensor],
    scalar: bool,
) -> list[Tensor]:
    """Return the rows of y's first derivatives and, if the frame carries them, of its second."""
    directions = len(firsts[0])
    if not y.requires_grad:
        return [zero_rows(rows, y) for rows in (directions, frame.rows(directions))[: frame.order]]
    # u'J is linear in u, so differentiating u'Jv in u gives Jv.
    u = torch.ones_like(y) if scalar else tape.watch(torch.zeros_like(y))
    pulled = tape.gradient([y], inputs, [u])

    def contract(covectors: list[Tensor], vectors: list[Tensor]) -> Tensor:
        if not scalar:
            return tape.gradient(covectors, [u], vectors, last=True)[0]
        return sum(
            ((w * v).flatten(1).sum(1) for w, v in zip(covectors, vectors, strict=True)),
            torch.zeros_like(y),
        )

    def row(tensors: Sequence[Tensor], index: int) -> list[Tensor]:
        return [tensor[index] for tensor in tensors]

    first = torch.stack([contract(pulled, row(firsts, k)) for k in range(directions)])
    if frame.order == 1:
        return [first]
    lefts, rights = zip(*[frame.factors(v, v) for v in firsts], strict=True)

    def second(index: int, products: Sequence[int]) -> Tensor:
        covectors, vectors = list(pulled), row(seconds, index)
        for k in products:
            covectors += tape.gradient(pulled, inputs, row(lefts, k), last=scalar)
            vectors += row(rights, k)
        return contract(covectors, vectors)

    if frame.curvature == "sum":
        return [first, second(0, range(directions))[None]]
    return [first, torch.stack([second(k, [k]) for k in range(len(lefts[0]))])]


def refuse_unsound_graph(outputs: Sequence[Tensor], source: Tensor) -> None:
    """Raise if an operation between `source` and the outputs has wrong higher derivatives."""
    for node in graph_nodes(outputs, source):
        if node.name().startswith(_FUSED_NORMS) and getattr(node, "_saved_training", True):
            raise DerivativeError(
                f"Torch's higher derivatives of {node.name().partition('Backward')[0]} are wrong, "
                "and it is called where it cannot be spelt out; use the unscripted torch.nn layer."
            )
        function = getattr(node, "_forward_cls", None)
        if function is not None and _once_differentiable(function.backward):
            raise DerivativeError(
                f"{function.__name__} is once_differentiable, and higher derivatives are needed; "
                "write it, or its backward pass, in differentiable torch operations."
            )


def _once_differentiable(backward: Callable) -> bool:
    code = getattr(backward, "__code__", None)
    if code is not None and code.co_qualname.startswith("once_differentiable."):
        return True
    return hasattr(backward, "__wrapped__") and _once_differentiable(backward.__wrapped__)
