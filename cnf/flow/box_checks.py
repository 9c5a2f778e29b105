"""Checks that a flow's fields and transform respect its box. Otherwise mass would be lost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform

from cnf._torch_compat import can_read
from cnf.fields.base import Block
from cnf.fields.box import Bounds, Box, checked_space, closed_axes
from cnf.flow.distribution_utils import tensors_in

_POINTS = 4


def shared_space(space: Box | None, blocks: Sequence[Any], dim: int) -> Box | None:
    """Return the flow's space: the given one, or else that of its fields, which must all agree."""
    own = {each for block in blocks if isinstance(each := getattr(block, "space", None), Box)}
    if len(spaces := own | ({space} if checked_space(space, dim) else set())) > 1:
        raise ValueError(
            f"The flow and its fields have different spaces, {' and '.join(map(str, spaces))}; "
            "pass one box to them all."
        )
    return checked_space(next(iter(spaces), None), dim)


@torch.no_grad()
def check_field(
    block: Block, box: Box, t: Tensor, like: Tensor, context: Tensor | None, *, name: str
) -> None:
    """Raise unless a field is periodic and runs along the walls, at a few points."""
    embedding = getattr(block.route, "embedding", None)
    if (embedding is not None and embedding.box == box) or not (len(like) and can_read(like)):
        return
    z, ends, axes = _points(box, like), Bounds(box, like), closed_axes(box)
    chosen = torch.eye(box.dim, dtype=torch.bool, device=z.device)[axes, None]
    lower = torch.where(chosen & ends.walled, ends.lower, z)
    upper = torch.where(chosen, torch.where(ends.walled, ends.upper, z + ends.length), z)
    points = torch.cat([z[None], lower, upper]).flatten(0, 1)
    context = None if context is None else context[:1].expand(len(points), -1)
    velocities = block.route.velocity(t, points, block.weights, block.context(context))
    velocities = velocities.nan_to_num().unflatten(0, (-1, _POINTS))
    at_lower, at_upper = velocities[1:].chunk(2)
    crossing = (at_lower.abs() + at_upper.abs()) * chosen
    misses = torch.where(ends.walled[axes, None, None], crossing, (at_upper - at_lower).abs())
    allowed = 1e-3 * velocities.abs().amax((0, 1)) + 100 * torch.finfo(z.dtype).eps * ends.length
    for axis, missed in zip(axes, (misses > allowed).flatten(1).any(1).tolist(), strict=True):
        if missed:
            fault = "is not periodic in" if box.periodic[axis] else "crosses the walls of"
            raise ValueError(
                f"The field, a {name}, {fault} coordinate {axis} of the flow's space; build it by "
                "cnf.MLP(..., space=space), or make it periodic in angles and zero across walls."
            )


@torch.no_grad()
def check_transform_in_box(transform: Transform | None, box: Box, event: tuple[int, ...]) -> None:
    """Raise unless a transform maps the open coordinates alone, and whatever the others are."""
    like = next((x for x in tensors_in(transform) if x.is_floating_point()), torch.empty(0))
    if transform is None or not can_read(like):
        return
    y, closed = _points(box, like), Bounds(box, like.new_empty(box.dim)).closed
    both = torch.cat([y, torch.where(closed, y.flip(0), y)])
    x, other = transform(both.view(-1, *event)).flatten(1).chunk(2)
    if not (
        torch.equal(x[:, closed], y[:, closed]) and torch.allclose(x[:, ~closed], other[:, ~closed])
    ):
        raise ValueError(
            "In a space, the transform must leave the periodic and the walled coordinates alone; "
            "use cnf.ColumnTransform.fit(data, space=space)."
        )


def _points(box: Box, like: Tensor) -> Tensor:
    """Return a few points of the box with no round coordinate, and no random number drawn."""
    counts = torch.arange(1, _POINTS * box.dim + 1, device=like.device).view(_POINTS, -1)
    fractions = (counts.to(like.dtype) * 0.618034).frac()
    return Bounds(box, fractions).at_fractions(fractions, fractions)
