"""A recurrence over a sequence, with an explicit carry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvers._torch_compat import pytree
from solvers.checkpoint import Checkpoints
from solvers.replay_state import modules_of
from solvers.state import State
from solvers.trusted import detach

StepFunction = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: StepFunction,
    carry: Any,
    inputs: Tensor | Sequence[Any],
    *,
    keep: str = "all",
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Run the recurrence `carry, output = step(carry, x)` over each x of `inputs`.

    Args:
        step: Returns the next carry and an output. Each is a tensor or a tuple of tensors.
        carry: The first carry.
        inputs: A tensor, read along its first axis, or a list.
        keep: `"all"` stacks the outputs on a new first axis, and `"last"` keeps only the last.
        checkpoint: Keep only each step's carry, and recompute the rest for gradients.

    Returns:
        The last carry and the outputs, which are None if `inputs` is empty.

    Examples:
        >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
        (tensor(6), tensor([0, 1, 3]))
    """
    if keep not in ("all", "last"):
        raise ValueError(f"keep must be 'all' or 'last', not {keep!r}.")
    items = _as_items(inputs)
    checkpoints = None
    if checkpoint and items:
        tensors = _tensors((carry, items[0]))
        device = tensors[0].device if tensors else torch.device("cpu")
        checkpoints = Checkpoints.if_useful(modules_of(step), device)

    outputs, output = [], None
    for x in items:
        if checkpoints is None:
            carry, output = _apply(step, carry, x)
        else:
            carry, output = _apply_checkpointed(step, carry, x, checkpoints)
        if keep == "all":
            outputs.append(output)
    return carry, _stack(outputs) if outputs else output


def _as_items(inputs: object) -> Sequence[Any]:
    if isinstance(inputs, Tensor):
        if inputs.ndim == 0:
            raise ValueError("inputs has shape (): give it a first axis to scan over.")
        # One node for all rows. Indexing would make a gradient of the full size for each.
        return inputs.unbind()
    if isinstance(inputs, Sequence) and not isinstance(inputs, str):
        return inputs
    raise TypeError(f"inputs must be a tensor or a list, not a {type(inputs).__name__}.")


def _apply(step: StepFunction, carry: Any, x: Any) -> tuple[Any, Any]:
    result = step(carry, x)
    if not isinstance(result, tuple) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"step must return the pair (carry, output), but it returned {found}.")
    return result


def _apply_checkpointed(
    step: StepFunction, carry: Any, x: Any, checkpoints: Checkpoints
) -> tuple[Any, Any]:
    leaves, structure = pytree.tree_flatten((carry, x))
    others = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def compute(tensors: State, again: bool) -> tuple[tuple[Any, Any], State]:
        supply = iter(tensors)
        filled = [others[i] if i in others else next(supply) for i in range(structure.num_leaves)]
        carry, output = _apply(step, *pytree.tree_unflatten(filled, structure))
        # The next step keeps the carry anyway. Of an output, only a summary is worth keeping.
        return (carry, output), (*_tensors(carry), *map(_summary, _tensors(output)))

    return checkpoints.run(compute, _tensors(leaves))


def _tensors(tree: Any) -> State:
    return tuple(leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))


def _summary(output: Tensor) -> Tensor:
    output = detach(output)
    if not output.is_floating_point():
        return output.sum()
    return torch.stack([output.nansum(), output.abs().nansum()])


def _stack(outputs: list[Any]) -> Any:
    structure = pytree.tree_flatten(outputs[0])[1]
    for index, output in enumerate(outputs):
        if pytree.tree_flatten(output)[1] != structure:
            raise ValueError(
                f"The output of step {index} is not structured like the first: "
                "return the same structure from every step, or use keep='last'."
            )
    return pytree.tree_map(_stack_leaves, *outputs)


def _stack_leaves(*leaves: Any) -> Tensor | None:
    if all(leaf is None for leaf in leaves):
        return None
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"The output of step {index} holds a value of type {type(leaf).__name__}: "
                "return tensors, or use keep='last'."
            )
        if leaf.shape != leaves[0].shape:
            raise ValueError(
                f"The output of step {index} has shape {tuple(leaf.shape)} and the first "
                f"{tuple(leaves[0].shape)}: return one shape, or use keep='last'."
            )
    return torch.stack(leaves)
