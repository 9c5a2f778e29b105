"""Jets of whole functions: by the rules where these can follow, and by autodiff where they cannot.

The autodiff is reverse-mode, since torch's forward mode is silently wrong at second order for
several operations.
"""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from cnf._torch_compat import check_torch, forward_grad_mode, pytree
from cnf.calculus.decompositions import decomposed
from cnf.calculus.diagnostics import (
    FINAL_ERRORS,
    DerivativeError,
    JetUnsupportedError,
    noticing,
    report_fallback,
)
from cnf.calculus.jet import (
    FALLBACKS,
    Frame,
    Jet,
    Value,
    count_numbers,
    mark_aliased,
    newest_frame,
    parts,
    plain,
    zero_rows,
)
from cnf.calculus.rules import substituted
from cnf.calculus.rules.nonlinear import by_autograd
from cnf.calculus.soundness import CUT_GRAPH, is_cut, refuse_unsound_graph
from cnf.calculus.tape import Tape, non_inference, outside_inference_mode


def propagate(
    fn: Callable[[Value], Sequence[Value]], x: Value, *, scalars: Collection[int] = ()
) -> Sequence[Value]:
    """Return the jets of `fn(x)`'s outputs: by the rules if they can follow, else by autodiff."""
    if not isinstance(x, Jet):
        with decomposed():
            return fn(x)
    outputs = try_rules(fn, x)
    return push_forward(fn, [x], scalars=scalars) if outputs is None else outputs


def propagate_checked(name: str, fn: Callable[[Value], Value], x: Jet) -> Value:
    """Return the jet of `fn(x)`, or raise if some of its dependence on x is hidden."""
    by_rules, doubtful = try_rules_watched(lambda u: [fn(u)], x)
    if doubtful and is_cut(fn, plain(x)):
        raise DerivativeError(f"{name} {CUT_GRAPH}")
    return (by_rules or push_forward(lambda u: [fn(u)], [x]))[0]


def try_rules(fn: Callable[[Value], Sequence[Value]], x: Jet) -> Sequence[Value] | None:
    """Return `fn(x)` by the jet rules, or `None` if it runs code that jets cannot follow."""
    check_torch()
    x = copy(x)
    x.aliased = True
    try:
        with outside_inference_mode(), forward_grad_mode(True):
            return fn(x)
    except (*FINAL_ERRORS, Warning):
        raise
    except Exception as error:
        # If the code itself is at fault, it fails again on plain tensors, in torch's own words.
        reason = str(error).partition("\n")[0]
        report_fallback(
            f"Jets cannot follow this function ({reason}), so all of it takes slower autodiff."
        )
        return None


def try_rules_watched(
    fn: Callable[[Value], Sequence[Value]], x: Jet
) -> tuple[Sequence[Value] | None, bool]:
    """Return what `try_rules` does, and whether some of the dependence on x may be hidden."""
    with noticing() as incidents:
        outputs = try_rules(fn, x)
    # Jets that come through undetached have seen all of the function; autograd may not.
    return outputs, outputs is None or "detach" in incidents


def push_forward(
    fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Value], *, scalars: Collection[int] = ()
) -> list[Value]:
    """Return the jets of the outputs of `fn(*inputs)` by autodiff, calling it on plain tensors.

    `scalars` lists the outputs that are one number for each sample, which take fewer passes.
    """
    frame = newest_frame(inputs)
    if frame is None:
        return list(fn(*inputs))
    split = [parts(u, frame) for u in inputs]
    varying = {i: first for i, (_, first, _) in enumerate(split) if first is not None}
    flat = [*(value for value, _, _ in split), *varying.values()]
    if frame.order == 2:
        rows = frame.rows(len(flat[-1]))
        flat += [
            zero_rows(rows, value) if second is None else second
            for value, _, second in (split[i] for i in varying)
        ]

    def with_derivatives(*flat: Tensor) -> list[Tensor]:
        with Tape() as tape:
            values = [
                tape.watch(x) if i in varying else non_inference(x)
                for i, x in enumerate(flat[: len(inputs)])
            ]
            given = [non_inference(x) for x in flat[len(inputs) :]]
            with decomposed():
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


def _pointwise_fallback(op: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for any operation that torch tags as elementwise."""
    if (getattr(op, "__module__", None) or "torch").partition(".")[0] != "torch":
        return NotImplemented
    overload = getattr(getattr(torch.ops.aten, getattr(op, "__name__", ""), None), "default", None)
    if overload is None or torch.Tag.pointwise not in overload.tags:
        return NotImplemented
    result = by_autograd(op, *args, **kwargs)
    if result is not NotImplemented:
        mark_aliased(*args, result)  # Some, like `positive`, return their input.
    return result


def _autodiff_fallback(op: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for any operation at all."""
    leaves, call = pytree.tree_flatten((args, kwargs))
    slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Jet | Tensor)]
    outputs: list[Any] = []
    structure: list[Any] = []

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = pytree.tree_unflatten(substituted(leaves, slots, tensors), call)
        outputs[:], *structure[:] = pytree.tree_flatten(op(*args, **kwargs))
        tensors_out = [y for y in outputs if isinstance(y, Tensor)]
        if any(y.is_complex() for y in tensors_out):
            raise JetUnsupportedError("it computes with complex numbers")
        return tensors_out

    jets = push_forward(on_tensors, [leaves[i] for i in slots])
    mark_aliased(*leaves, *jets)
    count_numbers("by autodiff", *leaves, *jets)
    remaining = iter(jets)
    merged = [next(remaining) if isinstance(y, Tensor) else y for y in outputs]
    return pytree.tree_unflatten(merged, structure[0])


FALLBACKS.extend([_pointwise_fallback, _autodiff_fallback])
