"""Which points a transform can reach."""

import torch
from torch import Tensor
from torch.distributions import transforms


def reachable(transform: transforms.Transform, x: Tensor) -> Tensor:
    """Say for each sample whether it is the image of a finite point.

    Torch's own `codomain` describes only the last part of a composition, and includes the bounds.
    """
    if isinstance(transform, transforms.IndependentTransform):
        return reachable(transform.base_transform, x)
    if isinstance(transform, transforms.ComposeTransform):
        inside = x.new_ones(len(x), dtype=torch.bool)
        for part in reversed(transform.parts):
            inside, x = inside & reachable(part, x), part.inv(x)
        return inside
    if isinstance(transform, transforms.CatTransform | transforms.StackTransform):
        joined = isinstance(transform, transforms.CatTransform)
        pieces = x.split(getattr(transform, "lengths", 1), transform.dim)
        each = [
            reachable(part, piece if joined else piece.squeeze(transform.dim))
            for part, piece in zip(transform.transforms, pieces, strict=True)
        ]
        return torch.stack(each).all(0)
    if isinstance(transform, transforms.SigmoidTransform):
        return all_of_sample((x > 0) & (x < 1))  # Its inverse clamps, and so stays finite.
    return all_of_sample(transform.codomain.check(x)) & all_of_sample(transform.inv(x).isfinite())


def all_of_sample(condition: Tensor) -> Tensor:
    return condition.flatten(1).all(1) if condition.ndim > 1 else condition
